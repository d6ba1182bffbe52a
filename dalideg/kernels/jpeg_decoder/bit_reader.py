"""The GPU's reader of entropy-coded data, which skips stuffed zeros and restart markers as it goes.

CuPy has no structures, so the state is five values that each function takes and returns:

- `buffer`: the next `bit_count` bits, aligned to the left of a uint64.
- `bit_count`: at least 32 between calls.
- `follows_ff`: 1 if the last byte was 0xFF, whose meaning depends on the next.
- `word_index` and `next_word`: the next word of the file, which is loaded early to hide the latency.
"""

from typing import Any

import numpy as np

from dalideg.kernels.arithmetic import Memory
from dalideg.kernels.gpu import device_rawkernel, int32

uint32: Any = np.uint32
uint64: Any = np.uint64

State = tuple[int, int, int, int, int]


@device_rawkernel
def load_word(words: Memory, file_offset: int, file_words: int, word_index: int) -> int:
    """Return a word of the file, or 0 beyond its end, so that a damaged index stays in bounds."""
    word = uint32(0)
    if word_index < file_words:
        word = uint32(words[file_offset + word_index])
    return word


@device_rawkernel
def skip_bits(
    words: Memory,
    file_offset: int,
    file_words: int,
    buffer: int,
    bit_count: int,
    follows_ff: int,
    word_index: int,
    next_word: int,
    skipped_bits: int,
) -> State:
    """Advance by up to 31 bits, and refill `buffer`."""
    buffer = buffer << uint64(skipped_bits)
    bit_count -= skipped_bits
    while bit_count < 32:
        word = next_word
        word_index += 1
        next_word = load_word(words, file_offset, file_words, word_index)
        has_ff = ((word & uint32(0x7F7F7F7F)) + uint32(0x01010101)) & word & ~uint32(0x7F7F7F7F)
        if follows_ff == 0 and has_ff == 0:
            halves = word << uint32(16) | word >> uint32(16)
            big_endian = (halves & uint32(0xFF00FF)) << uint32(8) | (halves >> uint32(8)) & uint32(0xFF00FF)
            buffer |= uint64(big_endian) << uint64(32 - bit_count)
            bit_count += 32
        else:
            for position in range(4):
                byte = int32(word >> uint32(8 * position)) & 255
                if byte == 0 or (follows_ff == 0 and byte != 255):
                    buffer |= uint64(byte | 255 * follows_ff) << uint64(56 - bit_count)
                    bit_count += 8
                follows_ff = int32(byte == 255)
    return buffer, bit_count, follows_ff, word_index, next_word


@device_rawkernel
def seek(words: Memory, file_offset: int, file_words: int, bit_offset: int) -> State:
    """Return the state at `bit_offset` of the file."""
    # The earlier bytes of the first word become zeros, so that they count as 8 bits each.
    first_word = load_word(words, file_offset, file_words, bit_offset >> 5)
    first_word = first_word >> uint32(bit_offset & 24) << uint32(bit_offset & 24)
    buffer, bit_count, follows_ff, word_index, next_word = skip_bits(
        words, file_offset, file_words, uint64(0), 0, 0, bit_offset >> 5, first_word, 0
    )
    return skip_bits(
        words, file_offset, file_words, buffer, bit_count, follows_ff, word_index, next_word, bit_offset & 31
    )
