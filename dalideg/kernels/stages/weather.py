"""Stages of the snow and fog corruptions."""

from dalideg.kernels.arithmetic import Memory, descale, int32
from dalideg.kernels.stages.constants import (
    HEIGHT,
    OTHER,
    OUT,
    SOURCE_HEIGHT,
    SOURCE_WIDTH,
    WIDTH,
)
from dalideg.kernels.stages.primitives import (
    greater_mask,
    multiply_divide,
    random_uint16,
    read_source_pixel,
    read_source_value,
    store_value,
    write_output_pixel,
    write_output_value,
)

SNOW_WHITE = 16 * 255


def upscale_flakes(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    row_step_q16: int,
    row_offset_q16: int,
    column_step_q16: int,
    column_offset_q16: int,
    threshold: int,
    bit_mask: int,
) -> None:
    """Sample the source bilinearly, set values below `threshold` to 0, and apply `bit_mask` to the rest."""
    row = row_step_q16 * y + row_offset_q16
    column = column_step_q16 * x + column_offset_q16
    below = min((row >> 16) + 1, sample[SOURCE_HEIGHT] - 1)
    right = min((column >> 16) + 1, sample[SOURCE_WIDTH] - 1)
    column_fraction = (column >> 8) & 255
    row_fraction = (row >> 8) & 255
    upper = (
        read_source_value(source, sample, row >> 16, column >> 16) * (256 - column_fraction)
        + read_source_value(source, sample, row >> 16, right) * column_fraction
    )
    lower = (
        read_source_value(source, sample, below, column >> 16) * (256 - column_fraction)
        + read_source_value(source, sample, below, right) * column_fraction
    )
    value = descale(upper * (256 - row_fraction) + lower * row_fraction, 16)
    write_output_value(
        out, sample, y, x, min(value, SNOW_WHITE) & greater_mask(value, threshold - 1) & bit_mask
    )


def blend_glare(value: int, glare_q8: int, image_percent: int) -> int:
    """Blend `image_percent` of a channel value with the larger of that value and the glare."""
    return multiply_divide(
        image_percent * (value << 8) + (100 - image_percent) * max(value << 8, glare_q8), 1, 100 << 8
    )


def add_snow(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    image_percent: int,
    flakes_width: int,
) -> None:
    """Brighten the image, then add the flakes in `other` and their 180-degree rotation."""
    red, green, blue = read_source_pixel(source, sample, y, x)
    # 1.5 * luma + 0.5 * white
    glare = ((29393 * red + 57705 * green + 11207 * blue) >> 8) + (255 << 7)
    rotated_index = (sample[HEIGHT] - 1 - y) * flakes_width + sample[WIDTH] - 1 - x
    flakes = int32(other[sample[OTHER] + y * flakes_width + x]) + int32(other[sample[OTHER] + rotated_index])
    red = blend_glare(red, glare, image_percent)
    green = blend_glare(green, glare, image_percent)
    write_output_pixel(
        out, sample, y, x, red + flakes, green + flakes, blend_glare(blue, glare, image_percent) + flakes
    )


def perturb_mean(sample: Memory, counter: int, total: int, amplitude: int) -> int:
    """Return `total` / 4 plus a uniform random offset from -amplitude to amplitude."""
    return (total >> 2) + multiply_divide(2 * random_uint16(sample, counter) - 65535, amplitude, 65536)


def fill_squares(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int, amplitude: int
) -> None:
    """Run the square step of the diamond-square algorithm: write the center of each cell of a torus."""
    below = (y + 1) & (sample[HEIGHT] - 1)
    right = (x + 1) & (sample[WIDTH] - 1)
    total = read_source_value(source, sample, y, x) + read_source_value(source, sample, y, right)
    total = (
        total + read_source_value(source, sample, below, x) + read_source_value(source, sample, below, right)
    )
    write_output_value(out, sample, y, x, perturb_mean(sample, 3 * (y * sample[WIDTH] + x), total, amplitude))


def fill_diamonds(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int, amplitude: int
) -> None:
    """Run the diamond step on the corners in `source` and centers in `other`, doubling the side length."""
    side = sample[WIDTH]
    last = side - 1
    corner = read_source_value(source, sample, y, x)
    center = int32(other[sample[OTHER] + y * side + x])
    upper = read_source_value(source, sample, y, (x + 1) & last) + int32(
        other[sample[OTHER] + ((y - 1) & last) * side + x]
    )
    left = read_source_value(source, sample, (y + 1) & last, x) + int32(
        other[sample[OTHER] + y * side + ((x - 1) & last)]
    )
    index = sample[OUT] + 4 * y * side + 2 * x
    store_value(out, index, corner)
    store_value(
        out, index + 1, perturb_mean(sample, 3 * (y * side + x) + 1, corner + center + upper, amplitude)
    )
    store_value(
        out, index + 2 * side, perturb_mean(sample, 3 * (y * side + x) + 2, corner + center + left, amplitude)
    )
    store_value(out, index + 2 * side + 1, center)


def add_fog(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    strength_q6: int,
    fractal_width: int,
    limits_offset: int,
) -> None:
    """Add the fractal in `other` as fog.

    At `limits_offset`, `table` has the fractal's minimum and maximum, and the image's maximum.
    """
    lowest = table[limits_offset]
    brightest = table[limits_offset + 2]
    fog = multiply_divide(
        int32(other[sample[OTHER] + y * fractal_width + x]) - lowest,
        strength_q6,
        max(table[limits_offset + 1] - lowest, 1),
    )
    scale = 64 * brightest + strength_q6
    red, green, blue = read_source_pixel(source, sample, y, x)
    red = multiply_divide(64 * red + fog, brightest, scale)
    green = multiply_divide(64 * green + fog, brightest, scale)
    write_output_pixel(out, sample, y, x, red, green, multiply_divide(64 * blue + fog, brightest, scale))
