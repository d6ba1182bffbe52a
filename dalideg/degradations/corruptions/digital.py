"""The color, geometry and compression corruptions."""

import numpy as np

from dalideg.degradations.camera import resize_like_pillow
from dalideg.degradations.corruptions.constants import COCO_C
from dalideg.kernels import rng
from dalideg.kernels.dispatch import apply_level
from dalideg.kernels.families.jpeg.tables import build_jpeg_rows
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize, tables
from dalideg.kernels.stages import allocate_like, colors, filters, get_array_module, noises, run_stage
from dalideg.kernels.stages.constants import REFLECT
from dalideg.kernels.stages.filtering import apply_separable_filter, make_gaussian_kernel

FIELD_UNIT = 1 << 14


def brightness(images: RaggedBatch, keys: np.ndarray, profile: str, offset: float) -> RaggedBatch:
    """Add `offset`, from 0 to 1, to the HSV value."""
    return run_stage(
        colors.adjust_brightness, allocate_like(images), images, delta_x20=round(offset * 255 * 20)
    )


def saturate(
    images: RaggedBatch, keys: np.ndarray, profile: str, factor: float, offset: float
) -> RaggedBatch:
    """Map the HSV saturation s to factor * s + offset."""
    return run_stage(
        colors.adjust_saturation,
        allocate_like(images),
        images,
        factor_x10=round(10 * factor),
        offset_x10=round(10 * offset),
    )


def contrast(images: RaggedBatch, keys: np.ndarray, profile: str, factor: float) -> RaggedBatch:
    """Scale each channel's deviation from its mean by `factor`."""
    xp = get_array_module(images)
    height, width = images.sizes[0].tolist()
    columns = images.flat.reshape(len(images), height, -1).sum(1, dtype=xp.int32)
    totals = columns.reshape(len(images), width, 3).sum(1, dtype=xp.int64)
    means = xp.asarray(256 * totals // (height * width), dtype=xp.int32)
    return run_stage(
        colors.adjust_contrast,
        allocate_like(images),
        images,
        contrast_percent=round(100 * factor),
        means_offset=3 * np.arange(len(images)),
        table=means,
    )


def pixelate(images: RaggedBatch, keys: np.ndarray, profile: str, factor: float) -> RaggedBatch:
    """Downscale by `factor` with a box filter, and upscale to the original size."""
    small = resize_like_pillow(images, np.maximum((images.sizes * factor).astype(np.int64), 1), tables.BOX)
    return resize(small, images.sizes, tables.NEAREST if profile == COCO_C else tables.BOX)


def jpeg_compression(images: RaggedBatch, keys: np.ndarray, profile: str, quality: int) -> RaggedBatch:
    return apply_level(images, build_jpeg_rows(np.array([quality])), keys)


def _apply_random_affine(images: RaggedBatch, keys: np.ndarray, jitter: float) -> RaggedBatch:
    """Apply the affine map that moves three points around the center by up to `jitter` pixels per axis."""
    size = images.sizes[0]
    points = size[::-1] // 2 + max(size.min() // 3, 1) * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = points + jitter * (2 * rng.sample_uniform_from_keys(keys, 6).reshape(-1, 3, 2) - 1)
    inverse = np.linalg.pinv(np.concatenate([moved, np.ones((len(keys), 3, 1))], axis=2)) @ points
    limits = (1 << 29) // np.array([size[1], size[0], 1])  # a nearly singular map would overflow
    coefficients = np.clip(np.rint(65536 * inverse.swapaxes(1, 2)), -limits, limits)
    xx, xy, x0, yx, yy, y0 = coefficients.reshape(-1, 6).T
    return run_stage(
        filters.warp_affine,
        allocate_like(images),
        images,
        xx_q16=xx,
        xy_q16=xy,
        x0_q16=x0,
        yx_q16=yx,
        yy_q16=yy,
        y0_q16=y0,
    )


def _make_wrapped_gaussian(sigma: float, side: int) -> np.ndarray:
    """Return a Gaussian kernel of radius at most `side`, wrapped by the period of a reflected border."""
    radius = int(3 * sigma + 0.5)
    weights = make_gaussian_kernel(sigma, radius)
    if radius <= side:
        return weights
    return np.bincount((np.arange(-radius, radius + 1) + side) % (2 * side), weights, 2 * side + 1)


def elastic_transform(
    images: RaggedBatch, keys: np.ndarray, profile: str, gain: float, sigma: float, jitter: float
) -> RaggedBatch:
    """Apply a random affine map (except in coco-c), then a smoothed random displacement field."""
    height, width = images.sizes[0].tolist()
    sigmas = (sigma, sigma)
    if profile == COCO_C:
        gain *= 0.005 * height
        sigmas = (0.01 * height, 0.01 * width)
    else:
        images = _apply_random_affine(images, keys, jitter)
    if not gain:
        return images
    planes = allocate_like(images[np.arange(2 * len(images)) // 2], None, 1, "int16")
    plane_keys = np.column_stack([rng.fold_in(keys, 10), rng.fold_in(keys, 11)]).ravel()
    run_stage(noises.fill_uniform, planes, amplitude=FIELD_UNIT, keys=plane_keys)
    planes = apply_separable_filter(
        planes, _make_wrapped_gaussian(sigmas[0], height), _make_wrapped_gaussian(sigmas[1], width), REFLECT
    )
    return run_stage(
        filters.warp_by_field,
        allocate_like(images),
        images,
        field_unit=FIELD_UNIT,
        gain_q8=round(256 * gain),
        other=planes[::2],
    )
