"""The fused GPU kernel. For each family, a first pass fills scratch and `compose` writes the output."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from cupyx import jit

from dalideg.kernels import gpu, layout
from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.families import find_family
from dalideg.kernels.gpu import (
    THREADS,
    KernelBatch,
    device_rawkernel,
    get_source_offset,
    int32,
    int64,
    locate_thread_block,
    ops,
    rawkernel,
)

MAX_SCRATCH_BYTES = 1 << 29  # a batch that needs more is split into several launches
BLACK = -1  # fill mode of pixels beyond the image, and of erased pixels around the box


def render(
    images: torch.Tensor,
    plan: torch.Tensor,
    levels: torch.Tensor,
    families: frozenset[int],
    normals: torch.Tensor,
    lookup: torch.Tensor,
) -> torch.Tensor:
    """Apply `plan` to contiguous (N, H, W, 3) images. The result has the dtype of `lookup`."""
    height, width = images.shape[1:3]
    family_modules = {code: find_family(code).gpu for code in families}
    scratch_stride = max(
        4, *(family_module.get_scratch_size(height, width) for family_module in family_modules.values())
    )
    chunk_size = max(MAX_SCRATCH_BYTES // scratch_stride, 1)
    blocks_per_sample = -(-height * width // THREADS)
    out = lookup.new_empty((len(plan), height, width, 3))
    scratch = images.new_empty(min(chunk_size, len(plan)) * scratch_stride)
    for start in range(0, len(plan), chunk_size):
        batch = KernelBatch(
            images, plan[start : start + chunk_size], levels, scratch, height, width, scratch_stride
        )
        tensors = [images, batch.plan, levels, scratch, scratch.view(torch.uint16), normals, lookup]
        for code, family_module in family_modules.items():
            if family_module.get_scratch_size(height, width):
                family_module.run_first_pass(batch)
            block_count = len(batch.plan) * blocks_per_sample
            gpu.launch(
                _build_compose_kernel(family_module),
                block_count,
                [*tensors, out[start : start + chunk_size]],
                [*batch.scalar_arguments, blocks_per_sample, code],
            )
    return out


@device_rawkernel
def get_fill_mode(plan: Memory, row: int, y: int, x: int, height: int, width: int) -> int:
    """Return the fill mode of pixel (y, x): CLEAN, DEGRADED, ERASED or BLACK."""
    if y < 0 or y >= height or x < 0 or x >= width:
        return BLACK
    in_rows = plan[row + layout.TOP] <= y and y < plan[row + layout.BOTTOM]
    in_columns = plan[row + layout.LEFT] <= x and x < plan[row + layout.RIGHT]
    if in_rows and in_columns:
        return plan[row + layout.INSIDE]
    return BLACK if plan[row + layout.OUTSIDE] == layout.ERASED else plan[row + layout.OUTSIDE]


@cache
def _build_compose_kernel(family_module: ModuleType) -> Any:
    """Return the `compose` kernel, specialized for one family's `compute_pixel`."""
    compute_pixel = family_module.compute_pixel

    def compose(
        images: Memory,
        plan: Memory,
        levels: Memory,
        scratch: Memory,
        scratch_uint16: Memory,
        normals: Memory,
        lookup: Memory,
        out: Memory,
        height: int,
        width: int,
        level_columns: int,
        scratch_stride: int,
        blocks_per_sample: int,
        family: int,
    ) -> None:
        """Write one output pixel per thread, through shared memory so that the stores coalesce."""
        sample, row, block_index = locate_thread_block(blocks_per_sample)
        level = plan[row + layout.LEVEL] * level_columns
        if levels[level + layout.FAMILY] != family:
            return
        shared_values = jit.shared_memory(np.int32, 3 * THREADS)
        thread = int32(jit.threadIdx.x)
        pixel = block_index * THREADS + thread
        y = pixel // width + plan[row + layout.SHIFT_Y]
        x = pixel - pixel // width * width + plan[row + layout.SHIFT_X]
        fill = get_fill_mode(plan, row, y, x, height, width)
        if fill == layout.DEGRADED:
            start = int64(sample) * scratch_stride
            shared_values[3 * thread], shared_values[3 * thread + 1], shared_values[3 * thread + 2] = (
                compute_pixel(
                    images,
                    plan,
                    row,
                    levels,
                    level,
                    normals,
                    scratch,
                    scratch_uint16,
                    start,
                    y,
                    x,
                    height,
                    width,
                )
            )
        else:
            for channel in range(3):
                value = 0
                if fill == layout.ERASED:
                    value = ops.get_color_channel(plan[row + layout.COLOR], channel)
                elif fill != BLACK:
                    value = int32(images[get_source_offset(plan, row, y, x, height, width) + channel])
                shared_values[3 * thread + channel] = value
        jit.syncthreads()

        size = height * width * 3
        first = block_index * 3 * THREADS
        for index in range(thread, min(3 * THREADS, size - first), THREADS):
            channel = index - index // 3 * 3
            out[int64(sample) * size + (first + index)] = lookup[256 * channel + shared_values[index]]

    return rawkernel(compose)
