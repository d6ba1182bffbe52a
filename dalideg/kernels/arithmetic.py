"""Integer helper functions that both Numba and CuPy compile.

An `int` here is a scalar on a GPU and a SIMD vector on a CPU, so no function branches on a value. Both keep C
types: callers pass int32 unless the function casts its arguments. CuPy's subset of Python has no default
arguments, starred calls or tuple arguments.
"""

from types import ModuleType
from typing import Any

import numpy as np

Memory = Any  # an array, or a pointer into one

# Each compiler replaces these functions with its native casts.
CASTS = ("int16", "int32", "uint8", "uint16", "uint32", "float32")


def int16(value: Any) -> Any:
    return np.int16(value)


def int32(value: Any) -> Any:
    return np.int32(value)


def uint8(value: Any) -> Any:
    return np.uint8(value)


def uint16(value: Any) -> Any:
    return np.uint16(value)


def uint32(value: Any) -> Any:
    return np.uint32(value)


def float32(value: Any) -> Any:
    return np.float32(value)


def descale(value: int, bits: int) -> int:
    """Divide `value` by 2**bits, rounding to nearest."""
    return (value + (1 << (bits - 1))) >> bits


def clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def multiply_add(first: int, first_weight: int, second: int, second_weight: int) -> int:
    """Return the 32-bit weighted sum of two 16-bit values.

    On a CPU the lanes of the result are permuted until `narrow_to_int16` restores their order.
    """
    return first * first_weight + second * second_weight


def narrow_to_int16(value: int) -> int:
    """Convert a sum of `multiply_add` results to int16. The value must fit in 16 bits."""
    return value


def multiply_high(first: int, second: int) -> int:
    """Return the high 16 bits of the product of two uint16 values."""
    return int32((uint32(first) * uint32(second)) >> 16)


def multiply_unfused(first: float, second: float) -> float:
    """Return the product of two float64 values, rounded before any addition that follows on any device."""
    return first * second


def get_color_channel(color: int, channel: int) -> int:
    """Extract a channel from a packed RGB color, which has red in the lowest byte."""
    return (color >> (8 * channel)) & 255


def list_module_functions(module: ModuleType) -> dict[str, Any]:
    """Return the functions defined in `module` that a compiler must translate, by name."""
    return {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
        and name not in (*CASTS, "list_module_functions")
    }
