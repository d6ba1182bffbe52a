"""Stages on a CPU: the loop over pixels, and loads and stores with vector indices."""

import math
import operator
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from dalideg.kernels.arithmetic import Memory, int32
from dalideg.kernels.families.noise import arithmetic as noise
from dalideg.kernels.native import (
    allocate_on_stack,
    as_read_only,
    get_pointer,
    inline_module_functions,
    kernel,
)
from dalideg.kernels.simd import ContiguousIndices, Vector, cast_value, make_index_vector
from dalideg.kernels.stages import primitives
from dalideg.kernels.stages.constants import COLUMNS, HEIGHT, PARAMETERS, WIDTH

LANES = 32
_INT32 = ir.IntType(32)

inline_module_functions(noise)
inline_module_functions(
    primitives,
    exclude=(primitives.read_pixel, primitives.write_pixel, primitives.store_value, primitives.any_lane),
)


def run_stage(
    stage: Callable[..., None],
    parameter_count: int,
    out: Memory,
    source: Memory,
    other: Memory,
    table: Memory,
    samples: Memory,
    per_channel: bool,
) -> None:
    """Run `stage` on each row of `samples`, with vectors if every sample is at least one vector wide."""
    lanes = 2 * LANES if per_channel else LANES
    loop = _compile_stage_loop(stage, parameter_count, lanes if samples[:, WIDTH].min() >= lanes else 1)
    loop(out, as_read_only(source), as_read_only(other), as_read_only(table), samples)


@cache
def _compile_stage_loop(stage: Callable[..., None], parameter_count: int, lanes: int) -> Any:
    """Return a kernel that calls `stage` for every row, with `lanes` columns per call."""
    inline_module_functions(sys.modules[stage.__module__])

    def loop(out: Memory, source: Memory, other: Memory, table: Memory, samples: Memory) -> None:
        sample = allocate_on_stack(COLUMNS, int32(0))  # a local copy, so LLVM knows that no store aliases it
        for sample_index in range(len(samples)):
            for column in range(COLUMNS):
                sample[column] = samples[sample_index, column]
            parameters = _load_tuple(get_pointer(sample, PARAMETERS), parameter_count)
            for y in range(sample[HEIGHT]):
                for step in range(0, sample[WIDTH], lanes):
                    # The last vector overlaps the one before, so no stage may work in place.
                    x = _make_contiguous_indices(min(step, sample[WIDTH] - lanes), lanes)
                    stage(
                        get_pointer(out, 0),
                        get_pointer(source, 0),
                        get_pointer(other, 0),
                        get_pointer(table, 0),
                        sample,
                        y,
                        x,
                        *parameters,
                    )

    loop.__qualname__ = f"{stage.__name__}_{lanes}"
    return kernel(loop)


