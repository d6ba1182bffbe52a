"""The parser of a JPEG file's marker segments, up to the start of its scan (ITU-T T.81, annex B)."""

import numpy as np

from dalideg.kernels.jpeg_decoder import huffman, layout
from dalideg.kernels.jpeg_decoder.metadata import (
    ADOBE,
    JFIF,
    has_signature,
    may_have_orientation,
    read_unsigned,
)
from dalideg.kernels.jpeg_decoder.status import Status
from dalideg.kernels.native import inline, inline_module_functions, jit_function

inline_module_functions(layout)
inline_module_functions(huffman)

SOF0, SOF1, DHT, SOF15 = 0xC0, 0xC1, 0xC4, 0xCF
RST0, SOI, EOI, SOS, DQT, DRI = 0xD0, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
APP0, APP1, APP14, APP15, COM = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE

# Rows of `definitions`, which has the file offset of the latest table with each identifier, or 0.
_DC, _AC, _QUANTIZATION = range(3)
_RGB_IDENTIFIERS = tuple(b"RGB")
# Raster indices by antidiagonal, in alternating directions.
_ZIGZAG = np.array(
    [
        8 * row + diagonal - row
        for diagonal in range(15)
        for row in (range(8) if diagonal % 2 else range(7, -1, -1))
        if 0 <= diagonal - row < 8
    ]
)


@inline
def read_byte(data: np.ndarray, offset: int) -> int:
    """Return the byte at `offset` as int64, since Numba mixes signed and unsigned integers into floats."""
    return int(np.int64(data[offset]))


@jit_function
def read_marker(file: np.ndarray, offset: int) -> tuple[int, int]:
    """Return the code of the marker at `offset` and the offset after it. The code is 0 if there is none."""
    start = offset
    while offset < len(file) and file[offset] == 0xFF:
        offset += 1
    if offset == start or offset == len(file):
        return 0, offset
    return read_byte(file, offset), offset + 1


@jit_function
def parse_markers(file: np.ndarray, header: np.ndarray, tables: np.ndarray) -> tuple[Status, int]:
    """Parse `file` into the zero-initialized `header` and `tables` of its index.

    Returns:
        The status, and the offset of the entropy-coded data in `file`.
    """
    if len(file) < 3 or file[0] != 0xFF or file[1] != SOI or file[2] != 0xFF:
        return Status.UNSUPPORTED_FORMAT, 0
    header[layout.ORIENTATION] = 1
    definitions = np.zeros((3, 4), np.int64)
    frame = file[:0]
    has_jfif = False
    adobe_transform = -1
    end = 2
    while True:
        marker, offset = read_marker(file, end)
        if offset + 2 > len(file):
            return Status.TRUNCATED_HEADER, 0
        if not (SOF0 <= marker <= SOF15 or APP0 <= marker <= APP15 or marker in (SOS, DQT, DRI, COM)):
            return Status.UNSUPPORTED_MARKERS, 0
        start = offset + 2
        end = offset + (read_byte(file, offset) << 8 | read_byte(file, offset + 1))
        if end < start:
            return Status.INVALID_MARKER_LENGTH, 0
        if end > len(file):
            return Status.TRUNCATED_HEADER, 0
        payload = file[start:end]

        status = Status.OK
        if marker in (SOF0, SOF1):
            status = Status.INVALID_FRAME_HEADER if len(frame) else _parse_frame(payload, header)
            frame = payload
        elif marker == DHT:
            status = _locate_huffman_tables(payload, start, definitions)
        elif marker <= SOF15:
            status = Status.UNSUPPORTED_PROCESS
        elif marker == DQT:
            status = _locate_quantization_tables(payload, start, definitions)
        elif marker == DRI:
            status = Status.OK if len(payload) == 2 else Status.INVALID_MARKER_LENGTH
            header[layout.RESTART_INTERVAL] = read_unsigned(payload, 0, 2, True)
        elif marker == APP0 and has_signature(payload, 0, JFIF):
            status = Status.OK if len(payload) >= 14 and payload[4] == 0 else Status.UNSUPPORTED_MARKERS
            has_jfif = True
        elif marker == APP14 and has_signature(payload, 0, ADOBE):
            adobe_transform = read_unsigned(payload, 11, 1, True)
            status = Status.OK if adobe_transform >= 0 else Status.UNSUPPORTED_MARKERS
        elif marker == APP1 and may_have_orientation(payload):
            header[layout.ORIENTATION] = layout.UNKNOWN_ORIENTATION
        elif marker == SOS:
            status = _parse_scan(file, payload, frame, definitions, tables)
            if status == Status.OK and not has_jfif and _is_rgb(frame, adobe_transform):
                status = Status.UNSUPPORTED_COLOR_SPACE
        if status != Status.OK or marker == SOS:
            return status, end


@jit_function
def _parse_frame(frame: np.ndarray, header: np.ndarray) -> Status:
    if len(frame) < 9 or len(frame) != 6 + 3 * read_byte(frame, 5):
        return Status.INVALID_FRAME_HEADER
    if frame[0] != 8:
        return Status.UNSUPPORTED_PROCESS
    if frame[5] != 1 and frame[5] != 3:
        return Status.UNSUPPORTED_COLOR_SPACE
    height, width = read_unsigned(frame, 1, 2, True), read_unsigned(frame, 3, 2, True)
    if not is_supported_size(height, width):
        return Status.UNSUPPORTED_SIZE
    x_factor, y_factor = read_byte(frame, 7) >> 4, read_byte(frame, 7) & 15
    if not (1 <= x_factor <= 4 and 1 <= y_factor <= 4):
        return Status.INVALID_FRAME_HEADER
    is_gray = frame[5] == 1  # its MCU is one block, whatever the sampling factors
    if not is_gray:
        if x_factor > 2 or y_factor > 2 or frame[10] != 0x11 or frame[13] != 0x11:
            return Status.UNSUPPORTED_SAMPLING
        if frame[6] == frame[9] or frame[6] == frame[12] or frame[9] == frame[12]:
            return Status.UNSUPPORTED_MARKERS
    header[layout.HEIGHT] = height
    header[layout.WIDTH] = width
    header[layout.SAMPLING] = layout.GRAY if is_gray else (y_factor - 1) << 1 | (x_factor - 1)
    return Status.OK


