"""Symmetric separable filters in uint16. Samples have 7 fractional bits, and accumulators have 8."""

from dalideg.kernels.arithmetic import multiply_high, uint16


def pixel_to_sample(pixel: int) -> int:
    """Convert a uint8 pixel value to a fixed-point sample."""
    return uint16(uint16(pixel) << 7)


def apply_tap(before: int, after: int, tap: int) -> int:
    """Multiply the sum of two symmetric samples by their shared weight `tap`."""
    return uint16(multiply_high(before + after, tap))


def init_accumulator(tap_count: int) -> int:
    """Return a bias that cancels the truncation in `apply_tap`, which averages half a unit per tap."""
    return uint16(tap_count >> 1)


def accumulator_to_sample(accumulator: int) -> int:
    return uint16(accumulator >> 1)


def accumulator_to_pixel(accumulator: int) -> int:
    return (accumulator + 128) >> 8
