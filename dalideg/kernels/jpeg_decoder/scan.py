"""The pass over a file's entropy-coded data, which validates it and writes the segment index."""

from typing import Any

import numpy as np

from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.jpeg_decoder import huffman, layout
from dalideg.kernels.jpeg_decoder.markers import EOI, RST0, read_marker
from dalideg.kernels.jpeg_decoder.status import Status
from dalideg.kernels.native import get_pointer, inline, jit_function, round_up

# The bit offset is checked after each block, which has at most 64 symbols of 31 bits.
_OVERREAD_BYTES = 64 * 4 + 16
# The strict host decode accepts 16 bytes before the end-of-image marker, and stuffing can double these.
_MAX_PADDING_BYTES = 8
# libjpeg-turbo's SIMD IDCT adds pairs of first-pass outputs in 16 bits. Such a sum is at most 16 times the
# L2 norm of the dequantized block. The norm of 8-bit samples is at most 1024 before quantization.
# This limit also keeps a DC predictor within 12 bits.
_MAX_SQUARED_NORM = 2040**2


@jit_function
def index_scan(
    file: np.ndarray, offset: int, header: np.ndarray, tables: np.ndarray, entries: np.ndarray
) -> Status:
    """Validate the entropy-coded data, and write an index entry for each segment.

    Args:
        file: The bytes of the file.
        offset: The offset in `file` of the first byte after the scan header.
        header: The index's header.
        tables: The index's tables, expanded by `huffman.fill_lookup_tables`.
        entries: The uint32 output, with two words for each segment.

    Returns:
        The file's status.
    """
    sampling, segment_mcus = header[layout.SAMPLING], header[layout.SEGMENT_MCUS]
    mcu_rows, mcu_columns = layout.count_mcus(header[layout.HEIGHT], header[layout.WIDTH], sampling)
    luma_blocks, block_count = layout.count_blocks(sampling)
    mcu_count = mcu_rows * mcu_columns
    interval = header[layout.RESTART_INTERVAL] if header[layout.RESTART_INTERVAL] else mcu_count
    # One restart interval without byte stuffing, and the offset in it of each byte that was stuffed.
    data = np.zeros(round_up(len(file) - offset + _OVERREAD_BYTES, 4), np.uint8)
    stuffed_offsets = np.empty(len(file) // 2 + 1, np.int32)
    words = data.view(np.uint32)

    predictors = np.zeros(3, np.int64)
    entry_word = column = 0
    for first_mcu in range(0, mcu_count, interval):
        marker_offset, data_bytes = _remove_stuffing(file, offset, get_pointer(data, 0), stuffed_offsets)
        bit_offset = stuffed_count = 0
        predictors[:] = 0
        for _ in range(min(interval, mcu_count - first_mcu)):
            if column % segment_mcus == 0:
                while stuffed_offsets[stuffed_count] < bit_offset >> 3:
                    stuffed_count += 1
                entries[entry_word], entries[entry_word + 1] = layout.pack_index_entry(
                    8 * (offset + stuffed_count) + bit_offset, predictors[0], predictors[1], predictors[2]
                )
                entry_word += 2
            column = column + 1 if column + 1 < mcu_columns else 0
            for block in range(block_count):
                bit_offset, squared_norm = _scan_block(
                    get_pointer(words, 0),
                    bit_offset,
                    get_pointer(tables, 0),
                    max(block - luma_blocks + 1, 0),
                    get_pointer(predictors, 0),
                )
                if bit_offset > 8 * data_bytes:
                    return Status.TRUNCATED_SCAN
                if squared_norm < 0:
                    return Status.INVALID_HUFFMAN_CODE
                if squared_norm > _MAX_SQUARED_NORM:
                    return Status.UNSUPPORTED_COEFFICIENTS

        padding_bytes = (8 * data_bytes - bit_offset) >> 3
        marker, offset = read_marker(file, marker_offset)
        is_last = first_mcu + interval >= mcu_count
        if not is_last and marker != RST0 + first_mcu // interval % 8:
            return Status.INVALID_RESTART_MARKER
        if padding_bytes > (_MAX_PADDING_BYTES if is_last else 0) or (is_last and marker != EOI):
            return Status.UNSUPPORTED_MARKERS
    data[0] = words[0] = tables[0] = 0  # pointers do not keep an array alive
    return Status.OK


@jit_function
def _remove_stuffing(
    file: np.ndarray, offset: int, data: Memory, stuffed_offsets: np.ndarray
) -> tuple[int, int]:
    """Copy the bytes before the next marker to `data`. Return the marker's offset, and their count.

    `stuffed_offsets` gets the offset in `data` of each 0xFF, and then the count as a sentinel.
    """
    source = get_pointer(file, 0)
    data_bytes = stuffed_count = 0
    while offset < len(file):
        value = source[offset]
        if value == 0xFF:
            if offset + 1 == len(file) or source[offset + 1] != 0:
                break
            offset += 1
            stuffed_offsets[stuffed_count] = data_bytes
            stuffed_count += 1
        data[data_bytes ^ 3] = value  # the first byte of a little-endian word is its least significant
        data_bytes += 1
        offset += 1
    stuffed_offsets[stuffed_count] = data_bytes
    return offset, data_bytes


@inline
def _read_bits(words: Memory, bit_offset: int) -> Any:
    """Return the 64 bits at `bit_offset`, as int64."""
    index, shift = bit_offset >> 5, bit_offset & 31
    pair = np.int64(words[index]) << 32 | np.int64(words[index + 1])
    return pair << shift | np.int64(words[index + 2]) >> (32 - shift)


@inline
def _get_window(bits: int, skipped_bits: int) -> int:
    """Return the 32 bits that follow the first `skipped_bits` of the 64 `bits`."""
    return (bits >> (32 - skipped_bits)) & 0xFFFFFFFF


@inline
def _scan_block(
    words: Memory, bit_offset: int, tables: Memory, component: int, predictors: Memory
) -> tuple[int, int]:
    """Return the bit offset after a block, and its squared L2 norm, or -1 if it has an invalid code."""
    is_chroma = min(component, 1)
    bits = _read_bits(words, bit_offset)
    bit_count, run, value = huffman.decode_symbol(tables, 0, is_chroma, 0, _get_window(bits, 0))
    bit_offset += bit_count
    is_valid = run == 0
    predictors[component] += value
    coefficient = predictors[component] * (np.int64(tables[64 * component]) >> 6)
    squared_norm = coefficient * coefficient
    index = 1
    while index < 64:
        # The window comes from the previous load, so that no load waits for the latest symbol's length.
        window = _get_window(bits, bit_count)
        bits = _read_bits(words, bit_offset)
        bit_count, run, value = huffman.decode_symbol(tables, 0, is_chroma, 1, window)
        bit_offset += bit_count
        if huffman.is_end_of_block(run, value):
            break
        index += run
        if index > 63:
            is_valid = is_valid and value == 0
            break
        coefficient = value * (np.int64(tables[64 * component + index]) >> 6)
        squared_norm += coefficient * coefficient
        index += 1
    return bit_offset, squared_norm if is_valid else -1
