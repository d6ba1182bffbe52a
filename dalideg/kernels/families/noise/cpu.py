"""Pointwise noise loops for a CPU."""

import numpy as np

from dalideg.kernels import layout, simd
from dalideg.kernels.arithmetic import Memory, int16, int32
from dalideg.kernels.families.noise import arithmetic as ops
from dalideg.kernels.native import (
    allocate_on_stack,
    cast_pointer,
    get_pointer,
    inline_module_functions,
    jit_function,
    kernel,
    round_up,
)

inline_module_functions(ops)

CHUNK_PIXELS = 352  # small enough to stay in the L1 cache
CHUNK_VALUES = 3 * CHUNK_PIXELS
LANES = 32
_repeat_per_channel = simd.make_shuffle(np.arange(3 * simd.PIXELS_PER_VECTOR) // 3)


@jit_function
def generate_offsets(
    offsets: Memory, first: int, count: int, row: Memory, level: Memory, normals: Memory
) -> None:
    """Write `count` noise offsets to `offsets`, starting at the even value index `first`."""
    random_bits = cast_pointer(offsets, np.uint16)
    amount = level[layout.AMOUNT]
    key_low = ops.derive_stream_key(row[layout.KEY_LOW], level[layout.STREAM])
    key_high = ops.derive_stream_key(row[layout.KEY_HIGH], level[layout.STREAM])
    for x in range(0, count, LANES):
        pairs = ops.random_uint32(key_low, key_high, simd.arange(16) + ((first + x) >> 1))
        simd.store(cast_pointer(offsets, np.uint32), x >> 1, pairs)
    if level[layout.FAMILY] == layout.GAUSSIAN:
        for x in range(count):
            offsets[x] = normals[random_bits[x]]
        for x in range(0, count, LANES):
            simd.store(offsets, x, ops.compute_gaussian_offset(int32(simd.load(offsets, x, LANES)), amount))
    else:
        for x in range(0, count, LANES):
            simd.store(
                offsets, x, ops.compute_impulse_offset(int32(simd.load(random_bits, x, LANES)), amount)
            )


@jit_function
def generate_pixel_offsets(
    offsets: Memory, first: int, count: int, row: Memory, level: Memory, normals: Memory
) -> None:
    """Write the RGB noise offsets of `count` pixels, starting at the even pixel index `first`."""
    values_per_pixel = 1 if level[layout.MONO] else 3
    generate_offsets(offsets, values_per_pixel * first, values_per_pixel * count, row, level, normals)
    if level[layout.MONO]:  # from the end, so that nothing is overwritten before it is read
        for x in range(
            round_up(count, simd.PIXELS_PER_VECTOR) - simd.PIXELS_PER_VECTOR, -1, -simd.PIXELS_PER_VECTOR
        ):
            simd.store(offsets, 3 * x, _repeat_per_channel(simd.load(offsets, x, 16)))


def get_scratch_size(height: int, width: int, level_columns: int) -> int:
    return 0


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
    """Write rows `top` to `bottom` of the noisy image into the same rows of `out`."""
    start = top * width
    stop = bottom * width
    offsets = allocate_on_stack(CHUNK_VALUES, int16(0))
    for first in range(start & ~1, stop, CHUNK_PIXELS):
        count = min(CHUNK_PIXELS, stop - first)
        generate_pixel_offsets(offsets, first, count, row, level, normals)
        for x in range(0, 3 * count, LANES):
            values = int16(simd.load(image, 3 * first + x, LANES))
            simd.store(out, 3 * first + x, ops.add_offset(values, simd.load(offsets, x, LANES)))


@kernel
def generate_noise_fields(plan: Memory, levels: Memory, normals: Memory, ends: Memory) -> Memory:
    """Return the concatenated int16 noise offsets of all samples, for an engine that adds them itself.

    `levels` has one row per sample, and `ends` has the end index of each sample in the result.
    """
    fields = np.empty(ends[-1] + 2 * LANES, np.int16)
    start = 0
    for sample in range(len(plan)):
        row = get_pointer(plan, sample * plan.shape[1])
        level = get_pointer(levels, sample * levels.shape[1])
        generate_pixel_offsets(
            get_pointer(fields, start), 0, (ends[sample] - start) // 3, row, level, get_pointer(normals, 0)
        )
        start = ends[sample]
    return fields[:start]