@intrinsic(prefer_literal=True)
def _make_contiguous_indices(_: Any, first: Any, lanes: Any) -> Any:
    """Return the vector first, first + 1, ..., first + lanes - 1."""
    result = ContiguousIndices(lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(
            cast_value(context, builder, args[0], first, result), make_index_vector(range(result.lanes))
        )

    return result(first, lanes), generate


@intrinsic(prefer_literal=True)
def _load_tuple(_: Any, pointer: Any, count: Any) -> Any:
    """Load `count` consecutive values as a tuple."""
    result = types.Tuple([pointer.dtype] * count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.load(builder.gep(args[0], [_INT32(index)])) for index in range(len(result))]
        return context.make_tuple(builder, result, values)

    return result(pointer, count), generate


def _get_typed_pointer(builder: Any, memory: Any, offset: Any, value_type: Any) -> Any:
    return builder.bitcast(builder.gep(memory, [offset]), value_type.as_pointer())


def _gather_lanes(builder: Any, index: Any, value_type: Any, load_lane: Callable[[Any], Any]) -> Any:
    """Emit a gather through the stack, which is about as fast as a hardware gather and never overreads."""
    indices = cgutils.alloca_once_value(builder, index)
    values = cgutils.alloca_once(builder, ir.VectorType(value_type, index.type.count))
    with cgutils.for_range(builder, _INT32(index.type.count)) as loop:
        position = builder.load(builder.gep(builder.bitcast(indices, _INT32.as_pointer()), [loop.index]))
        builder.store(
            load_lane(position), builder.gep(builder.bitcast(values, value_type.as_pointer()), [loop.index])
        )
    return builder.load(values)


def _load_indexed(
    builder: Any,
    index: Any,
    value_type: Vector,
    load_contiguous: Callable[[Any], Any],
    load_scattered: Callable[[], Any],
) -> Any:
    """Emit a contiguous load if `index` is consecutive at run time, as it usually is, and else a gather."""
    first = builder.extract_element(index, _INT32(0))
    if isinstance(value_type, ContiguousIndices) or value_type.lanes == 1:
        return load_contiguous(first)
    starts = builder.sub(index, make_index_vector(range(value_type.lanes)))
    differs = builder.icmp_signed(
        "!=", starts, builder.shuffle_vector(index, index, make_index_vector([0] * value_type.lanes))
    )
    result = cgutils.alloca_once(builder, index.type)
    with builder.if_else(
        cgutils.is_null(builder, builder.bitcast(differs, ir.IntType(value_type.lanes)))
    ) as branches:
        for branch, value in zip(branches, (lambda: load_contiguous(first), load_scattered), strict=True):
            with branch:
                builder.store(value(), result)
    return builder.load(result)


@type_callable(operator.getitem)
def _type_getitem(_: Any) -> Any:
    def typer(memory: Any, index: Any) -> Any:
        is_vector_index = isinstance(memory, types.CPointer) and isinstance(index, Vector)
        return Vector(types.int32, index.lanes) if is_vector_index else None

    return typer


@lower_builtin(operator.getitem, types.CPointer, Vector)
def _lower_getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    memory, index = args
    stored = Vector(signature.args[0].dtype, signature.return_type.lanes)

    def load_contiguous(first: Any) -> Any:
        values = builder.load(_get_typed_pointer(builder, memory, first, stored.llvm), align=1)
        return cast_value(context, builder, values, stored, signature.return_type)

    def load_lane(position: Any) -> Any:
        return context.cast(builder, builder.load(builder.gep(memory, [position])), stored.dtype, types.int32)

    return _load_indexed(
        builder,
        index,
        signature.args[1],
        load_contiguous,
        lambda: _gather_lanes(builder, index, _INT32, load_lane),
    )


type_callable(primitives.store_value)(lambda _: lambda memory, index, value: types.void)
type_callable(primitives.read_pixel)(
    lambda _: lambda image, start, index: types.UniTuple(Vector(types.int32, index.lanes), 3)
)
type_callable(primitives.write_pixel)(lambda _: lambda image, start, index, red, green, blue: types.void)
type_callable(primitives.any_lane)(lambda _: lambda mask: types.boolean)
type_callable(math.sqrt)(lambda _: lambda value: value if isinstance(value, Vector) else None)


@lower_builtin(primitives.store_value, types.CPointer, Vector, types.Any)
def _lower_store_value(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    memory, index, value = args
    stored = Vector(signature.args[0].dtype, signature.args[1].lanes)
    value = cast_value(context, builder, value, signature.args[2], stored)
    if isinstance(signature.args[1], ContiguousIndices):
        builder.store(
            value,
            _get_typed_pointer(builder, memory, builder.extract_element(index, _INT32(0)), stored.llvm),
            align=1,
        )
    else:
        for lane in map(_INT32, range(stored.lanes)):
            builder.store(
                builder.extract_element(value, lane),
                builder.gep(memory, [builder.extract_element(index, lane)]),
            )
    return context.get_dummy_value()


@lower_builtin(primitives.read_pixel, types.CPointer, types.Integer, Vector)
def _lower_read_pixel(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    image = builder.gep(args[0], [args[1]])
    index = args[2]
    lanes = index.type.count

    def load_contiguous(first: Any) -> Any:
        values = builder.load(
            _get_typed_pointer(
                builder, image, builder.mul(first, _INT32(3)), Vector(types.uint8, 3 * lanes).llvm
            ),
            align=1,
        )
        order = np.column_stack([np.arange(3 * lanes).reshape(lanes, 3), [-1] * lanes]) % (3 * lanes + 1)
        return builder.bitcast(
            builder.shuffle_vector(values, values.type(None), make_index_vector(order.ravel().tolist())),
            index.type,
        )

    def load_lane(position: Any) -> Any:
        offset = builder.mul(position, _INT32(3))
        low = builder.load(_get_typed_pointer(builder, image, offset, ir.IntType(16)), align=1)
        high = builder.load(builder.gep(image, [builder.add(offset, _INT32(2))]))
        return builder.or_(builder.zext(low, _INT32), builder.shl(builder.zext(high, _INT32), _INT32(16)))

    words = _load_indexed(
        builder,
        index,
        signature.args[2],
        load_contiguous,
        lambda: _gather_lanes(builder, index, _INT32, load_lane),
    )
    channels = [builder.and_(builder.lshr(words, index.type(shift)), index.type(255)) for shift in (0, 8, 16)]
    return context.make_tuple(builder, signature.return_type, channels)


@lower_builtin(
    primitives.write_pixel, types.CPointer, types.Integer, ContiguousIndices, Vector, Vector, Vector
)
def _lower_write_pixel(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    image, start, index, red, green, blue = args
    lanes = index.type.count
    words = builder.or_(builder.or_(red, builder.shl(green, red.type(8))), builder.shl(blue, red.type(16)))
    values = builder.bitcast(words, Vector(types.uint8, 4 * lanes).llvm)
    packed = builder.shuffle_vector(
        values, values, make_index_vector([position for position in range(4 * lanes) if position % 4 < 3])
    )
    offset = builder.mul(builder.extract_element(index, _INT32(0)), _INT32(3))
    builder.store(
        packed, _get_typed_pointer(builder, builder.gep(image, [start]), offset, packed.type), align=1
    )
    return context.get_dummy_value()


@lower_builtin(primitives.any_lane, Vector)
def _lower_any_lane(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    bits = builder.bitcast(
        builder.icmp_signed("!=", args[0], args[0].type(None)), ir.IntType(signature.args[0].lanes)
    )
    return cgutils.is_not_null(builder, bits)


@lower_builtin(math.sqrt, Vector)
def _lower_sqrt(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value_type = ir.FunctionType(args[0].type, [args[0].type])
    return builder.call(
        cgutils.get_or_insert_function(
            builder.module, value_type, f"llvm.sqrt.v{signature.args[0].lanes}f32"
        ),
        args,
    )
