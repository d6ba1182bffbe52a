"""The first kernel: Huffman decoding, dequantization and the IDCT, with one thread for each segment.

It stores each crop's MCUs in raster order, and each block as 64 consecutive bytes, so that a thread writes
whole memory sectors.
"""

from typing import Any

import numpy as np
from cupyx import jit

from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.families.jpeg import arithmetic
from dalideg.kernels.gpu import THREADS, compile_device_module, device_rawkernel, int32, int64, rawkernel
from dalideg.kernels.jpeg_decoder import huffman, jobs, layout
from dalideg.kernels.jpeg_decoder.bit_reader import seek, skip_bits
from dalideg.kernels.jpeg_decoder.jobs import GROUP_THREADS

GROUPS_PER_THREAD_BLOCK = THREADS // GROUP_THREADS

dct = compile_device_module(arithmetic)
device_huffman = compile_device_module(huffman)
device_layout = compile_device_module(layout)
int16: Any = np.int16
uint16: Any = np.uint16
uint32: Any = np.uint32
uint64: Any = np.uint64


@device_rawkernel
def store_block(coefficients: Memory, slot: int, block_rows: Memory, block: int) -> None:
    """Store the IDCT of this thread's coefficients as block number `block`, and reset them to zero."""
    for column in jit.range(8, unroll=2):
        dct.inverse_dct(coefficients, slot + column * THREADS, 8 * THREADS, 11)
    for row in jit.range(8, unroll=2):
        first, second, third, fourth = dct.decode_row(coefficients, slot + row * 8 * THREADS, THREADS)
        low = uint32(first) | uint32(second) << 16
        high = uint32(third) | uint32(fourth) << 16
        block_rows[8 * block + row] = int64(uint64(low) | uint64(high) << 32)
        for column in range(8):
            coefficients[slot + (8 * row + column) * THREADS] = int16(0)


@rawkernel
def decode_segments(
    words: Memory, plan: Memory, block_rows: Memory, groups_offset: int, group_count: int
) -> None:
    tables = jit.shared_memory(np.uint16, GROUPS_PER_THREAD_BLOCK * huffman.EXPANDED_TABLE_LENGTH)
    coefficients = jit.shared_memory(np.int16, 64 * THREADS)
    thread = int32(jit.threadIdx.x)
    rank = thread & (GROUP_THREADS - 1)
    base = thread // GROUP_THREADS * huffman.EXPANDED_TABLE_LENGTH
    # Two warps interleave their 16-bit coefficients, so that each thread of a warp has its own bank.
    slot = (thread & -64) + 2 * (thread & 31) + ((thread >> 5) & 1)
    # A group beyond `group_count` takes the last job, and finds that its segments are beyond the crop.
    group = int32(jit.blockIdx.x) * GROUPS_PER_THREAD_BLOCK + thread // GROUP_THREADS
    job = int32(plan[groups_offset + min(group, group_count - 1)]) * jobs.JOB_COLUMNS

    entries_offset = plan[job + jobs.ENTRIES_OFFSET]
    for index in range(rank, layout.TABLE_LENGTH // 2, GROUP_THREADS):
        pair = words[entries_offset - layout.TABLE_LENGTH // 2 + index]
        tables[base + 2 * index] = uint16(pair)
        tables[base + 2 * index + 1] = uint16(pair >> 16)
    for index in range(64):
        coefficients[slot + index * THREADS] = int16(0)
    jit.syncthreads()
    device_huffman.fill_lookup_tables(tables, base, rank, GROUP_THREADS)
    jit.syncthreads()

    # Segments are numbered in column-major order, so that a warp's threads skip the same MCUs.
    segment = (group - int32(plan[job + jobs.FIRST_GROUP])) * GROUP_THREADS + rank
    segment_mcus = int32(plan[job + jobs.SEGMENT_MCUS])
    mcu_rows = int32(plan[job + jobs.MCU_ROWS])
    mcu_columns = int32(plan[job + jobs.MCU_COLUMNS])
    mcu_left = int32(plan[job + jobs.MCU_LEFT])
    segment_column = mcu_left // segment_mcus + segment // mcu_rows
    crop_row = segment - segment // mcu_rows * mcu_rows
    start = segment_column * segment_mcus - mcu_left
    if start >= mcu_columns:
        return

    image_row = int32(plan[job + jobs.MCU_TOP]) + crop_row
    image_columns = int32(plan[job + jobs.IMAGE_MCU_COLUMNS])
    entry = entries_offset + 2 * (
        image_row * device_layout.divide_up(image_columns, segment_mcus) + segment_column
    )
    bit_offset, luma, cb, cr = device_layout.unpack_index_entry(
        uint32(words[entry]), uint32(words[entry + 1])
    )
    file_offset = plan[job + jobs.FILE_OFFSET]
    file_words = int32(plan[job + jobs.FILE_WORDS])
    buffer, bit_count, follows_ff, word_index, next_word = seek(words, file_offset, file_words, bit_offset)
    interval = int32(plan[job + jobs.RESTART_INTERVAL])
    first_mcu = image_row * image_columns + mcu_left + start
    next_restart = start + (first_mcu // interval + 1) * interval - first_mcu
    luma_blocks, block_count = device_layout.count_blocks(int32(plan[job + jobs.SAMPLING]))
    first_block = plan[job + jobs.FIRST_BLOCK] + crop_row * mcu_columns * block_count

    for column in range(start, min(start + segment_mcus, mcu_columns)):
        if column == next_restart:
            buffer, bit_count, follows_ff, word_index, next_word = skip_bits(
                words,
                file_offset,
                file_words,
                buffer,
                bit_count,
                follows_ff,
                word_index,
                next_word,
                bit_count & 7,
            )
            next_restart += interval
            luma = 0
            cb = 0
            cr = 0
        for block in range(block_count):
            component = max(block - luma_blocks + 1, 0)
            is_chroma = min(component, 1)
            quantization = base + 64 * component
            symbol_bits, run, value = device_huffman.decode_symbol(
                tables, base, is_chroma, 0, uint32(buffer >> 32)
            )
            buffer, bit_count, follows_ff, word_index, next_word = skip_bits(
                words,
                file_offset,
                file_words,
                buffer,
                bit_count,
                follows_ff,
                word_index,
                next_word,
                symbol_bits,
            )
            luma += value if component == 0 else 0
            cb += value if component == 1 else 0
            cr += value if component == 2 else 0
            predictor = int16(luma if component == 0 else cb if component == 1 else cr)
            if column >= 0:
                coefficients[slot] = int16(int32(predictor) * (int32(tables[quantization]) >> 6))
            index = 1
            while index < 64:
                symbol_bits, run, value = device_huffman.decode_symbol(
                    tables, base, is_chroma, 1, uint32(buffer >> 32)
                )
                buffer, bit_count, follows_ff, word_index, next_word = skip_bits(
                    words,
                    file_offset,
                    file_words,
                    buffer,
                    bit_count,
                    follows_ff,
                    word_index,
                    next_word,
                    symbol_bits,
                )
                index += 64 if device_huffman.is_end_of_block(run, value) else run
                if index < 64 and column >= 0:
                    step_and_index = int32(tables[quantization + index])
                    coefficients[slot + (step_and_index & 63) * THREADS] = int16(
                        value * (step_and_index >> 6)
                    )
                index += 1
            if column >= 0:
                store_block(coefficients, slot, block_rows, first_block + column * block_count + block)
