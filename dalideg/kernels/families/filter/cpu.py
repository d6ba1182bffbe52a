"""Separable filters on a CPU: a vertical and then a horizontal pass for each output row."""

import numpy as np

from dalideg.kernels import simd
from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.families.filter import arithmetic as ops
from dalideg.kernels.layout import AMOUNT, VALUES, VERTICAL_TAPS, ZERO_BORDER
from dalideg.kernels.native import cast_pointer, get_pointer, inline_module_functions, round_up
from dalideg.kernels.simd_multiply import INT16_LANES

inline_module_functions(ops)

LANES = 4 * INT16_LANES  # four registers, so that the work for each tap is shared
_repeat_left_pixel = simd.make_shuffle(np.arange(-16, 0) % 3)
_repeat_right_pixel = simd.make_shuffle(np.arange(16) % 3)


def get_scratch_size(height: int, width: int, level_columns: int) -> int:
    return 9 * width + 6 * level_columns + 12 * LANES


def degrade_rows(
    image: Memory,
    out: Memory,
    height: int,
    width: int,
    top: int,
    bottom: int,
    row: Memory,
    level: Memory,
    normals: Memory,
    scratch: Memory,
) -> None:
    """Write rows `top` to `bottom` of the filtered image into the same rows of `out`."""
    horizontal_taps = level[AMOUNT]
    vertical_taps = level[VERTICAL_TAPS]
    row_bytes = 3 * width
    max_taps = max(horizontal_taps, vertical_taps)
    samples = get_pointer(cast_pointer(scratch, np.uint16), round_up(3 * max_taps + 16, 32))
    top_border = image
    bottom_border = get_pointer(image, (height - 1) * row_bytes)
    border_gain = 1 - level[ZERO_BORDER]
    if not border_gain:
        top_border = bottom_border = cast_pointer(
            get_pointer(samples, row_bytes + 3 * max_taps + LANES), np.uint8
        )
        for x in range(row_bytes + LANES):
            top_border[x] = 0
    vertical_bias = simd.broadcast(ops.init_accumulator(vertical_taps), LANES)
    horizontal_bias = simd.broadcast(ops.init_accumulator(horizontal_taps), LANES)
    for y in range(top, bottom):
        middle = get_pointer(image, y * row_bytes)
        for x in range(0, row_bytes, LANES):
            accumulator = vertical_bias
            above = below = middle
            for tap in range(vertical_taps):
                accumulator = accumulator + ops.apply_tap(
                    ops.pixel_to_sample(simd.load(above, x, LANES)),
                    ops.pixel_to_sample(simd.load(below, x, LANES)),
                    level[VALUES + 2 * tap + 1],
                )
                above = get_pointer(above, -row_bytes) if tap < y else top_border
                below = get_pointer(below, row_bytes) if tap < height - 1 - y else bottom_border
            simd.store(samples, x, ops.accumulator_to_sample(accumulator))
        for x in range(0, 3 * (horizontal_taps - 1), 15):
            simd.store(samples, -16 - x, _repeat_left_pixel(simd.load(samples, 0, 4) * border_gain))
            simd.store(
                samples,
                row_bytes + x,
                _repeat_right_pixel(simd.load(samples, row_bytes - 3, 4) * border_gain),
            )
        for x in range(0, row_bytes, LANES):
            accumulator = horizontal_bias
            for tap in range(horizontal_taps):
                accumulator = accumulator + ops.apply_tap(
                    simd.load(samples, x - 3 * tap, LANES),
                    simd.load(samples, x + 3 * tap, LANES),
                    level[VALUES + 2 * tap],
                )
            simd.store(out, y * row_bytes + x, ops.accumulator_to_pixel(accumulator))
