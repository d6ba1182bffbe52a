"""Stages that adjust colors. The HSV round trips are reduced to ratios, and all results round down."""

from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.stages.primitives import multiply_divide, read_source_pixel, write_output_pixel


def adjust_brightness(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int, delta_x20: int
) -> None:
    """Add `delta_x20` / 20 gray levels to the HSV value, which is the largest channel."""
    red, green, blue = read_source_pixel(source, sample, y, x)
    value = max(max(red, green), blue)
    new_value = min(20 * value + delta_x20, 20 * 255)
    is_black = 1 - min(value, 1)  # black becomes gray
    scale = 20 * (value + is_black)
    write_output_pixel(
        out,
        sample,
        y,
        x,
        multiply_divide(red + is_black, new_value, scale),
        multiply_divide(green + is_black, new_value, scale),
        multiply_divide(blue + is_black, new_value, scale),
    )


def adjust_saturation(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    factor_x10: int,
    offset_x10: int,
) -> None:
    """Map the HSV saturation s to (factor_x10 * s + offset_x10) / 10."""
    red, green, blue = read_source_pixel(source, sample, y, x)
    value = max(max(red, green), blue)
    chroma = value - min(min(red, green), blue)
    new_chroma = min(factor_x10 * chroma + offset_x10 * value, 10 * value)
    is_gray = 1 - min(chroma, 1)  # gray has hue 0, which is red
    scale = 10 * (chroma + is_gray)
    red = multiply_divide(value * scale - (value - red) * new_chroma, 1, scale)
    green = multiply_divide(value * scale - (value - green + is_gray) * new_chroma, 1, scale)
    write_output_pixel(
        out,
        sample,
        y,
        x,
        red,
        green,
        multiply_divide(value * scale - (value - blue + is_gray) * new_chroma, 1, scale),
    )


def scale_around_mean(value: int, mean_q8: int, contrast_percent: int) -> int:
    """Scale the difference between `value` and the mean by `contrast_percent` / 100."""
    return multiply_divide(100 * mean_q8 + contrast_percent * ((value << 8) - mean_q8), 1, 100 << 8)


def adjust_contrast(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    contrast_percent: int,
    means_offset: int,
) -> None:
    """Scale the contrast. `table` has the 3 channel means, multiplied by 256, at `means_offset`."""
    red, green, blue = read_source_pixel(source, sample, y, x)
    red = scale_around_mean(red, table[means_offset], contrast_percent)
    green = scale_around_mean(green, table[means_offset + 1], contrast_percent)
    write_output_pixel(
        out, sample, y, x, red, green, scale_around_mean(blue, table[means_offset + 2], contrast_percent)
    )
