"""Inspection of a JPEG file's application segments. `payload` excludes the marker and the length."""

import numpy as np

from dalideg.kernels.native import jit_function

JFIF, ADOBE, _EXIF, _XMP, _XMP_ORIENTATION, _TIFF_BIG_ENDIAN, _TIFF_LITTLE_ENDIAN = (
    np.frombuffer(signature, np.uint8)
    for signature in (
        b"JFIF",
        b"Adobe",
        b"Exif\0\0",
        b"http://ns.adobe.com/xap/1.0/\0",
        b"tiff:Orientation",
        b"MM\0*",
        b"II*\0",
    )
)
_ORIENTATION_TAG = 0x0112
_SHORT_TYPE = 3


@jit_function
def has_signature(payload: np.ndarray, offset: int, signature: np.ndarray) -> bool:
    """Return whether `payload` contains `signature` at `offset`."""
    if offset + len(signature) > len(payload):
        return False
    index = 0
    while index < len(signature) and payload[offset + index] == signature[index]:
        index += 1
    return index == len(signature)


@jit_function
def read_unsigned(data: np.ndarray, offset: int, byte_count: int, is_big_endian: bool) -> int:
    """Return the unsigned integer at `offset`, or -1 if it extends beyond `data`."""
    if offset + byte_count > len(data):
        return -1
    value = 0
    for index in range(byte_count):
        value |= int(np.int64(data[offset + index])) << 8 * (
            byte_count - 1 - index if is_big_endian else index
        )
    return value


@jit_function
def may_have_orientation(payload: np.ndarray) -> bool:
    """Return False only if this APP1 payload cannot specify an orientation other than 1."""
    if has_signature(payload, 0, _EXIF):
        return _exif_may_have_orientation(payload[len(_EXIF) :])
    if has_signature(payload, 0, _XMP):
        for offset in range(len(payload)):
            if has_signature(payload, offset, _XMP_ORIENTATION):
                return True
    return False


@jit_function
def _exif_may_have_orientation(tiff: np.ndarray) -> bool:
    is_big_endian = has_signature(tiff, 0, _TIFF_BIG_ENDIAN)
    if len(tiff) < 8 or not (is_big_endian or has_signature(tiff, 0, _TIFF_LITTLE_ENDIAN)):
        return True
    directory = read_unsigned(tiff, 4, 4, is_big_endian)
    entry_count = read_unsigned(tiff, directory, 2, is_big_endian)
    end = directory + 2 + 12 * entry_count
    if entry_count < 0 or end > len(tiff):
        return True
    for entry in range(directory + 2, end, 12):
        if read_unsigned(tiff, entry, 2, is_big_endian) == _ORIENTATION_TAG and (
            read_unsigned(tiff, entry + 2, 2, is_big_endian) != _SHORT_TYPE
            or read_unsigned(tiff, entry + 4, 4, is_big_endian) != 1
            or read_unsigned(tiff, entry + 8, 2, is_big_endian) != 1
        ):
            return True
    return False
