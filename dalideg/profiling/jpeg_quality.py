"""Read a JPEG quality from a file's quantization table, and from the quantization left in its pixels."""

import io
import math
from functools import cache
from typing import Any

import numpy as np
import torch

from dalideg.data.encoded_image import open_image
from dalideg.kernels import layout
from dalideg.kernels.families.jpeg.tables import build_jpeg_rows

MAX_DETECTABLE_QUALITY = 90  # above it, the quantization steps are within the rounding error of pixels
_DIAGONALS = np.indices((8, 8)).sum(0).ravel()
_FREQUENCIES = np.flatnonzero((_DIAGONALS >= 1) & (_DIAGONALS <= 4))  # these survive any quality
_BIN_COUNT = 512  # of rounded coefficient magnitudes
_MIN_MAGNITUDE = 3  # a smaller coefficient is 0 at every quality
_ROUNDING_STD = 0.8
_OUTLIER_FRACTION = 0.15  # of coefficients that clipping or a later save moved
_MIN_LOG_RATIO = 15
_MIN_MEAN_LOG_RATIO = 0.1
_EARLIER_SAVE_RATIO = 0.85  # a quality in the pixels below this fraction of the table's is an earlier save


@cache
def _get_luma_steps() -> np.ndarray:
    """Return libjpeg's luma table at qualities 1 to 100, as (100, 64)."""
    return build_jpeg_rows(np.arange(1, 101))[:, layout.VALUES : layout.VALUES + 64]


def read_table_quality(content: bytes | np.ndarray) -> float:
    """Return the libjpeg quality whose luma table is nearest to the file's, or NaN if it is not a JPEG."""
    if not isinstance(content, bytes) or not content.startswith(b"\xff\xd8"):
        return math.nan
    image: Any = open_image(io.BytesIO(content))
    table = image.quantization.get(image.layer[0][3])  # that of the first component
    if table is None:  # a lossless JPEG
        return math.nan
    steps = np.clip(table, 1, 255)
    # Photos have most of their energy at low frequencies, so those steps weigh most.
    return float(np.argmin(np.log(_get_luma_steps() / steps) ** 2 @ (1 / (1 + _DIAGONALS) ** 2)) + 1)


@cache
def _get_log_likelihood_ratios(device: torch.device) -> torch.Tensor:
    """Return log p(magnitude | quality) / p(magnitude | no JPEG), as (frequencies * bins, qualities)."""
    steps = _get_luma_steps()[:MAX_DETECTABLE_QUALITY, _FREQUENCIES].T[:, None].astype(float)
    magnitudes = np.arange(_BIN_COUNT)[:, None]
    distances = magnitudes - np.maximum(np.rint(magnitudes / steps), 1) * steps
    densities = np.exp(-0.5 * (distances / _ROUNDING_STD) ** 2) / (_ROUNDING_STD * math.sqrt(2 * math.pi))
    log_ratios = np.log((1 - _OUTLIER_FRACTION) * steps * densities + _OUTLIER_FRACTION)
    log_ratios[:, :_MIN_MAGNITUDE] = 0
    return torch.tensor(log_ratios.reshape(-1, MAX_DETECTABLE_QUALITY), dtype=torch.float32, device=device)


def detect_pixel_qualities(block_magnitudes: torch.Tensor) -> np.ndarray:
    """Return each image's quality whose steps divide its DCT coefficients, or NaN if there is none."""
    device = block_magnitudes.device
    bins = block_magnitudes.flatten(1, 2)[..., _FREQUENCIES].round().long().clamp(max=_BIN_COUNT - 1)
    counts = torch.zeros(len(bins), len(_FREQUENCIES), _BIN_COUNT, device=device)
    counts.scatter_add_(2, bins.mT, counts.new_ones(()).expand(bins.mT.shape))
    log_ratios, indices = (counts.flatten(1) @ _get_log_likelihood_ratios(device)).max(1)
    is_detected = log_ratios > _MIN_LOG_RATIO + _MIN_MEAN_LOG_RATIO * counts[..., _MIN_MAGNITUDE:].sum((1, 2))
    return torch.where(is_detected, indices + 1.0, math.nan).cpu().numpy()


def combine_qualities(table_qualities: np.ndarray, pixel_qualities: np.ndarray) -> np.ndarray:
    """Return the table's quality, unless there is no table or the pixels show a coarser earlier save."""
    uses_pixels = np.isnan(table_qualities) | (pixel_qualities < _EARLIER_SAVE_RATIO * table_qualities)
    return np.where(uses_pixels, pixel_qualities, table_qualities)
