"""SIMD vector types for Numba, so that the shared arithmetic processes many values at once.

Numba widens scalars to 64 bits, and LLVM's auto-vectorizer then runs at half speed or less. A `Vector` keeps
its element type, as a C value does, and a scalar operand is cast to that type. LLVM splits a vector of any
length into the registers of the target CPU. A vector that is live across a branch or a loop must have a
power-of-two lane count, or LLVM moves it one lane at a time.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from dalideg.kernels import arithmetic


class Vector(types.Type):
    """The Numba type of a SIMD vector with `lanes` elements of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self.is_float = dtype == types.float32
        self.llvm = ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(dtype.bitwidth), lanes)
        super().__init__(f"{dtype}x{lanes}")


class ContiguousIndices(Vector):
    """A vector of consecutive int32 indices, which allows one contiguous load or store."""

    def __init__(self, lanes: int) -> None:
        super().__init__(types.int32, lanes)
        self.name = f"run{lanes}"


@register_model(ContiguousIndices)
@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def make_index_vector(values: Any) -> Any:
    """Return `values` as a constant LLVM vector of int32."""
    return ir.Constant(ir.VectorType(ir.IntType(32), len(values)), list(values))


def cast_value(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    """Cast `value` as C does. A scalar is broadcast to every lane if `target` is a vector."""
    if not isinstance(target, Vector):
        return context.cast(builder, value, source, target)
    if not isinstance(source, Vector):
        scalar = context.cast(builder, value, source, target.dtype)
        first = builder.insert_element(ir.Constant(target.llvm, None), scalar, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, make_index_vector([0] * target.lanes))
    if target.is_float:
        return value if source.is_float else builder.sitofp(value, target.llvm)
    if source.is_float:
        return builder.fptosi(value, target.llvm)
    if target.dtype.bitwidth <= source.dtype.bitwidth:
        return builder.trunc(value, target.llvm)
    return (builder.sext if source.dtype.signed else builder.zext)(value, target.llvm)


def _define_cast(cast: Any) -> None:
    """Register the Numba typing and lowering of `cast` for scalars and vectors."""
    dtype = getattr(types, cast.__name__)
    type_callable(cast)(
        lambda _: lambda value: Vector(dtype, value.lanes) if isinstance(value, Vector) else dtype
    )
    lower_builtin(cast, types.Any)(
        lambda context, builder, signature, args: cast_value(
            context, builder, args[0], signature.args[0], signature.return_type
        )
    )


def _define_operator(function: Any, signed: str, unsigned: str | None = None) -> None:
    """Register a binary operator for vectors. `signed` and `unsigned` name its LLVM instructions."""

    def infer_result_type(left: Any, right: Any) -> Any:
        vectors = {Vector(side.dtype, side.lanes) for side in (left, right) if isinstance(side, Vector)}
        if (
            isinstance(left, ContiguousIndices)
            and isinstance(right, types.Integer)
            and signed in ("add", "sub")
        ):
            return left
        if isinstance(right, ContiguousIndices) and isinstance(left, types.Integer) and signed == "add":
            return right
        return vectors.pop() if len(vectors) == 1 else None  # mixed vector types need a cast

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        left, right = (cast_value(context, builder, args[i], signature.args[i], vector) for i in (0, 1))
        if vector.is_float:
            return getattr(builder, f"f{signed}")(left, right)
        if signed in "<>":
            compare = builder.icmp_signed if vector.dtype.signed else builder.icmp_unsigned
            return builder.select(compare(signed, left, right), left, right)
        return getattr(builder, signed if vector.dtype.signed else unsigned or signed)(left, right)

    type_callable(function)(lambda _: infer_result_type)
    for sides in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *sides)(generate)


for _name in arithmetic.CASTS:
    _define_cast(getattr(arithmetic, _name))
