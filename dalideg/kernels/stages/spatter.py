"""Stages of the spatter corruption. Stages that read neighbors take a padded single-channel source."""

from dalideg.kernels.arithmetic import Memory, int32
from dalideg.kernels.stages.constants import OTHER, WIDTH
from dalideg.kernels.stages.primitives import (
    absolute_value,
    greater_mask,
    integer_sqrt,
    multiply_divide,
    read_source_pixel,
    read_source_value,
    select_by_mask,
    write_output_pixel,
    write_output_value,
)

FULL_COVERAGE = 32 * 255  # the liquid layer's value for 1.0
MAX_DISTANCE = 20  # from an edge, in pixels


def threshold_liquid(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    cutoff: int,
    is_binary: int,
) -> None:
    """Write 0 for values up to `cutoff`. Above it, write FULL_COVERAGE if `is_binary`, else a byte value."""
    value = read_source_value(source, sample, y, x)
    write_output_value(
        out,
        sample,
        y,
        x,
        select_by_mask(0 - is_binary, FULL_COVERAGE, (value >> 5) & 255) & greater_mask(value, cutoff),
    )


def blend_mud(value: int, mud: int, coverage: int) -> int:
    """Blend a channel value toward the `mud` color by `coverage` / FULL_COVERAGE."""
    return multiply_divide(value * (FULL_COVERAGE - coverage) + mud * coverage, 1, FULL_COVERAGE)


def add_mud(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int, cutoff: int
) -> None:
    """Blend in mud by the coverage in `other`. Coverage up to `cutoff` counts as 0."""
    red, green, blue = read_source_pixel(source, sample, y, x)
    coverage = int32(other[sample[OTHER] + y * sample[WIDTH] + x])
    coverage = coverage & greater_mask(coverage, cutoff)
    write_output_pixel(
        out,
        sample,
        y,
        x,
        blend_mud(red, 63, coverage),
        blend_mud(green, 42, coverage),
        blend_mud(blue, 20, coverage),
    )


def compute_sobel_gradients(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int
) -> None:
    """Write 4 * magnitude + direction of the Sobel gradient: 0 horizontal, 1 vertical, 2 and 3 diagonal."""
    main_diagonal = read_source_value(source, sample, y + 2, x + 2) - read_source_value(source, sample, y, x)
    anti_diagonal = read_source_value(source, sample, y, x + 2) - read_source_value(source, sample, y + 2, x)
    dx = (
        main_diagonal
        + anti_diagonal
        + 2 * (read_source_value(source, sample, y + 1, x + 2) - read_source_value(source, sample, y + 1, x))
    )
    dy = (
        main_diagonal
        - anti_diagonal
        + 2 * (read_source_value(source, sample, y + 2, x + 1) - read_source_value(source, sample, y, x + 1))
    )
    scaled_dy = absolute_value(dy) << 15
    horizontal_mask = greater_mask(
        13573 * absolute_value(dx), scaled_dy
    )  # the tangents of 22.5 and 67.5 degrees
    vertical_mask = greater_mask(scaled_dy, 79109 * absolute_value(dx))
    direction = select_by_mask(horizontal_mask, 0, select_by_mask(vertical_mask, 1, 2 - ((dx ^ dy) >> 31)))
    write_output_value(out, sample, y, x, 4 * (absolute_value(dx) + absolute_value(dy)) + direction)


def get_local_maximum_mask(
    source: Memory, sample: Memory, y: int, x: int, direction: int, dy: int, dx: int, tie: int
) -> int:
    """Return -1 where the gradient has `direction` and is a local maximum along (dy, dx), and else 0."""
    center = read_source_value(source, sample, y + 1, x + 1)
    before = read_source_value(source, sample, y + 1 - dy, x + 1 - dx) >> 2
    after = read_source_value(source, sample, y + 1 + dy, x + 1 + dx) >> 2
    return greater_mask(1, (center & 3) ^ direction) & greater_mask(center >> 2, max(before, after - tie))


def suppress_non_maxima(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    low_threshold: int,
    high_threshold: int,
) -> None:
    """Apply Canny's non-maximum suppression. Write 2 for a strong edge, 1 for a weak edge, and else 0."""
    maximum_mask = get_local_maximum_mask(source, sample, y, x, 0, 0, 1, 1) | get_local_maximum_mask(
        source, sample, y, x, 1, 1, 0, 1
    )
    maximum_mask = (
        maximum_mask
        | get_local_maximum_mask(source, sample, y, x, 2, 1, 1, 0)
        | get_local_maximum_mask(source, sample, y, x, 3, 1, -1, 0)
    )
    gradient = read_source_value(source, sample, y + 1, x + 1) >> 2
    write_output_value(
        out,
        sample,
        y,
        x,
        ((greater_mask(gradient, low_threshold) & 1) + (greater_mask(gradient, high_threshold) & 1))
        & maximum_mask,
    )


def link_edges(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int
) -> None:
    """Run one step of Canny's hysteresis: a weak edge next to a strong edge becomes strong."""
    center = read_source_value(source, sample, y + 1, x + 1)
    strongest = center
    for dy in range(3):
        for dx in range(3):
            strongest = max(strongest, read_source_value(source, sample, y + dy, x + dx))
    write_output_value(out, sample, y, x, strongest & greater_mask(center, 0))


def compute_column_distances(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int
) -> None:
    """Write the squared distance to the nearest strong edge in the same column."""
    nearest = 0 * x + MAX_DISTANCE * MAX_DISTANCE
    for offset in range(-MAX_DISTANCE, MAX_DISTANCE):
        value = read_source_value(source, sample, y + MAX_DISTANCE + offset, x)
        nearest = min(nearest, offset * offset + (greater_mask(2, value) & 1024))
    write_output_value(out, sample, y, x, nearest)


def compute_edge_distances(
    out: Memory, source: Memory, other: Memory, table: Memory, sample: Memory, y: int, x: int
) -> None:
    """Combine the column distances into the Euclidean distance to an edge, with 6 fractional bits."""
    nearest = 0 * x + MAX_DISTANCE * MAX_DISTANCE
    for offset in range(-MAX_DISTANCE, MAX_DISTANCE):
        nearest = min(
            nearest, offset * offset + read_source_value(source, sample, y, x + MAX_DISTANCE + offset)
        )
    write_output_value(out, sample, y, x, integer_sqrt(nearest << 12))


def apply_lookup_table(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    table_offset: int,
) -> None:
    """Replace each value with `table[table_offset + value]`."""
    write_output_value(
        out, sample, y, x, int32(table[table_offset + read_source_value(source, sample, y, x)])
    )


def add_water(
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    sample: Memory,
    y: int,
    x: int,
    strength_percent: int,
    sample_index: int,
) -> None:
    """Add water in proportion to the depth in `other`. `table[sample_index]` is the maximum depth."""
    red, green, blue = read_source_pixel(source, sample, y, x)
    depth = int32(other[sample[OTHER] + y * sample[WIDTH] + x]) * strength_percent
    scale = 100 * max(table[sample_index], 1)
    light = multiply_divide(depth, 238, scale)
    write_output_pixel(
        out, sample, y, x, red + multiply_divide(depth, 175, scale), green + light, blue + light
    )
