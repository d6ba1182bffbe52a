"""Degradations of cameras and upload pipelines: resizing, WebP, defocus and low light."""

import io
import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image

from dalideg.kernels.families.noise.tables import get_normal_quantiles
from dalideg.kernels.native import as_read_only
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize, tables
from dalideg.kernels.stages import allocate_like, constants, noises, run_stage
from dalideg.kernels.stages.filtering import Taps, apply_filter

FULL_WELL = 4000  # electrons at white, at 0 stops
READ_NOISE = 3  # electrons


def resize_like_pillow(images: RaggedBatch, sizes: np.ndarray, interpolation: int) -> RaggedBatch:
    """Resize in Pillow's pass order: vertical first if the height falls over twice as much as the width."""
    reduction = images.sizes - sizes
    is_vertical_first = reduction[:, 0] > np.maximum(2 * reduction[:, 1], 0)
    if is_vertical_first.any():
        intermediate_sizes = images.sizes.copy()
        intermediate_sizes[:, 0] -= reduction[:, 0] * is_vertical_first
        images = resize(images, intermediate_sizes, interpolation)
    return resize(images, sizes, interpolation)


def apply_resize_round_trip(images: RaggedBatch, factors: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    """Downscale each image by its factor and upscale it to its original size, both with bicubic filters."""
    sizes = np.maximum(np.rint(images.sizes * factors[:, None]), 1).astype(np.int64)
    return resize(resize_like_pillow(images, sizes, tables.BICUBIC), images.sizes, tables.BICUBIC)


def apply_downscale(images: RaggedBatch, scales: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    """Resize each image to (height // scale, width // scale) with Pillow's bicubic filter."""
    return resize_like_pillow(images, images.sizes // scales[:, None].astype(np.int64), tables.BICUBIC)


def _get_thumbnail_size(height: int, width: int, max_side: int) -> tuple[int, int]:
    """Return the size that Pillow's `thumbnail` selects: the rounding with the closer width / height."""
    if max(height, width) <= max_side:
        return height, width
    aspect = width / height
    short_side = max_side * aspect if width <= height else max_side / aspect
    candidates = (max(math.floor(short_side), 1), math.ceil(short_side))
    sizes = [(max_side, side) if width <= height else (side, max_side) for side in candidates]
    return min(sizes, key=lambda size: abs(aspect - size[1] / size[0]))


def apply_max_side(images: RaggedBatch, max_sides: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    """Downscale each image whose longer side exceeds its level, with Pillow's bicubic filter."""
    sizes = [
        _get_thumbnail_size(height, width, int(max_side))
        for (height, width), max_side in zip(images.sizes.tolist(), max_sides, strict=True)
    ]
    return resize_like_pillow(images, np.array(sizes), tables.BICUBIC)


def apply_webp(image: np.ndarray, quality: int, _: object) -> np.ndarray:
    """Encode `image` as WebP at `quality`, and decode it."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "WEBP", quality=quality)
    return np.asarray(Image.open(file))


@lru_cache(maxsize=1024)
def make_disk_kernel(radius: float) -> np.ndarray:
    """Return a normalized disk of `radius` pixels."""
    squares = np.arange(-int(radius), int(radius) + 1) ** 2
    inside = squares[:, None] + squares <= radius**2
    return inside / inside.sum()


def apply_level_filter(
    make_kernel: Callable[[float], Any],
    border: int,
    images: RaggedBatch,
    levels: np.ndarray,
    keys: np.ndarray,
) -> RaggedBatch:
    """Filter each image with the centered matrix that `make_kernel` returns for its level."""
    unique_levels, indices = np.unique(levels, return_inverse=True)
    matrices = [make_kernel(level) for level in unique_levels.tolist()]
    stacked = np.zeros((len(matrices), *np.max([matrix.shape for matrix in matrices], axis=0)))
    for target, matrix in zip(stacked, matrices, strict=True):
        top, left = (np.array(target.shape) - matrix.shape) // 2
        target[top : top + len(matrix), left : left + matrix.shape[1]] = matrix
    taps = Taps.from_matrix(stacked if len(stacked) == 1 else stacked[indices])
    has_few_weights = len(np.unique(matrices[-1])) <= 2  # as a disk has
    return apply_filter(images, taps, border, group_taps=has_few_weights)


def apply_defocus(images: RaggedBatch, radii: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    return apply_level_filter(make_disk_kernel, constants.REPEAT, images, radii, keys)


@cache
def _build_low_light_table() -> np.ndarray:
    """Return the normal quantiles, the sRGB-to-linear table and the linear-to-sRGB table, concatenated."""
    srgb = np.arange(256) / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    light = np.arange(noises.LINEAR_WHITE + 1) / noises.LINEAR_WHITE
    to_srgb = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    table = np.concatenate(
        [get_normal_quantiles(), np.rint(linear * noises.LINEAR_WHITE), np.rint(to_srgb * 255)]
    )
    return as_read_only(table.astype(np.int16))


def apply_low_light(images: RaggedBatch, stops: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    """Add the shot and read noise of an exposure that is `stops` darker and then amplified."""
    electron = noises.LINEAR_WHITE * 2**stops / FULL_WELL  # one electron in linear units, after the gain
    return run_stage(
        noises.add_low_light_noise,
        allocate_like(images),
        images,
        shot_gain_q4=np.rint(16 * electron),
        read_variance=np.rint((READ_NOISE * electron) ** 2),
        table=_build_low_light_table(),
        keys=keys,
        per_channel=True,
    )