_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")
_define_operator(operator.truediv, "div")  # floats only
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "ashr", "lshr")
_define_operator(min, "<")
_define_operator(max, ">")


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, offset: Any, lanes: Any) -> Any:
    """Load `pointer[offset : offset + lanes]` as a vector, at any alignment."""
    vector = Vector(pointer.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), vector.llvm.as_pointer())
        return builder.load(address, align=1)

    return vector(pointer, types.intp, lanes), generate


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    """Cast `vector` to the pointer's type and write it from `pointer[offset]` on."""
    stored = Vector(pointer.dtype, vector.lanes)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), stored.llvm.as_pointer())
        builder.store(cast_value(context, builder, args[2], vector, stored), address, align=1)

    return types.void(pointer, types.intp, vector), generate


@intrinsic(prefer_literal=True)
def broadcast(_: Any, scalar: Any, lanes: Any) -> Any:
    """Return a vector with `scalar` in each of its `lanes`."""
    vector = Vector(scalar, lanes.literal_value)
    return vector(scalar, lanes), lambda context, builder, signature, args: cast_value(
        context, builder, args[0], scalar, vector
    )


@intrinsic(prefer_literal=True)
def arange(_: Any, lanes: Any) -> Any:
    """Return the int32 vector 0, 1, ..., lanes - 1."""
    vector = Vector(types.int32, lanes.literal_value)
    return vector(lanes), lambda *_: make_index_vector(range(vector.lanes))


@intrinsic
def concatenate(_: Any, left: Any, right: Any) -> Any:
    """Concatenate two vectors of the same type."""
    vector = Vector(left.dtype, 2 * left.lanes)
    return vector(left, right), lambda context, builder, signature, args: builder.shuffle_vector(
        *args, make_index_vector(range(vector.lanes))
    )


@intrinsic
def bitcast(_: Any, vector: Any, dtype: Any) -> Any:
    """Reinterpret the bits of `vector` as lanes of `dtype`."""
    result = Vector(dtype.dtype, vector.lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(vector, dtype), lambda context, builder, signature, args: builder.bitcast(
        args[0], result.llvm
    )


def get_interleave_order(lanes: int, group: int, half: int) -> list[int]:
    """Return shuffle indices that interleave the low (0) or high (1) `half` of each `group` of lanes."""
    order = np.arange(2 * lanes).reshape(2, -1, 2, group // 2)[:, :, half]
    return order.transpose(1, 2, 0).ravel().tolist()


def _make_unpack(half: int) -> Any:
    @intrinsic
    def unpack(_: Any, left: Any, right: Any) -> Any:
        order = make_index_vector(get_interleave_order(left.lanes, 128 // left.dtype.bitwidth, half))
        return left(left, right), lambda context, builder, signature, args: builder.shuffle_vector(
            *args, order
        )

    return unpack


# Interleave within each 128-bit lane, which is one instruction on every CPU.
unpack_low = _make_unpack(0)
unpack_high = _make_unpack(1)


def make_shuffle(indices: Any) -> Any:
    """Return a Numba intrinsic that computes `vector[indices]`."""
    order = np.ravel(indices).tolist()

    @intrinsic
    def shuffle(_: Any, vector: Any) -> Any:
        return Vector(vector.dtype, len(order))(
            vector
        ), lambda context, builder, signature, args: builder.shuffle_vector(
            args[0], args[0], make_index_vector(order)
        )

    return shuffle


# Most loops process 16 RGB pixels per iteration.
PIXELS_PER_VECTOR = 16
_RGB = np.arange(3 * PIXELS_PER_VECTOR).reshape(PIXELS_PER_VECTOR, 3)
extract_red, extract_green, extract_blue = (make_shuffle(_RGB[:, channel]) for channel in range(3))
reverse_pixels = make_shuffle(_RGB[::-1])
_interleave_planes = make_shuffle(_RGB.reshape(3, PIXELS_PER_VECTOR).T)


@register_jitable(forceinline=True)
def interleave_rgb(red: Any, green: Any, blue: Any) -> Any:
    """Interleave three 16-lane channel vectors into 16 RGB pixels."""
    return _interleave_planes(concatenate(concatenate(red, green), concatenate(blue, blue)))
