"""The result of indexing one file."""

from enum import IntEnum


class Status(IntEnum):
    """Only an `OK` file has an index. Another decoder must decode or reject an `UNSUPPORTED_*` file."""

    OK = 0

    UNSUPPORTED_FORMAT = 1  # not a JPEG file
    UNSUPPORTED_PROCESS = 2  # progressive, lossless, arithmetic-coded, 12-bit, or several scans
    UNSUPPORTED_COLOR_SPACE = 3  # neither gray nor YCbCr
    UNSUPPORTED_SAMPLING = 4
    UNSUPPORTED_SIZE = 5
    UNSUPPORTED_TABLES = 6  # omitted, different for Cb and Cr, or with a quantization step out of range
    UNSUPPORTED_MARKERS = 7  # an unusual marker, extraneous bytes, or no end-of-image marker
    UNSUPPORTED_COEFFICIENTS = 8  # large enough to overflow libjpeg-turbo's 16-bit arithmetic

    TRUNCATED_HEADER = 16
    INVALID_MARKER_LENGTH = 17
    INVALID_FRAME_HEADER = 18
    INVALID_SCAN_HEADER = 19
    INVALID_QUANTIZATION_TABLE = 20
    INVALID_HUFFMAN_TABLE = 21
    INVALID_HUFFMAN_CODE = 22
    INVALID_RESTART_MARKER = 23
    TRUNCATED_SCAN = 24
