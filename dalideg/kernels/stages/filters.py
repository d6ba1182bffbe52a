"""Stages that pad, filter, blend and warp images."""

from dalideg.kernels.arithmetic import Memory, clamp, descale, int32, uint16
from dalideg.kernels.families.noise.arithmetic import random_uint32
from dalideg.kernels.stages.constants import (
    HEIGHT,
    KEY_HIGH,
    KEY_LOW,
    MIRROR,
    OTHER,
    REFLECT,
    SOURCE,
    SOURCE_HEIGHT,
    SOURCE_WIDTH,
    WIDTH,
    ZERO,
)
from dalideg.kernels.stages.primitives import (
    absolute_value,
    any_lane,
    greater_mask,
    map_border_index,
    multiply_divide,
    read_source_pixel,
    read_source_value,
    select_by_mask,
    write_output_pixel,
    write_output_value,
)


def pad_image(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    top: int,
    left: int,
    border: int,
) -> None:
    """Pad an RGB image by `top` rows and `left` columns, up to the output size, with mode `border`."""
    row = map_border_index(y - top, sample[SOURCE_HEIGHT], border)
    column = map_border_index(x - left, sample[SOURCE_WIDTH], border)
    red, green, blue = read_source_pixel(source, sample, row, column)
    outside_mask = greater_mask(absolute_value(column + left - x) + absolute_value(row + top - y), 0)
    byte_mask = select_by_mask(outside_mask, 255 * int32(border != ZERO), 255)
    write_output_pixel(out, sample, y, x, red & byte_mask, green & byte_mask, blue & byte_mask)


def pad_plane(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    top: int,
    left: int,
    border: int,
) -> None:
    """Pad a single-channel image as `pad_image` does. The ZERO border mode is not supported."""
    row = map_border_index(y - top, sample[SOURCE_HEIGHT], border)
    write_output_value(
        out,
        sample,
        y,
        x,
        read_source_value(source, sample, row, map_border_index(x - left, sample[SOURCE_WIDTH], border)),
    )


def correlate(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    taps_start: int,
    taps_stop: int,
    row_stride: int,
    bias: int,
    divisor: int,
    min_value: int,
    max_value: int,
) -> None:
    """Correlate a padded source with the (offset, weight) pairs in `table[taps_start:taps_stop]`.

    Each channel value becomes (bias + sum) / divisor, clamped to `min_value`..`max_value`.
    """
    origin = sample[SOURCE] + y * row_stride + x
    total = 0 * x + bias
    for tap in range(taps_start, taps_stop, 2):
        total = total + int32(source[origin + table[tap]]) * table[tap + 1]
    write_output_value(out, sample, y, x, clamp(multiply_divide(total, 1, divisor), min_value, max_value))


def correlate_groups(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    taps_start: int,
    taps_stop: int,
    row_stride: int,
    bias: int,
    divisor: int,
    min_value: int,
    max_value: int,
) -> None:
    """Compute what `correlate` does for a uint8 source, with one multiplication per group of equal weights.

    In `table`, a group is its weight, the index of its end, and then its offsets.
    """
    origin = sample[SOURCE] + y * row_stride + x
    total = 0 * x + bias
    group = taps_start
    while group < taps_stop:
        group_sum = uint16(0 * x)
        for tap in range(group + 2, table[group + 1]):
            group_sum = uint16(group_sum + uint16(source[origin + table[tap]]))
        total = total + int32(group_sum) * table[group]
        group = table[group + 1]
    write_output_value(out, sample, y, x, clamp(multiply_divide(total, 1, divisor), min_value, max_value))


def blend(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    source_weight: int,
    other_weight: int,
    divisor: int,
) -> None:
    """Write (source_weight * source + other_weight * other) / divisor for each channel value."""
    index = y * sample[WIDTH] + x
    total = (
        int32(source[sample[SOURCE] + index]) * source_weight
        + int32(other[sample[OTHER] + index]) * other_weight
    )
    write_output_value(out, sample, y, x, min(multiply_divide(total, 1, divisor), 255))


def add_layers(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    layer_count: int,
    layer_stride: int,
    other_weight: int,
    divisor: int,
) -> None:
    """Write (other_weight * other + the sum of the source's layers) / divisor for each channel value."""
    index = y * sample[WIDTH] + x
    total = int32(other[sample[OTHER] + index]) * other_weight
    for layer in range(layer_count):
        total = total + int32(source[sample[SOURCE] + layer * layer_stride + index])
    write_output_value(out, sample, y, x, multiply_divide(total, 1, divisor))


def mark_edges(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    threshold_q7: int,
) -> None:
    """Write 255 where the source differs from `other`, its blurred copy, by more than the threshold."""
    index = y * sample[WIDTH] + x
    detail = (int32(source[sample[SOURCE] + index]) << 7) - int32(other[sample[OTHER] + index])
    write_output_value(out, sample, y, x, greater_mask(absolute_value(detail), threshold_q7) & 255)


