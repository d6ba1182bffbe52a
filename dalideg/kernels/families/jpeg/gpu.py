"""JPEG on a GPU. The first pass writes requantized planes to scratch, and `compute_pixel` upsamples them."""

import numpy as np
import torch
from cupyx import jit

from dalideg.kernels import gpu, layout
from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.families.jpeg import arithmetic
from dalideg.kernels.gpu import (
    KernelBatch,
    compile_device_module,
    device_rawkernel,
    get_source_offset,
    int32,
    int64,
    locate_thread_block,
    rawkernel,
    uses_family,
)

ops = compile_device_module(arithmetic)

TILE_SIZE = 32  # pixels per side of a thread block's tile; each thread loads one 2x2 quad
BLOCK_STRIDE = 72  # an 8x8 block in shared memory, with a row stride of 9 to avoid bank conflicts


def get_scratch_size(height: int, width: int) -> int:
    return _count_tiles(height, width) * TILE_SIZE**2 * 3 // 2


def _count_tiles(height: int, width: int) -> int:
    return -(-height // TILE_SIZE) * -(-width // TILE_SIZE)


def run_first_pass(batch: KernelBatch) -> None:
    tile_count = _count_tiles(batch.height, batch.width)
    tensors = [batch.images, batch.plan, batch.levels, batch.scratch.view(torch.int32)]
    gpu.launch(requantize_tiles, len(batch.plan) * tile_count, tensors, [*batch.scalar_arguments, tile_count])


@device_rawkernel
def load_ycbcr(images: Memory, offset: int) -> tuple[int, int, int]:
    return ops.rgb_to_ycbcr(int32(images[offset]), int32(images[offset + 1]), int32(images[offset + 2]))


@device_rawkernel
def get_plane_offset(plane: int, y: int, x: int, height: int, width: int) -> int:
    """Return the scratch offset of (y, x) in a plane: luma in whole tiles, then rows of Cb and Cr."""
    pitch = (width + TILE_SIZE - 1) & -TILE_SIZE
    above = ((height + TILE_SIZE - 1) & -TILE_SIZE) if plane > 0 else 0
    return (above + y) * pitch + (plane >> 1) * (pitch >> 1) + x


@rawkernel
def requantize_tiles(
    images: Memory,
    plan: Memory,
    levels: Memory,
    scratch_words: Memory,
    height: int,
    width: int,
    level_columns: int,
    scratch_stride: int,
    blocks_per_sample: int,
) -> None:
    """Convert one tile per thread block to YCbCr 4:2:0, requantize it, and write it to scratch."""
    sample, row, tile = locate_thread_block(blocks_per_sample)
    level = plan[row + layout.LEVEL] * level_columns
    if not uses_family(plan, row, levels, level, layout.JPEG):
        return
    blocks = jit.shared_memory(np.int32, 24 * BLOCK_STRIDE)  # 16 of luma, 4 of Cb, 4 of Cr
    thread = int32(jit.threadIdx.x)
    tiles_per_row = (width + TILE_SIZE - 1) // TILE_SIZE
    top = tile // tiles_per_row * TILE_SIZE
    left = (tile - tile // tiles_per_row * tiles_per_row) * TILE_SIZE
    quad_y = thread >> 4
    quad_x = thread & 15

    # Below the image, chroma repeats its last downsampled row and luma its last row.
    upper = min(top + 2 * quad_y, (height - 1) & -2)
    is_below_image = top + 2 * quad_y >= height
    blue = 0
    red = 0
    for side in range(2):
        x = min(left + 2 * quad_x + side, width - 1)
        luma0, cb0, cr0 = load_ycbcr(images, get_source_offset(plan, row, upper, x, height, width))
        lower = get_source_offset(plan, row, min(upper + 1, height - 1), x, height, width)
        luma1, cb1, cr1 = load_ycbcr(images, lower)
        offset = ((quad_y >> 2) * 4 + (quad_x >> 2)) * BLOCK_STRIDE + (quad_y & 3) * 18 + (quad_x & 3) * 2
        blocks[offset + side] = (luma1 if is_below_image else luma0) - 128
        blocks[offset + side + 9] = luma1 - 128
        blue += cb0 + cb1
        red += cr0 + cr1
    offset = (16 + (quad_y >> 3) * 2 + (quad_x >> 3)) * BLOCK_STRIDE + (quad_y & 7) * 9 + (quad_x & 7)
    blocks[offset] = ops.downsample_chroma(blue, quad_x) - 128
    blocks[offset + 4 * BLOCK_STRIDE] = ops.downsample_chroma(red, quad_x) - 128
    jit.syncthreads()

    block = thread >> 3
    line = thread & 7
    if block < 24:
        ops.encode_row(blocks, 9 * thread, 1)
    jit.syncthreads()
    if block < 24:
        entry = level + layout.VALUES + (block >> 4) * layout.JPEG_TABLE_SIZE + line
        ops.requantize_column(blocks, block * BLOCK_STRIDE + line, 9, levels, entry)
    jit.syncthreads()
    if block < 24:
        if block < 16:
            offset = get_plane_offset(0, top + (block >> 2) * 8 + line, left + (block & 3) * 8, height, width)
        else:
            y = (top >> 1) + (block & 2) * 4 + line
            offset = get_plane_offset((block >> 2) - 3, y, (left >> 1) + (block & 1) * 8, height, width)
        word = (int64(sample) * scratch_stride + offset) >> 2
        first, second, third, fourth = ops.decode_row(blocks, 9 * thread, 1)
        scratch_words[word] = first | (second << 16)
        scratch_words[word + 1] = third | (fourth << 16)


@device_rawkernel
def load_upsampled_chroma(
    scratch: Memory, start: int, plane: int, y: int, x: int, height: int, width: int
) -> int:
    """Interpolate the chroma value of pixel (y, x) from `plane`, which is 1 for Cb or 2 for Cr."""
    smooth = ops.is_chroma_interpolated(width)
    near = start + get_plane_offset(plane, y >> 1, 0, height, width)
    far = start + get_plane_offset(
        plane, ops.get_chroma_neighbor(y, (height + 1) >> 1, smooth), 0, height, width
    )
    other = ops.get_chroma_neighbor(x, (width + 1) >> 1, smooth)
    return ops.upsample_chroma(
        ops.blend_chroma(int32(scratch[near + (x >> 1)]), int32(scratch[far + (x >> 1)])),
        ops.blend_chroma(int32(scratch[near + other]), int32(scratch[far + other])),
        x & 1,
    )


@device_rawkernel
def compute_pixel(
    images: Memory,
    plan: Memory,
    row: int,
    levels: Memory,
    level: int,
    normals: Memory,
    scratch: Memory,
    scratch_uint16: Memory,
    start: int,
    y: int,
    x: int,
    height: int,
    width: int,
) -> tuple[int, int, int]:
    """Return the degraded RGB value of pixel (y, x)."""
    return ops.ycbcr_to_rgb(
        int32(scratch[start + get_plane_offset(0, y, x, height, width)]),
        load_upsampled_chroma(scratch, start, 1, y, x, height, width),
        load_upsampled_chroma(scratch, start, 2, y, x, height, width),
    )
