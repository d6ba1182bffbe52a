"""The blur corruptions."""

import math
from functools import cache, lru_cache

import numpy as np
from scipy import ndimage

from dalideg.degradations.corruptions.constants import COCO_C
from dalideg.kernels import rng
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize, tables
from dalideg.kernels.stages import allocate_like, filters, run_stage
from dalideg.kernels.stages.constants import MIRROR, REPEAT
from dalideg.kernels.stages.filtering import Taps, apply_filter, apply_separable_filter, make_gaussian_kernel

# Channel values of the zoomed layers that one resize computes
CPU_LAYER_VALUES = 1 << 21
GPU_LAYER_VALUES = 1 << 28


def gaussian_blur(images: RaggedBatch, keys: np.ndarray, profile: str, sigma: float) -> RaggedBatch:
    """Apply a Gaussian blur, truncated at 4 sigma, with a replicated border."""
    weights = make_gaussian_kernel(sigma, int(4 * sigma + 0.5))
    return apply_separable_filter(images, weights, weights, REPEAT)


@cache
def _make_antialiased_disk(radius: float, antialias_sigma: float) -> Taps:
    """Return a smoothed disk kernel. As in the original, it sums to about 1.01 if it touches the edge."""
    squares = np.arange(-max(radius, 8), max(radius, 8) + 1) ** 2
    inside = squares[:, None] + squares <= radius**2
    weights = make_gaussian_kernel(antialias_sigma, 1 if radius <= 8 else 2)
    return Taps.from_matrix(
        ndimage.correlate(inside / inside.sum(), np.outer(weights, weights), mode="mirror")
    )


def defocus_blur(
    images: RaggedBatch, keys: np.ndarray, profile: str, radius: float, antialias_sigma: float
) -> RaggedBatch:
    """Filter with an antialiased disk of `radius` pixels."""
    return apply_filter(
        images,
        _make_antialiased_disk(radius, antialias_sigma),
        MIRROR,
        round_to_nearest=False,
        group_taps=True,
    )


def glass_blur(
    images: RaggedBatch, keys: np.ndarray, profile: str, sigma: float, radius: int, pass_count: int
) -> RaggedBatch:
    """Blur, shuffle pixels locally `pass_count` times, and blur again."""
    images = gaussian_blur(images, keys, profile, sigma)
    for pass_index in range(pass_count):
        images = run_stage(
            filters.shuffle_pixels,
            allocate_like(images),
            images,
            radius=radius,
            keys=rng.fold_in(keys, pass_index),
        )
    return gaussian_blur(images, keys, profile, sigma)


def make_motion_taps(
    images: RaggedBatch, profile: str, radius: int, sigma: float, degrees: np.ndarray
) -> Taps:
    """Return one-sided Gaussian taps along a ray, at each sample's angle in `degrees`."""
    steps = np.arange(2 * radius + 1)
    weights = np.exp(-0.5 * (steps / sigma) ** 2)
    angles = np.radians(degrees)[:, None]
    row_offsets = np.ceil(steps * np.sin(angles) - 0.5).astype(np.int64)
    column_offsets = np.ceil(steps * np.cos(angles) - 0.5).astype(np.int64)
    is_in_bounds = (
        (abs(row_offsets) < images.sizes[:, :1]) & (abs(column_offsets) < images.sizes[:, 1:])
    ) | (profile != COCO_C)
    return Taps(weights / weights.sum() * is_in_bounds, row_offsets, column_offsets)


def motion_blur(
    images: RaggedBatch, keys: np.ndarray, profile: str, radius: int, sigma: float
) -> RaggedBatch:
    """Blur along a random direction within 45 degrees of horizontal."""
    degrees = 90 * rng.sample_uniform_from_keys(keys, 1)[:, 0] - 45
    return apply_filter(
        images,
        make_motion_taps(images, profile, radius, sigma, degrees),
        REPEAT,
        round_to_nearest=profile != COCO_C,
    )


def compute_center_zoom(side: int, factor: float, profile: str) -> tuple[int, int, float, int]:
    """Return the crop size, zoomed size, sample spacing and trim offset of a center zoom along one axis."""
    crop_size = math.ceil(side / factor)
    zoomed_size = round(crop_size * factor)
    return (
        crop_size,
        zoomed_size,
        (crop_size - 1) / max(zoomed_size - 1, 1),
        0 if profile == COCO_C else (zoomed_size - side) // 2,
    )


@lru_cache(maxsize=256)
def _get_zoom_windows(height: int, width: int, profile: str, step: float, count: int) -> np.ndarray:
    """Return the (top, left, bottom, right) of each zoom after the first, whose factor is 1."""
    windows = np.empty((count - 1, 2, 2))
    # The factors are NumPy's, a little above their decimals.
    for window, factor in zip(windows, np.arange(1, 2, step)[1:count].tolist(), strict=True):
        for axis, side in enumerate((height, width)):
            crop_size, _, spacing, trim_offset = compute_center_zoom(side, factor, profile)
            window[:, axis] = (
                (side - crop_size) // 2 + 0.5 + spacing * (trim_offset - 0.5 + np.array([0, side]))
            )
    return windows.reshape(-1, 4)


def zoom_blur(images: RaggedBatch, keys: np.ndarray, profile: str, step: float, count: int) -> RaggedBatch:
    """Average the image with `count` center zooms, whose factors rise from 1 by `step`."""
    size = images.sizes[0].tolist()
    windows = _get_zoom_windows(*size, profile, step, count)
    value_count = 3 * size[0] * size[1] * len(images)
    max_values = CPU_LAYER_VALUES if isinstance(images.flat, np.ndarray) else GPU_LAYER_VALUES
    group_size = max(max_values // value_count, 1)
    total = images
    for start in range(0, len(windows), group_size):
        group = windows[start : start + group_size]
        repeated = images[np.arange(len(group) * len(images)) % len(images)]
        layers = resize(repeated, size, tables.TORCH_BILINEAR, group.repeat(len(images), axis=0))
        is_last = start + group_size >= len(windows)
        total = run_stage(
            filters.add_layers,
            allocate_like(images, dtype="uint8" if is_last else "int16"),
            layers[: len(images)],
            other=total,
            per_channel=True,
            layer_count=len(group),
            layer_stride=value_count,
            other_weight=1 if start else 2,  # the first zoom is the image itself
            divisor=count + 1 if is_last else 1,
        )
    return total
