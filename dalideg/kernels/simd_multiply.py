"""SIMD implementations of the 16-bit multiplications in `arithmetic`. LLVM seldom selects them itself."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import lower_builtin, type_callable

from dalideg.kernels.arithmetic import multiply_add, multiply_high, narrow_to_int16
from dalideg.kernels.simd import Vector, cast_value, get_interleave_order, make_index_vector

OVERRIDDEN_FUNCTIONS = (multiply_add, narrow_to_int16, multiply_high)

_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
_HAS_AVX2 = "+avx2" in _FEATURES
INT16_LANES = 32 if "+avx512bw" in _FEATURES else 16  # 16-bit values in a register


def _call_x86_intrinsic(builder: Any, name: str, result: Vector, *operands: Any) -> Any:
    """Emit a call to the AVX-512 or AVX2 intrinsic `name`."""
    name = f"llvm.x86.avx512.{name}.512" if INT16_LANES == 32 else f"llvm.x86.avx2.{name}"
    function_type = ir.FunctionType(result.llvm, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def _split_into_registers(builder: Any, vector: Any, lanes: int) -> Iterator[Any]:
    for start in range(0, vector.type.count, lanes):
        yield builder.shuffle_vector(vector, vector, make_index_vector(range(start, start + lanes)))


def _concatenate_registers(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        order = make_index_vector(range(2 * parts[0].type.count))
        parts = [builder.shuffle_vector(*pair, order) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _cast_arguments(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> list[Any]:
    return [cast_value(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)]


type_callable(multiply_add)(lambda _: lambda first, a, second, b: Vector(types.int32, first.lanes))
type_callable(narrow_to_int16)(lambda _: lambda value: Vector(types.int16, value.lanes))
type_callable(multiply_high)(lambda _: lambda first, second: first)


@lower_builtin(multiply_add, Vector, types.Any, Vector, types.Any)
def _lower_multiply_add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if not _HAS_AVX2:
        first, a, second, b = _cast_arguments(context, builder, signature, args, signature.return_type)
        return builder.add(builder.mul(first, a), builder.mul(second, b))
    operands = _cast_arguments(context, builder, signature, args, signature.args[0])
    sums = []
    for first, a, second, b in zip(
        *(_split_into_registers(builder, operand, INT16_LANES) for operand in operands), strict=True
    ):
        for half in range(2):
            order = make_index_vector(get_interleave_order(INT16_LANES, 8, half))
            pairs = builder.shuffle_vector(first, second, order), builder.shuffle_vector(a, b, order)
            name = "pmaddw.d" if INT16_LANES == 32 else "pmadd.wd"
            sums.append(_call_x86_intrinsic(builder, name, Vector(types.int32, INT16_LANES // 2), *pairs))
    return _concatenate_registers(builder, sums)


@lower_builtin(narrow_to_int16, Vector)
def _lower_narrow_to_int16(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if not _HAS_AVX2:
        return builder.trunc(args[0], signature.return_type.llvm)
    halves = list(_split_into_registers(builder, args[0], INT16_LANES // 2))
    pairs = zip(halves[::2], halves[1::2], strict=True)
    register = Vector(types.int16, INT16_LANES)
    return _concatenate_registers(
        builder, [_call_x86_intrinsic(builder, "packssdw", register, *pair) for pair in pairs]
    )


@lower_builtin(multiply_high, Vector, types.Any)
def _lower_multiply_high(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    operands = _cast_arguments(context, builder, signature, args, signature.return_type)
    if not _HAS_AVX2:
        wide = Vector(types.uint32, signature.return_type.lanes).llvm
        product = builder.mul(*(builder.zext(operand, wide) for operand in operands))
        return builder.trunc(builder.lshr(product, ir.Constant(wide, 16)), signature.return_type.llvm)
    pairs = zip(*(_split_into_registers(builder, operand, INT16_LANES) for operand in operands), strict=True)
    register = Vector(types.int16, INT16_LANES)
    return _concatenate_registers(
        builder, [_call_x86_intrinsic(builder, "pmulhu.w", register, *pair) for pair in pairs]
    )
