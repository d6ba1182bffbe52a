"""The layout of a file's index, which is little-endian. Packs store it, so a change needs a new version.

1. The header: `HEADER_COLUMNS` int32 values.
2. The tables: `TABLE_LENGTH` uint16 values.
3. The entries: two 32-bit words for each segment, in raster order. See `pack_index_entry`.

Numba and CuPy both compile the functions in this module.
"""

from dalideg.kernels.arithmetic import int32

FORMAT_VERSION = 1

HEADER_COLUMNS = 9
VERSION, INDEX_BYTES, FILE_BYTES, HEIGHT, WIDTH, SAMPLING, RESTART_INTERVAL, SEGMENT_MCUS = range(8)
ORIENTATION = 8  # the EXIF value, which HEIGHT and WIDTH do not reflect
UNKNOWN_ORIENTATION = 0  # the file's metadata may have one, which the caller of the index pass must read

# Values of SAMPLING. Bit 0 is set if chroma has half the width, and bit 1 if it has half the height.
YCC_444, YCC_422, YCC_440, YCC_420, GRAY = range(5)

# A quantization table has `step << 6 | raster_index` for each coefficient, in zigzag order.
QUANTIZATION_LENGTH = 3 * 64
MAX_QUANTIZATION_STEP = 1023
# A Huffman table has a limit and a symbol offset for each code length, then two symbols in each value.
SYMBOL_OFFSETS = 16
SYMBOLS = 32
DC_TABLE_LENGTH = SYMBOLS + 16 // 2
AC_TABLE_LENGTH = SYMBOLS + 256 // 2
TABLE_PAIR_LENGTH = DC_TABLE_LENGTH + AC_TABLE_LENGTH
# The quantization tables of Y, Cb and Cr, then the DC and AC tables of luma, then those of chroma.
TABLE_LENGTH = QUANTIZATION_LENGTH + 2 * TABLE_PAIR_LENGTH

FIRST_ENTRY_WORD = HEADER_COLUMNS + TABLE_LENGTH // 2

MAX_SIDE = 65500  # libjpeg's limit
MAX_PIXELS = 1 << 27  # keeps offsets within an image in int32
MAX_SEGMENT_MCUS = 256
MAX_FILE_BYTES = (1 << 25) - 1  # a bit offset has 28 bits


def get_chroma_shifts(sampling: int) -> tuple[int, int]:
    """Return the base-2 logarithms of the vertical and horizontal subsampling factors."""
    return (sampling >> 1) & 1, sampling & 1


def count_blocks(sampling: int) -> tuple[int, int]:
    """Return the number of luma blocks in an MCU, and the number of all its blocks."""
    y_shift, x_shift = get_chroma_shifts(sampling)
    luma_blocks = 1 << (y_shift + x_shift)
    return luma_blocks, luma_blocks + (0 if sampling == GRAY else 2)


def divide_up(value: int, divisor: int) -> int:
    """Return `value / divisor`, rounded up."""
    return (value + divisor - 1) // divisor


def count_mcus(height: int, width: int, sampling: int) -> tuple[int, int]:
    """Return the number of MCU rows and MCU columns that cover `height` by `width` pixels."""
    y_shift, x_shift = get_chroma_shifts(sampling)
    return divide_up(height, 8 << y_shift), divide_up(width, 8 << x_shift)


def count_index_bytes(mcu_rows: int, mcu_columns: int, segment_mcus: int) -> int:
    return 4 * (FIRST_ENTRY_WORD + 2 * mcu_rows * divide_up(mcu_columns, segment_mcus))


def pack_index_entry(bit_offset: int, luma: int, cb: int, cr: int) -> tuple[int, int]:
    """Pack a 28-bit offset into the file and three signed 12-bit DC predictors into two words."""
    return bit_offset | (luma & 15) << 28, ((luma >> 4) & 255) | (cb & 4095) << 8 | (cr & 4095) << 20


def unpack_index_entry(first: int, second: int) -> tuple[int, int, int, int]:
    """Invert `pack_index_entry`, for two uint32 words."""
    luma = int32(second << 24 | (first >> 28) << 20) >> 20
    return int32(first & 0xFFFFFFF), luma, int32(second << 12) >> 20, int32(second) >> 20
