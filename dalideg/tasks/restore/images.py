"""Read one RGB image or Bayer mosaic for restoration."""

import io

import numpy as np

from dalideg.base.errors import InputError
from dalideg.data.encoded_image import (
    DecodeError,
    EncodedImage,
    decode_content,
    get_error_message,
    open_image,
)
from dalideg.data.source import Source


def read_image(source: Source, index: int, raw_white: int | None = None) -> np.ndarray:
    """Return RGB pixels, or with `raw_white` a full-depth Bayer mosaic. Raise DecodeError if bad."""
    path = source.location(index)
    try:
        if raw_white is None:
            return decode_content(source.read(index))
        mosaic = np.asarray(
            open_image(io.BytesIO(EncodedImage.from_bytes(bytes(source.read(index))).encoded))
        )
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all of these
        raise DecodeError(get_error_message(error), path) from error
    if mosaic.ndim != 2 or mosaic.dtype.kind not in "iu" or min(mosaic.shape) < 2:
        raise DecodeError("a mosaic must have one channel of integers", path)
    if mosaic.max() > 1.05 * raw_white or mosaic.min() < 0:
        raise InputError(
            f"{path} has values from {mosaic.min()} to {mosaic.max()}, and raw_white is {raw_white}"
        )
    return mosaic.astype(np.uint16)[..., None]
