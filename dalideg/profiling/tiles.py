"""Sample fixed-size tiles from images of any size, so that the cost per image is constant."""

from functools import lru_cache

import numpy as np
import torch

TILE_SIDE = 32
BLOCK_SIDE = 8  # of JPEG
MAX_TILE_COUNT = 32
_PADDED_SIDE = TILE_SIDE + BLOCK_SIDE  # includes a margin for `align_tiles`
_MAX_BOUNDARY_STEP = 12  # in gray levels; a larger step is an edge in the scene
_MIN_BOUNDARY_RATIO = 1.2


def get_tile_count(sizes: np.ndarray) -> int:
    """Return the number of tiles to sample from each image, given (height, width) rows."""
    return int(np.clip(np.median((sizes // TILE_SIDE).prod(axis=1)), 1, MAX_TILE_COUNT))


@lru_cache(maxsize=1024)
def _select_corners(row_count: int, column_count: int, count: int, device: torch.device) -> torch.Tensor:
    """Return the (2, count) grid indices of a fixed random sample of tiles. It repeats if there are few."""
    indices = np.resize(np.random.default_rng(0).permutation(row_count * column_count), count)
    return torch.tensor(np.array(np.divmod(indices, column_count)), device=device)


def sample_tiles(images: torch.Tensor, count: int) -> torch.Tensor:
    """Return `count` tiles of each (H, W, 3) image, with a margin, as uint8 (N, count, side, side, 3)."""
    for axis in (1, 2):
        if images.shape[axis] < _PADDED_SIDE:
            indices = torch.arange(_PADDED_SIDE, device=images.device).clamp(max=images.shape[axis] - 1)
            images = images.index_select(axis, indices)
    grid = images.unfold(1, _PADDED_SIDE, TILE_SIDE).unfold(2, _PADDED_SIDE, TILE_SIDE).movedim(3, 5)
    rows, columns = _select_corners(grid.shape[1], grid.shape[2], count, images.device)
    if images.is_cuda:
        return grid[:, rows, columns]
    return torch.from_numpy(grid.numpy()[:, rows.numpy(), columns.numpy()])  # NumPy copies whole rows


def _find_grid_offsets(lines: torch.Tensor) -> torch.Tensor:
    """Return each image's offset of the JPEG block grid along the last axis, or 0 if none is visible."""
    steps = lines[..., : TILE_SIDE + 1].float().diff().abs().clamp(max=_MAX_BOUNDARY_STEP)
    profile = steps.sum((1, 2)).unflatten(1, (-1, BLOCK_SIDE)).median(1).values.roll(1, 1)
    peak, offsets = profile.max(1)
    return offsets * (peak > _MIN_BOUNDARY_RATIO * torch.maximum(profile.mean(1), profile[:, 0]))


def align_tiles(tiles: torch.Tensor) -> torch.Tensor:
    """Crop the margin of `tiles` so that they start on the JPEG block grid, which a crop or flip shifts."""
    green = tiles[..., 1]
    offsets = torch.stack([_find_grid_offsets(green.mT[:, :, ::4]), _find_grid_offsets(green[:, :, ::4])], 1)
    aligned = tiles[:, :, :TILE_SIDE, :TILE_SIDE].clone(memory_format=torch.contiguous_format)
    for index, (top, left) in enumerate(offsets.tolist()):
        if top or left:
            aligned[index] = tiles[index, :, top : top + TILE_SIDE, left : left + TILE_SIDE]
    return aligned
