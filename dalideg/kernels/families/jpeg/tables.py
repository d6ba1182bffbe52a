"""Conversion of JPEG qualities to quantization tables."""

from functools import cache

import numpy as np

from dalideg.kernels import layout

# Tables K.1 and K.2 of the JPEG standard (ITU-T T.81).
_LUMA_STEPS = [
    [16, 11, 10, 16, 24, 40, 51, 61],
    [12, 12, 14, 19, 26, 58, 60, 55],
    [14, 13, 16, 24, 40, 57, 69, 56],
    [14, 17, 22, 29, 51, 87, 80, 62],
    [18, 22, 37, 56, 68, 109, 103, 77],
    [24, 35, 55, 64, 81, 104, 113, 92],
    [49, 64, 78, 87, 103, 121, 120, 101],
    [72, 92, 95, 98, 112, 100, 103, 99],
]
_CHROMA_CORNER = [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]
_STEPS = np.reshape([_LUMA_STEPS, np.pad(_CHROMA_CORNER, (0, 4), constant_values=99)], (2, 1, 64))


@cache
def _build_quality_table() -> np.ndarray:
    """Return the level table for qualities 1 to 100, scaled as libjpeg scales its tables."""
    quality = np.arange(1, 101)
    scale = np.where(quality < 50, 5000 // quality, 200 - 2 * quality)
    steps = np.clip((_STEPS * scale[:, None, None, None] + 50) // 100, 1, 255)
    shifts = np.log2(steps).astype(int)
    reciprocals = -(-(1 << (15 + shifts)) // steps)
    values = np.concatenate([steps, reciprocals, shifts], axis=2).reshape(100, -1)
    return np.column_stack([np.full(100, layout.JPEG), quality, np.zeros((100, 2)), values]).astype(np.int32)


def build_jpeg_rows(qualities: np.ndarray) -> np.ndarray:
    """Return one level table row for each quality."""
    return _build_quality_table()[qualities.astype(np.intp) - 1]