@inline
def is_supported_size(height: int, width: int) -> bool:
    """Return whether an index can describe an image of `height` by `width` pixels."""
    return (
        0 < height <= layout.MAX_SIDE and 0 < width <= layout.MAX_SIDE and height * width <= layout.MAX_PIXELS
    )


@jit_function
def _is_rgb(frame: np.ndarray, adobe_transform: int) -> bool:
    """Apply libjpeg's rule for a file without a JFIF segment."""
    if frame[5] == 1:
        return False
    if adobe_transform >= 0:
        return adobe_transform == 0
    return (read_byte(frame, 6), read_byte(frame, 9), read_byte(frame, 12)) == _RGB_IDENTIFIERS


@jit_function
def _locate_quantization_tables(payload: np.ndarray, start: int, definitions: np.ndarray) -> Status:
    offset = 0
    while offset < len(payload):
        selector = read_byte(payload, offset)
        if selector & ~0x13:
            return Status.INVALID_QUANTIZATION_TABLE
        definitions[_QUANTIZATION, selector & 3] = start + offset
        offset += 1 + (64 << (selector >> 4))
    return Status.OK if offset == len(payload) else Status.INVALID_QUANTIZATION_TABLE


@jit_function
def _locate_huffman_tables(payload: np.ndarray, start: int, definitions: np.ndarray) -> Status:
    offset = 0
    while offset + 17 <= len(payload):
        selector = read_byte(payload, offset)
        symbol_count = 0
        for length in range(1, 17):
            symbol_count += read_byte(payload, offset + length)
        if selector & ~0x13 or symbol_count > 256:
            return Status.INVALID_HUFFMAN_TABLE
        definitions[selector >> 4, selector & 3] = start + offset
        offset += 17 + symbol_count
    return Status.OK if offset == len(payload) else Status.INVALID_HUFFMAN_TABLE


@jit_function
def _parse_scan(
    file: np.ndarray, scan: np.ndarray, frame: np.ndarray, definitions: np.ndarray, tables: np.ndarray
) -> Status:
    """Validate the scan header against the frame header, and copy the tables that they select."""
    if len(frame) == 0 or len(scan) < 6 or len(scan) != 4 + 2 * read_byte(scan, 0):
        return Status.INVALID_SCAN_HEADER
    if scan[0] != frame[5] or read_unsigned(scan, len(scan) - 3, 3, True) != 63 << 8:
        return Status.UNSUPPORTED_PROCESS
    if scan[0] == 3 and scan[4] != scan[6]:
        return Status.UNSUPPORTED_TABLES
    for component in range(read_byte(scan, 0)):
        if scan[1 + 2 * component] != frame[6 + 3 * component]:
            return Status.UNSUPPORTED_MARKERS
        selectors = read_byte(scan, 2 + 2 * component)
        quantization_selector = read_byte(frame, 8 + 3 * component)
        if selectors & ~0x33 or quantization_selector > 3:
            return Status.INVALID_SCAN_HEADER
        definition = definitions[_QUANTIZATION, quantization_selector]
        if definition == 0 or not _copy_quantization_table(file[definition:], tables[64 * component :]):
            return Status.UNSUPPORTED_TABLES
        for is_ac in range(2 if component < 2 else 0):
            definition = definitions[_AC, selectors & 3] if is_ac else definitions[_DC, selectors >> 4]
            if definition == 0:
                return Status.UNSUPPORTED_TABLES
            table, _, _ = huffman.locate_tables(0, component, is_ac)
            if not _copy_huffman_table(file[definition:], tables[table:], 256 if is_ac else 16):
                return Status.INVALID_HUFFMAN_TABLE
    return Status.OK


@jit_function
def _copy_quantization_table(definition: np.ndarray, table: np.ndarray) -> bool:
    """Return False if a step is out of range."""
    step_bytes = 1 + (read_byte(definition, 0) >> 4)
    for index in range(64):
        step = read_unsigned(definition, 1 + step_bytes * index, step_bytes, True)
        if not 0 < step <= layout.MAX_QUANTIZATION_STEP:
            return False
        table[index] = step << 6 | _ZIGZAG[index]
    return True


@jit_function
def _copy_huffman_table(definition: np.ndarray, table: np.ndarray, alphabet_size: int) -> bool:
    """Return False if the code lengths or the symbols are invalid. No code may consist only of ones."""
    code = 0
    symbol_count = 0
    for length in range(1, 17):
        table[layout.SYMBOL_OFFSETS + length - 1] = (symbol_count - code) & 255
        code += read_byte(definition, length)
        symbol_count += read_byte(definition, length)
        if code >= 1 << length or symbol_count > alphabet_size:
            return False
        table[length - 1] = code << (16 - length)
        code <<= 1
    for rank in range(symbol_count):
        symbol = read_byte(definition, 17 + rank)
        if symbol >= alphabet_size:
            return False
        table[layout.SYMBOLS + (rank >> 1)] |= symbol << 8 * (rank & 1)
    return True
