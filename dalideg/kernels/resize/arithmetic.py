"""Resize formulas. Weights are fixed-point, and each pass rounds to 8 bits."""

from dalideg.kernels.arithmetic import clamp, descale, int32

WEIGHT_BITS = 22


def add_weighted(accumulator: int, sample: int, weight: int) -> int:
    return accumulator + int32(sample) * weight


def accumulator_to_pixel(accumulator: int) -> int:
    return clamp(descale(accumulator, WEIGHT_BITS), 0, 255)
