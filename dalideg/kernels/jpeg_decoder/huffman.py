"""The symbol decoder, which Numba compiles for the index pass and CuPy for the GPU.

`tables` is a uint16 array. From offset `base` it has an index's tables, followed by the lookup tables that
`fill_lookup_tables` derives from them. No content of an index can cause an access beyond those.
"""

from dalideg.kernels.arithmetic import Memory, int32, uint16
from dalideg.kernels.jpeg_decoder import layout

DC_LOOKUP_BITS = 7
AC_LOOKUP_BITS = 9
LOOKUP_PAIR_LENGTH = (1 << DC_LOOKUP_BITS) + (1 << AC_LOOKUP_BITS)
EXPANDED_TABLE_LENGTH = layout.TABLE_LENGTH + 2 * LOOKUP_PAIR_LENGTH

# An entry is `symbol << 5 | code_length`. An undefined code gives a run of 64, which no block can contain.
UNDEFINED_CODE_ENTRY = (64 << 4 | 1) << 5 | 16


def locate_tables(base: int, is_chroma: int, is_ac: int) -> tuple[int, int, int]:
    """Return the offset of a Huffman table, the offset of its lookup table, and the lookup's bit count."""
    return (
        base
        + layout.QUANTIZATION_LENGTH
        + is_chroma * layout.TABLE_PAIR_LENGTH
        + is_ac * layout.DC_TABLE_LENGTH,
        base + layout.TABLE_LENGTH + is_chroma * LOOKUP_PAIR_LENGTH + (is_ac << DC_LOOKUP_BITS),
        DC_LOOKUP_BITS + is_ac * (AC_LOOKUP_BITS - DC_LOOKUP_BITS),
    )


def search_code(tables: Memory, table: int, code: int, min_length: int, max_length: int) -> int:
    """Return the entry for the left-aligned 16-bit `code`, or 0 if it is longer than `max_length`."""
    if code >= int32(tables[table + max_length - 1]):
        return 0
    length = min_length
    for index in range(min_length - 1, max_length - 1):
        length += int32(code >= int32(tables[table + index]))
    rank = ((code >> (16 - length)) + int32(tables[table + layout.SYMBOL_OFFSETS + length - 1])) & 255
    symbol = (int32(tables[table + layout.SYMBOLS + (rank >> 1)]) >> (8 * (rank & 1))) & 255
    return symbol << 5 | length


def fill_lookup_tables(tables: Memory, base: int, start: int, step: int) -> None:
    """Fill entries `start`, `start + step` and so on, of each of the four lookup tables."""
    for is_chroma in range(2):
        for is_ac in range(2):
            table, lookup, bit_count = locate_tables(base, is_chroma, is_ac)
            for prefix in range(start, 1 << bit_count, step):
                entry = search_code(tables, table, prefix << (16 - bit_count), 1, bit_count)
                tables[lookup + prefix] = uint16(entry)


def decode_symbol(tables: Memory, base: int, is_chroma: int, is_ac: int, window: int) -> tuple[int, int, int]:
    """Decode one Huffman code and its magnitude bits.

    Args:
        tables: The expanded tables.
        base: The offset of this image's tables in `tables`.
        is_chroma: 1 for the Cb and Cr components, else 0.
        is_ac: 1 for an AC coefficient, 0 for a DC difference.
        window: The next 32 bits of the data, as an unsigned integer.

    Returns:
        The number of bits consumed (at most 31), the run of zero coefficients, and the signed value.
    """
    table, lookup, bit_count = locate_tables(base, is_chroma, is_ac)
    code = int32(window >> 16)
    entry = int32(tables[lookup + (code >> (16 - bit_count))])
    if entry == 0:
        entry = int32(search_code(tables, table, code, bit_count + 1, 16))
        if entry == 0:
            entry = int32(UNDEFINED_CODE_ENTRY)
    length = entry & 31
    size = (entry >> 5) & 15
    mask = (1 << size) - 1
    magnitude = (int32(window) >> (32 - length - size)) & mask
    return length + size, entry >> 9, magnitude - (mask if 2 * magnitude <= mask else 0)


def is_end_of_block(run: int, value: int) -> bool:
    """Return whether an AC symbol ends its block. A run of 15 with no value stands for 16 zeros."""
    return value == 0 and run != 15
