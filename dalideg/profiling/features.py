"""Low-level statistics of tiles: their spectra, their sharpest edges and their JPEG coefficients."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft
from torch.nn import functional

from dalideg.profiling.tiles import BLOCK_SIDE, TILE_SIDE

_BAND_EDGES = (1.5, 2.5, 3.5, 5, 6.5, 8, 10, 12, 15, 18, 22, 26, 31, 45)  # radii in a tile's DCT
_MAX_DIAGONAL = 9  # block coefficients are grouped by the sum of their two frequencies, up to this


class _Constants(NamedTuple):
    windowed_dct: torch.Tensor
    band_weights: torch.Tensor  # (pixels of a tile, bands)
    block_dct: torch.Tensor  # (64, 64)
    diagonal_weights: torch.Tensor  # (64, diagonals)


def _normalize_masks(masks: list[np.ndarray]) -> np.ndarray:
    return np.column_stack([mask.ravel() / mask.sum() for mask in masks])


@cache
def _get_constants(device: torch.device) -> _Constants:
    rows, columns = np.indices((TILE_SIDE, TILE_SIDE))
    radii = np.hypot(rows, columns)
    bands = [(low <= radii) & (radii < high) for low, high in pairwise(_BAND_EDGES)]
    sectors = [
        (abs(radii - 12) < 6) & (first > 2 * second) for first, second in ((rows, columns), (columns, rows))
    ]
    window = np.hanning(TILE_SIDE + 2)[1:-1]
    windowed_dct = fft.dct(np.diag(window / np.sqrt(np.mean(window**2))), axis=0, norm="ortho")
    block_dct = fft.dct(np.eye(BLOCK_SIDE), axis=0, norm="ortho")
    diagonals = np.minimum(np.indices((BLOCK_SIDE, BLOCK_SIDE)).sum(0), _MAX_DIAGONAL)
    arrays = (
        windowed_dct - windowed_dct.mean(axis=1, keepdims=True),  # it ignores a constant
        _normalize_masks(bands + sectors),
        np.kron(block_dct, block_dct).T,
        _normalize_masks([diagonals == index for index in range(1, _MAX_DIAGONAL + 1)]),
    )
    return _Constants(*(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays))


def convert_to_planes(tiles: torch.Tensor) -> torch.Tensor:
    """Convert uint8 (..., 3) RGB tiles to float (3, ...) planes of luma and chroma."""
    planes = tiles.new_empty((3, *tiles.shape[:-1]), dtype=torch.float32)
    luma, blue, red = planes
    for plane, channel in ((luma, 1), (blue, 2), (red, 0)):
        plane.copy_(tiles[..., channel])
    luma.mul_(0.587).add_(blue, alpha=0.114).add_(red, alpha=0.299)
    planes[1:].sub_(luma).mul_(0.6)
    return planes


def compute_block_magnitudes(luma: torch.Tensor) -> torch.Tensor:
    """Return the absolute DCT coefficients of each 8 x 8 block, as (images, tiles, blocks, 64)."""
    blocks = luma.unfold(2, BLOCK_SIDE, BLOCK_SIDE).unfold(3, BLOCK_SIDE, BLOCK_SIDE)
    return (blocks.flatten(4).flatten(2, 3) @ _get_constants(luma.device).block_dct).abs_()


def _compute_band_amplitudes(planes: torch.Tensor) -> torch.Tensor:
    """Return the RMS amplitude in each frequency band, of luma and then of chroma."""
    constants = _get_constants(planes.device)
    luma, blue, red = (
        (constants.windowed_dct @ (plane @ constants.windowed_dct.T)).square_() for plane in planes
    )
    return torch.cat(
        [power.flatten(-2) @ constants.band_weights for power in (luma, blue.add_(red))], -1
    ).sqrt()


def _compute_edge_amplitudes(luma: torch.Tensor) -> torch.Tensor:
    """Return the largest and the mean first and second differences, at three scales."""
    amplitudes = []
    for scale in (1, 2, 4):
        pooled = luma if scale == 1 else functional.avg_pool2d(luma, scale)
        vertical, horizontal = pooled, pooled
        for _ in range(2):
            vertical, horizontal = vertical.diff(dim=-2), horizontal.diff(dim=-1)
            first, second = vertical.abs().flatten(-2), horizontal.abs().flatten(-2)
            amplitudes += [torch.maximum(first.amax(-1), second.amax(-1)), first.mean(-1) + second.mean(-1)]
    return torch.stack(amplitudes, -1)


def compute_tile_features(planes: torch.Tensor, block_magnitudes: torch.Tensor) -> torch.Tensor:
    """Return (images, tiles, features). Amplitudes are logarithmic, so their ratios are differences."""
    luma = planes[0]
    weights = _get_constants(luma.device).diagonal_weights
    diagonals = block_magnitudes @ weights
    amplitudes = [
        _compute_band_amplitudes(planes),
        _compute_edge_amplitudes(luma),
        diagonals.amin(2),
        diagonals.amax(2),
        block_magnitudes.clamp(max=3).mean(2) @ weights,  # near 0 where quantization removed a frequency
    ]
    colors = planes.mean((-2, -1)).movedim(0, -1) / 255  # noise is clipped near black and white
    return torch.cat([(torch.cat(amplitudes, -1) + 0.1).log(), colors], -1)
