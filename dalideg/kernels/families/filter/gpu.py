"""Separable filters on a GPU. The first pass is vertical, and `compute_pixel` is the horizontal pass."""

import torch
from cupyx import jit

from dalideg.kernels import gpu, layout
from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.families.filter import arithmetic
from dalideg.kernels.gpu import (
    THREADS,
    KernelBatch,
    compile_device_module,
    device_rawkernel,
    int32,
    int64,
    locate_thread_block,
    rawkernel,
    uses_family,
)

ops = compile_device_module(arithmetic)


def get_scratch_size(height: int, width: int) -> int:
    return -(-height * width // THREADS) * THREADS * 6


def run_first_pass(batch: KernelBatch) -> None:
    images = batch.images
    is_aligned = batch.width % 4 == 0 and images.data_ptr() % 4 == 0 and images.storage_offset() % 4 == 0
    words = images.view(-1).view(torch.int32) if is_aligned else images
    blocks_per_sample = -(-batch.height * batch.width * 3 // words.itemsize // THREADS)
    tensors = [words, batch.plan, batch.levels, batch.scratch.view(torch.uint16)]
    gpu.launch(
        filter_columns,
        len(batch.plan) * blocks_per_sample,
        tensors,
        [*batch.scalar_arguments, blocks_per_sample, words.itemsize],
    )


@device_rawkernel
def apply_tap_to_byte(above: int, below: int, byte: int, tap: int) -> int:
    """Apply `tap` to byte number `byte` of the words `above` and `below`."""
    return ops.apply_tap(
        ops.pixel_to_sample((above >> (8 * byte)) & 255),
        ops.pixel_to_sample((below >> (8 * byte)) & 255),
        tap,
    )


@rawkernel
def filter_columns(
    words: Memory,
    plan: Memory,
    levels: Memory,
    scratch_uint16: Memory,
    height: int,
    width: int,
    level_columns: int,
    scratch_stride: int,
    blocks_per_sample: int,
    word_bytes: int,
) -> None:
    """Run the vertical pass on the unflipped image, since a symmetric filter commutes with a flip.

    Each thread processes one of `words`, which have 4 bytes if the rows are 4-byte aligned, and else 1.
    """
    sample, row, block_index = locate_thread_block(blocks_per_sample)
    level = plan[row + layout.LEVEL] * level_columns
    row_words = 3 * width // word_bytes
    word = block_index * THREADS + int32(jit.threadIdx.x)
    if word >= height * row_words or not uses_family(plan, row, levels, level, layout.FILTER):
        return
    image = int64(plan[row + layout.SOURCE]) * (height * row_words)
    tap_count = levels[level + layout.VERTICAL_TAPS]
    border_mask = (
        levels[level + layout.ZERO_BORDER] - 1
    )  # zeroes the samples beyond the edge, for zero padding
    y = word // row_words
    sum0 = ops.init_accumulator(tap_count)
    sum1 = sum0
    sum2 = sum0
    sum3 = sum0
    for distance in range(tap_count):
        above = int32(words[image + (word - min(distance, y) * row_words)])
        below = int32(words[image + (word + min(distance, height - 1 - y) * row_words)])
        above = above & (border_mask if distance > y else -1)
        below = below & (border_mask if distance > height - 1 - y else -1)
        tap = levels[level + layout.VALUES + 2 * distance + 1]
        sum0 += apply_tap_to_byte(above, below, 0, tap)
        sum1 += apply_tap_to_byte(above, below, 1, tap)
        sum2 += apply_tap_to_byte(above, below, 2, tap)
        sum3 += apply_tap_to_byte(above, below, 3, tap)
    offset = int64(sample) * (scratch_stride >> 1) + word * word_bytes
    scratch_uint16[offset] = ops.accumulator_to_sample(sum0)
    if word_bytes == 4:
        scratch_uint16[offset + 1] = ops.accumulator_to_sample(sum1)
        scratch_uint16[offset + 2] = ops.accumulator_to_sample(sum2)
        scratch_uint16[offset + 3] = ops.accumulator_to_sample(sum3)


@device_rawkernel
def filter_row(
    samples: Memory, start: int, x: int, width: int, levels: Memory, level: int
) -> tuple[int, int, int]:
    """Return the RGB result of the horizontal pass at column `x` of the row at offset `start`."""
    tap_count = levels[level + layout.AMOUNT]
    border_mask = levels[level + layout.ZERO_BORDER] - 1
    red = ops.init_accumulator(tap_count)
    green = red
    blue = red
    for distance in range(tap_count):
        left = start + 3 * max(x - distance, 0)
        right = start + 3 * min(x + distance, width - 1)
        left_mask = border_mask if distance > x else -1
        right_mask = border_mask if distance > width - 1 - x else -1
        tap = levels[level + layout.VALUES + 2 * distance]
        red += ops.apply_tap(samples[left] & left_mask, samples[right] & right_mask, tap)
        green += ops.apply_tap(samples[left + 1] & left_mask, samples[right + 1] & right_mask, tap)
        blue += ops.apply_tap(samples[left + 2] & left_mask, samples[right + 2] & right_mask, tap)
    return ops.accumulator_to_pixel(red), ops.accumulator_to_pixel(green), ops.accumulator_to_pixel(blue)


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
    column = width - 1 - x if plan[row + layout.FLIP] != 0 else x
    return filter_row(scratch_uint16, (start >> 1) + y * width * 3, column, width, levels, level)
