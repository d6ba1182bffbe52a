"""Stages that generate noise. Unless stated otherwise, `table` holds the standard normal quantiles."""

from dalideg.kernels.arithmetic import Memory, clamp, descale, int32
from dalideg.kernels.layout import NORMAL_BITS
from dalideg.kernels.stages.constants import OTHER, OUT, SOURCE, WIDTH
from dalideg.kernels.stages.primitives import (
    integer_sqrt,
    multiply_divide,
    random_uint16,
    read_source_pixel,
    store_value,
    write_output_pixel,
    write_output_value,
)

LINEAR_WHITE = 1 << 14


def fill_normal(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    mean: int,
    std: int,
) -> None:
    """Fill a single-channel image with normally distributed integers."""
    bits = random_uint16(sample, y * sample[WIDTH] + x)
    write_output_value(out, sample, y, x, mean + descale(int32(table[bits]) * std, NORMAL_BITS))


def fill_uniform(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int, amplitude: int
) -> None:
    """Fill a single-channel image with uniform integers from -amplitude to amplitude. `table` is unused."""
    bits = random_uint16(sample, y * sample[WIDTH] + x)
    write_output_value(out, sample, y, x, ((2 * bits - 65535) * amplitude + 32768) >> 16)


def add_gaussian_noise(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    std_q8: int,
    relative_std_q8: int,
) -> None:
    """Add Gaussian noise with std + relative_std * value to each channel value, rounding down."""
    index = y * sample[WIDTH] + x
    value = int32(source[sample[SOURCE] + index])
    noise = (int32(table[random_uint16(sample, index)]) * (std_q8 + relative_std_q8 * value)) >> (
        NORMAL_BITS + 8
    )
    write_output_value(out, sample, y, x, clamp(value + noise, 0, 255))


def sample_from_quantiles(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    quantile_bits: int,
) -> None:
    """Replace each channel value with a random one of its 2**quantile_bits quantiles in `table`."""
    index = y * sample[WIDTH] + x
    entry = (int32(source[sample[SOURCE] + index]) << quantile_bits) + (
        random_uint16(sample, index) >> (16 - quantile_bits)
    )
    write_output_value(out, sample, y, x, int32(table[entry]))


def add_low_light_noise(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    shot_gain_q4: int,
    read_variance: int,
) -> None:
    """Add noise of variance shot_gain * value + read_variance to each channel value, in linear light.

    `table` has the normal quantiles, then the sRGB-to-linear table, and then the linear-to-sRGB table.
    """
    index = y * sample[WIDTH] + x
    linear = int32(table[65536 + int32(source[sample[SOURCE] + index])])
    std_q2 = integer_sqrt(min(multiply_divide(linear, shot_gain_q4, 16) + read_variance, 1 << 26) << 4)
    noisy = linear + descale(int32(table[random_uint16(sample, index)]) * std_q2, NORMAL_BITS + 2)
    write_output_value(out, sample, y, x, int32(table[65536 + 256 + clamp(noisy, 0, LINEAR_WHITE)]))


def rgb_to_luma(red: int, green: int, blue: int) -> int:
    return descale(19589 * red + 38470 * green + 7471 * blue, 16)


def mark_present_values(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int, is_gray: int
) -> None:
    """Set `out[value]` to 1 for each channel value in the source, or for each luma value if `is_gray`."""
    red, green, blue = read_source_pixel(source, sample, y, x)
    if is_gray != 0:
        store_value(out, sample[OUT] + rgb_to_luma(red, green, blue), 1)
    else:
        store_value(out, sample[OUT] + red, 1)
        store_value(out, sample[OUT] + green, 1)
        store_value(out, sample[OUT] + blue, 1)


def sample_camera_noise(
    table: Memory, sample: Memory, counter: int, value: int, photons: int, is_poisson: int, scale_q8: int
) -> int:
    """Return a Gaussian or approximately Poisson noise offset for one channel value."""
    normal = int32(table[random_uint16(sample, counter)])
    if is_poisson == 0:
        return descale(normal * scale_q8, NORMAL_BITS + 8)
    # 6 fractional bits. The second term adds the skew of a Poisson variable (Cornish and Fisher 1937).
    spread = (integer_sqrt(multiply_divide(value, 255 << 12, photons)) * normal) >> NORMAL_BITS
    skew = multiply_divide(((normal * normal) >> NORMAL_BITS) - 4096, 255, 384 * photons) * min(value, 1)
    return descale((spread + skew) * scale_q8, 14)


def add_camera_noise(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    is_gray: int,
    is_poisson: int,
    scale_q8: int,
) -> None:
    """Add Real-ESRGAN's noise. `scale_q8` is the Gaussian sigma or the Poisson gain.

    `other` has each sample's number of distinct values, which determines the photon count.
    """
    photons = 1
    while photons < other[sample[OTHER]]:
        photons = photons + photons
    red, green, blue = read_source_pixel(source, sample, y, x)
    counter = 3 * (y * sample[WIDTH] + x)
    if is_gray != 0:
        offset = sample_camera_noise(
            table, sample, counter, rgb_to_luma(red, green, blue), photons, is_poisson, scale_q8
        )
        write_output_pixel(out, sample, y, x, red + offset, green + offset, blue + offset)
    else:
        red = red + sample_camera_noise(table, sample, counter, red, photons, is_poisson, scale_q8)
        green = green + sample_camera_noise(table, sample, counter + 1, green, photons, is_poisson, scale_q8)
        write_output_pixel(
            out,
            sample,
            y,
            x,
            red,
            green,
            blue + sample_camera_noise(table, sample, counter + 2, blue, photons, is_poisson, scale_q8),
        )