def sharpen(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int
) -> None:
    """Apply an unsharp mask of weight 0.5, blended by the soft mask in `table`.

    `other` is the blurred source. It and the mask have 7 fractional bits.
    """
    index = y * sample[WIDTH] + x
    value = int32(source[sample[SOURCE] + index]) << 7
    sharp = clamp(value + ((value - int32(other[sample[OTHER] + index])) >> 1), 0, 255 << 7)
    write_output_value(
        out,
        sample,
        y,
        x,
        descale(value + multiply_divide(sharp - value, table[sample[OTHER] + index], 255 << 7), 7),
    )


def shuffle_pixels(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int, radius: int
) -> None:
    """Run one pass of glass blur's local shuffle, with offsets of up to `radius` pixels.

    The reference implementation scans the image backward and copies a random neighbor into each pixel. To
    compute that in parallel, each pixel follows offsets while they lead to a pixel that was scanned earlier.
    """
    row = 0 * x + y
    column = 1 * x
    active_mask = get_scanned_mask(sample, row, column, radius)
    while any_lane(active_mask):
        bits = int32(random_uint32(sample[KEY_LOW], sample[KEY_HIGH], row * sample[WIDTH] + column))
        dy = (((bits & 0xFFFF) * (2 * radius)) >> 16) - radius
        dx = ((((bits >> 16) & 0xFFFF) * (2 * radius)) >> 16) - radius
        row = row + (dy & active_mask)
        column = column + (dx & active_mask)
        active_mask = (
            active_mask & greater_mask(256 * dy + dx, 0) & get_scanned_mask(sample, row, column, radius)
        )
    red, green, blue = read_source_pixel(source, sample, row, column)
    write_output_pixel(out, sample, y, x, red, green, blue)


def get_scanned_mask(sample: Memory, row: int, column: int, radius: int) -> int:
    """Return -1 where the serial shuffle visits pixel (row, column), and else 0."""
    return greater_mask(min(row, column), radius) & greater_mask(
        min(sample[HEIGHT] - row, sample[WIDTH] - column), radius - 1
    )


def lerp_q8(first: int, second: int, weight_q8: int) -> int:
    """Interpolate linearly from `first` to `second`. The result has 8 more fractional bits."""
    return (first << 8) + (second - first) * weight_q8


def write_bilinear_sample(
    out: Memory, source: Memory, sample: Memory, y: int, x: int, row: int, column: int, border: int, bias: int
) -> None:
    """Sample the source bilinearly at (row, column), which have 8 fractional bits, into output (y, x)."""
    top = map_border_index(row >> 8, sample[HEIGHT], border)
    bottom = map_border_index((row >> 8) + 1, sample[HEIGHT], border)
    left = map_border_index(column >> 8, sample[WIDTH], border)
    right = map_border_index((column >> 8) + 1, sample[WIDTH], border)
    red0, green0, blue0 = read_source_pixel(source, sample, top, left)
    red1, green1, blue1 = read_source_pixel(source, sample, top, right)
    red2, green2, blue2 = read_source_pixel(source, sample, bottom, left)
    red3, green3, blue3 = read_source_pixel(source, sample, bottom, right)
    column_fraction = column & 255
    red = lerp_q8(lerp_q8(red0, red1, column_fraction), lerp_q8(red2, red3, column_fraction), row & 255)
    green = lerp_q8(
        lerp_q8(green0, green1, column_fraction), lerp_q8(green2, green3, column_fraction), row & 255
    )
    blue = lerp_q8(lerp_q8(blue0, blue1, column_fraction), lerp_q8(blue2, blue3, column_fraction), row & 255)
    write_output_pixel(out, sample, y, x, (red + bias) >> 16, (green + bias) >> 16, (blue + bias) >> 16)


def warp_affine(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    xx_q16: int,
    xy_q16: int,
    x0_q16: int,
    yx_q16: int,
    yy_q16: int,
    y0_q16: int,
) -> None:
    """Sample the source at column xx * x + xy * y + x0, and at row yx * x + yy * y + y0."""
    row = descale(yx_q16 * x + yy_q16 * y + y0_q16, 8)
    write_bilinear_sample(
        out, source, sample, y, x, row, descale(xx_q16 * x + xy_q16 * y + x0_q16, 8), MIRROR, 1 << 15
    )


def warp_by_field(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    field_unit: int,
    gain_q8: int,
) -> None:
    """Displace each pixel by gain * field / field_unit. `other` has the x field and then the y field."""
    index = sample[OTHER] + y * sample[WIDTH] + x
    column = 256 * x + multiply_divide(other[index], gain_q8, field_unit)
    row = 256 * y + multiply_divide(other[index + sample[HEIGHT] * sample[WIDTH]], gain_q8, field_unit)
    write_bilinear_sample(out, source, sample, y, x, row, column, REFLECT, 0)
