"""Numba utilities: decorators for cached kernels and inlined functions, and raw pointers.

Indexing an array checks for negative indices and slicing it counts references, which costs more than
processing a row of a small image. A pointer does neither.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from dalideg.kernels import arithmetic, simd_multiply

_inlined_functions: set[Any] = set()
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_SOURCE_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile an entry point that releases the GIL and is cached on disk."""
    # Numba notices edits only in the function's own file. The name is part of its cache key.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # neither the package directory nor the user cache directory is writable
        compiled.enable_caching()
    return compiled


def inline[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from Numba code, and inline it at every call site."""
    return register_jitable(forceinline=True, error_model="numpy", no_cfunc_wrapper=True)(function)


def jit_function[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from Numba code, without forcing inlining."""
    return register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)


@inline
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view, so that Numba does not compile a second kernel for writable arrays."""
    array_view = array.view(np.ndarray)
    array_view.setflags(write=False)
    return array_view


def inline_module_functions(module: ModuleType, exclude: tuple[Any, ...] = ()) -> None:
    """Apply `inline` to every function defined in `module`, except those in `exclude`."""
    for function in arithmetic.list_module_functions(module).values():
        if function not in exclude and function not in _inlined_functions:
            _inlined_functions.add(inline(function))


inline_module_functions(arithmetic, exclude=simd_multiply.OVERRIDDEN_FUNCTIONS)

_UINT8_POINTER = types.CPointer(types.uint8)
_INT32_POINTER = types.CPointer(types.int32)
# image, out, height, width, top, bottom, plan row, level row, normals, scratch
_DEGRADE_ROWS_SIGNATURE = types.void(
    _UINT8_POINTER,
    _UINT8_POINTER,
    *[types.intp] * 4,
    _INT32_POINTER,
    _INT32_POINTER,
    types.CPointer(types.int16),
    _UINT8_POINTER,
)


@cache
def compile_row_loop(function: Callable[..., None]) -> Any:
    """Compile a family's `degrade_rows` as a C function, so that unused families are never compiled."""
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        return numba.cfunc(_DEGRADE_ROWS_SIGNATURE, cache=True, error_model="numpy")(function)
    except RuntimeError:  # no cache directory is writable
        return numba.cfunc(_DEGRADE_ROWS_SIGNATURE, error_model="numpy")(function)


@intrinsic
def call_row_loop(_: Any, address: Any, arguments: Any) -> Any:
    """Call a result of `compile_row_loop` by its address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        typed_values = zip(
            cgutils.unpack_tuple(builder, args[1]), arguments, _DEGRADE_ROWS_SIGNATURE.args, strict=True
        )
        values = [
            context.cast(builder, value, source_type, target_type)
            for value, source_type, target_type in typed_values
        ]
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.void(types.intp, arguments), generate


@intrinsic
def get_pointer(_: Any, memory: Any, offset: Any) -> Any:
    """Return a pointer to element `offset` of a contiguous array or of another pointer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = args[0]
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        return builder.gep(start, [args[1]], inbounds=True)

    return types.CPointer(memory.dtype)(memory, types.intp), generate


@intrinsic
def cast_pointer(_: Any, pointer: Any, dtype: Any) -> Any:
    """Reinterpret `pointer` as a pointer to `dtype`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(pointer, dtype), generate


@intrinsic(prefer_literal=True)
def allocate_on_stack(_: Any, count: Any, like: Any) -> Any:
    """Allocate `count` uninitialized values with the type of `like` on the stack."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(like), count.literal_value)

    return types.CPointer(like)(count, like), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.raw_memcpy(builder, args[0], args[1], args[2], 1)

    return types.void(target, source, types.intp), generate
