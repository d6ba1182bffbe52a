"""The filter weights of a resize, which Numba and CuPy both compile.

They are computed in float64, in Pillow's order of operations. CuPy's float literals are float32, so values
are cast explicitly, and every product that feeds an addition uses `multiply_unfused`.
"""

from typing import Any

import numpy as np

from dalideg.kernels.arithmetic import Memory, multiply_unfused
from dalideg.kernels.resize import tables
from dalideg.kernels.resize.arithmetic import WEIGHT_BITS

float64: Any = np.float64
int64: Any = np.int64


def round_down(value: float) -> int:
    truncated = int64(value)
    return truncated - int64(float64(truncated) > value)


def evaluate_filter(offset: float, interpolation: int) -> float:
    """Return the weight of the interpolation filter at `offset` pixels from its center."""
    distance = max(offset, -offset)
    if interpolation == tables.BOX:
        return float64(offset > -0.5 and offset <= 0.5)
    if interpolation == tables.BILINEAR or interpolation == tables.TORCH_BILINEAR:
        return max(1 - distance, float64(0))
    a = float64(-0.5 if interpolation == tables.BICUBIC else -0.75)  # the cubic of Keys (1981)
    if distance < 1:
        linear = multiply_unfused(a + 2, distance) - (a + 3)
        return multiply_unfused(linear * distance, distance) + 1
    if distance < 2:
        quadratic = multiply_unfused(distance - 5, distance) + 8
        return multiply_unfused(multiply_unfused(quadratic, distance) - 4, a)
    return float64(0)


def get_support(scale: float, interpolation: int) -> float:
    """Return the filter's half-width in input pixels, at `scale` input pixels per output pixel."""
    if interpolation == tables.NEAREST:
        return float64(0)
    if interpolation >= tables.TORCH_BILINEAR:
        return float64(1 if interpolation == tables.TORCH_BILINEAR else 2)
    radius = float64(0.5) if interpolation >= tables.BOX else float64(interpolation)
    return multiply_unfused(max(scale, float64(1)), radius)


def fill_table_rows(
    weights: Memory,
    table: int,
    stride: int,
    requests: Memory,
    request: int,
    axis: int,
    first_output: int,
    stop_output: int,
    scratch: Memory,
    scratch_offset: int,
) -> None:
    """Write the first source index, tap count and weights of a range of output indices along one axis.

    Args:
        weights: The buffer of all weight tables.
        table: The offset of this table in `weights`.
        stride: The length of its rows.
        requests: The flattened requests.
        request: The offset of this image's request in `requests`.
        axis: 0 for the vertical table, and 1 for the horizontal one.
        first_output: The first row to write.
        stop_output: The row after the last.
        scratch: A float64 buffer with `stride` free values at `scratch_offset`.
        scratch_offset: See `scratch`.
    """
    start = requests[request + tables.START + axis]
    count = int64(requests[request + tables.OUTPUT_SIZE + axis])
    input_size = int64(requests[request + tables.INPUT_SIZE + axis])
    interpolation = int64(requests[request + tables.INTERPOLATION])
    scale = (requests[request + tables.STOP + axis] - start) / float64(count)
    support = get_support(scale, interpolation)
    inverse_scale = 1 / max(scale, float64(1))
    # Accumulated as in Pillow's NEAREST, for the same rounding
    position = start + multiply_unfused(scale, float64(0.5))
    if interpolation == tables.NEAREST:
        for _ in range(first_output):
            position += scale
    for output in range(first_output, stop_output):
        center = start + multiply_unfused(float64(output) + 0.5, scale)
        first = max(int64(center - support + 0.5), int64(0))
        tap_count = min(int64(center + support + 0.5), input_size) - first
        if interpolation == tables.NEAREST:
            first = min(int64(position), input_size - 1)
            tap_count = int64(1)
            scratch[scratch_offset] = float64(1)
            position += scale
        elif interpolation == tables.AREA:
            first = output * input_size // count
            tap_count = ((output + 1) * input_size + count - 1) // count - first
            for tap in range(tap_count):
                scratch[scratch_offset + tap] = float64(1)
        elif interpolation >= tables.TORCH_BILINEAR:  # the edge is repeated
            first = min(first, input_size - 1)
            tap_count = max(tap_count, int64(1))
            for tap in range(tap_count):
                scratch[scratch_offset + tap] = float64(0)
            lowest = round_down(center - support + 0.5)
            for index in range(lowest, lowest + int64(2 * support)):
                clamped_tap = min(max(index - first, int64(0)), tap_count - 1)
                scratch[scratch_offset + clamped_tap] += evaluate_filter(
                    float64(index) - center + 0.5, interpolation
                )
        else:
            for tap in range(tap_count):
                offset = multiply_unfused(float64(first + tap) - center + 0.5, inverse_scale)
                scratch[scratch_offset + tap] = evaluate_filter(offset, interpolation)
        total = float64(0)
        for tap in range(tap_count):
            total += scratch[scratch_offset + tap]
        row = table + output * stride
        weights[row + tables.FIRST] = first - int64(requests[request + tables.CROP_OFFSET + axis])
        weights[row + tables.TAPS] = tap_count
        for tap in range(tap_count):
            scaled = multiply_unfused(scratch[scratch_offset + tap] / total, float64(1 << WEIGHT_BITS))
            weights[row + tables.WEIGHTS + tap] = round_down(scaled + 0.5)
