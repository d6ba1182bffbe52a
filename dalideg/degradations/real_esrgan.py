"""The second-order degradation of Real-ESRGAN (Wang et al. 2021), with all parameters sampled per image."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import j1

from dalideg.base.errors import InputError, check_name
from dalideg.kernels import rng
from dalideg.kernels.dispatch import apply_level
from dalideg.kernels.families.jpeg.tables import build_jpeg_rows
from dalideg.kernels.families.noise.tables import get_normal_quantiles
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize, tables
from dalideg.kernels.stages import allocate_like, filters, get_array_module, noises, run_stage
from dalideg.kernels.stages.constants import MIRROR
from dalideg.kernels.stages.filtering import Taps, apply_filter, apply_separable_filter, make_gaussian_kernel

# Published name: (first-round value, second-round value, valid range)
_ROUND_CONSTANTS: dict[str, tuple[Any, Any, tuple[float, float]]] = {
    "kernel_prob": ((0.45, 0.25, 0.12, 0.03, 0.12, 0.03), (0.45, 0.25, 0.12, 0.03, 0.12, 0.03), (0, 1)),
    "sinc_prob": (0.1, 0.1, (0, 1)),
    "blur_sigma": ((0.2, 3), (0.2, 1.5), (0.01, 20)),
    "betag_range": ((0.5, 4), (0.5, 4), (0.1, 10)),
    "betap_range": ((1, 2), (1, 2), (0.1, 10)),
    "resize_prob": ((0.2, 0.7, 0.1), (0.3, 0.4, 0.3), (0, 1)),
    "resize_range": ((0.15, 1.5), (0.3, 1.2), (0.01, 3)),
    "gaussian_noise_prob": (0.5, 0.5, (0, 1)),
    "noise_range": ((1, 30), (1, 25), (0, 255)),
    "poisson_scale_range": ((0.05, 3), (0.05, 2.5), (0, 10)),
    "gray_noise_prob": (0.4, 0.4, (0, 1)),
    "jpeg_range": ((30, 95), (30, 95), (1, 100)),
}
DEFAULT_CONSTANTS: dict[str, Any] = {
    **{name: first for name, (first, _, _) in _ROUND_CONSTANTS.items()},
    **{f"{name}2": second for name, (_, second, _) in _ROUND_CONSTANTS.items()},
    "second_blur_prob": 0.8,
    "final_sinc_prob": 0.8,
    "sharpen": True,
}
_INTERPOLATIONS = np.array([tables.AREA, tables.TORCH_BILINEAR, tables.TORCH_BICUBIC])
_ROW_OFFSETS, _COLUMN_OFFSETS = np.mgrid[-10:11, -10:11]
_DISTANCES = np.hypot(_ROW_OFFSETS, _COLUMN_OFFSETS)

UniformStream = Iterator[np.ndarray]  # each item has one uniform value per sample


def merge_constants(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `overrides`, and return the default constants updated with them."""
    for name, value in overrides.items():
        check_name("constant of real-esrgan", name, DEFAULT_CONSTANTS)
        low, high = _ROUND_CONSTANTS.get(name.removesuffix("2"), (0, 0, (0, 1)))[2]
        shape = np.shape(DEFAULT_CONSTANTS[name])
        values = np.array(value, object)
        is_valid = values.shape == shape and all(
            isinstance(item, int | float) and low <= item <= high for item in values.flat
        )
        if not is_valid or (shape == (2,) and value[0] > value[1]) or (values.size > 2 and not sum(value)):
            raise InputError(
                f"real-esrgan's {name} must be like {np.array(DEFAULT_CONSTANTS[name]).tolist()}, "
                f"within {low:g} to {high:g}, not {value!r:.60}"
            )
    return DEFAULT_CONSTANTS | dict(overrides)


def _sample_range(uniforms: UniformStream, low: Any, high: Any) -> np.ndarray:
    return low + next(uniforms) * (high - low)


def _sample_category(uniforms: UniformStream, weights: Any) -> np.ndarray:
    return np.searchsorted(np.cumsum(weights), next(uniforms) * sum(weights), "right")


def _sample_around_one(uniforms: UniformStream, low: float, high: float) -> np.ndarray:
    """Sample from [low, 1] or from [1, high], with equal probability."""
    is_low = next(uniforms) < 0.5
    return _sample_range(uniforms, np.where(is_low, low, 1), np.where(is_low, 1, high))


def _make_sinc_kernels(cutoffs: np.ndarray) -> np.ndarray:
    """Return an unnormalized 21x21 circular low-pass kernel for each cutoff frequency."""
    angles = np.maximum(cutoffs[:, None, None] * _DISTANCES, 1e-9)
    return j1(angles) / angles


def _truncate_kernels(weights: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Zero each kernel beyond its radius, and normalize it to sum to 1."""
    weights = weights * (np.maximum(abs(_ROW_OFFSETS), abs(_COLUMN_OFFSETS)) <= radii[:, None, None])
    return weights / weights.sum(axis=(1, 2), keepdims=True)


def _sample_radii(uniforms: UniformStream, probability: float) -> np.ndarray:
    """Sample a kernel radius from 3 to 10 with `probability`, and else 0, which disables the filter."""
    return _sample_range(uniforms, 3, 11).astype(int) * (next(uniforms) < probability)


def sample_blur_kernels(
    uniforms: UniformStream, constants: Mapping[str, Any], probability: float
) -> np.ndarray:
    """Sample one 21x21 Gaussian, generalized Gaussian, plateau or sinc kernel per image."""
    radii = _sample_radii(uniforms, probability)
    family, is_anisotropic = np.divmod(_sample_category(uniforms, constants["kernel_prob"]), 2)
    major_sigma = _sample_range(uniforms, *constants["blur_sigma"])
    minor_sigma = np.where(is_anisotropic, _sample_range(uniforms, *constants["blur_sigma"]), major_sigma)
    angle = _sample_range(uniforms, -np.pi, np.pi)[:, None, None]
    beta = np.choose(
        family,
        [
            1,
            _sample_around_one(uniforms, *constants["betag_range"]),
            _sample_around_one(uniforms, *constants["betap_range"]),
        ],
    )
    major = (_COLUMN_OFFSETS * np.cos(angle) + _ROW_OFFSETS * np.sin(angle)) / major_sigma[:, None, None]
    minor = (_ROW_OFFSETS * np.cos(angle) - _COLUMN_OFFSETS * np.sin(angle)) / minor_sigma[:, None, None]
    spread = (major**2 + minor**2) ** beta[:, None, None]
    weights = np.where(family[:, None, None] == 2, 1 / (1 + spread), np.exp(-spread / 2))
    is_sinc = next(uniforms) < constants["sinc_prob"]
    weights[is_sinc] = _make_sinc_kernels(
        _sample_range(uniforms, np.pi / np.where(radii < 6, 3, 5), np.pi)[is_sinc]
    )
    return _truncate_kernels(weights, radii)


def apply_unsharp_mask(images: RaggedBatch) -> RaggedBatch:
    """Sharpen the images as Real-ESRGAN sharpens its ground truth."""
    weights = make_gaussian_kernel(8, 25)
    blurred = apply_separable_filter(images, weights, weights, MIRROR, "int16")
    edges = run_stage(
        filters.mark_edges,
        allocate_like(images),
        images,
        threshold_q7=10 * 128,
        other=blurred,
        per_channel=True,
    )
    mask = apply_separable_filter(edges, weights, weights, MIRROR, "int16")
    return run_stage(
        filters.sharpen, allocate_like(images), images, other=blurred, table=mask.flat, per_channel=True
    )


def add_noise(
    images: RaggedBatch, is_gray: Any, is_poisson: Any, strengths: Any, keys: np.ndarray
) -> RaggedBatch:
    """Add Gaussian or Poisson noise. `strengths` has each image's sigma or Poisson gain."""
    is_present = allocate_like(images, (1, 256), 1)
    is_present.flat[:] = 0
    if np.any(is_poisson):
        run_stage(noises.mark_present_values, is_present, images, is_gray=is_gray, grid_like=images)
    counts = is_present.flat.reshape(-1, 256).sum(1, dtype=get_array_module(is_present).int32)
    value_counts = RaggedBatch(counts, np.arange(len(images)), images.sizes)
    return run_stage(
        noises.add_camera_noise,
        allocate_like(images),
        images,
        is_gray=is_gray,
        is_poisson=is_poisson,
        scale_q8=np.rint(256 * strengths),
        other=value_counts,
        table=get_normal_quantiles(),
        keys=keys,
    )


def _apply_jpeg(images: RaggedBatch, qualities: np.ndarray, keys: np.ndarray) -> RaggedBatch:
    """Apply JPEG to each image at its quality. A quality of 0 leaves the image unchanged."""
    return RaggedBatch.from_images(
        [
            apply_level(RaggedBatch.from_images(image[None]), build_jpeg_rows(qualities[[index]]), keys[:1])[
                0
            ]
            if qualities[index]
            else image
            for index, image in enumerate(images)
        ]
    )


def _sample_interpolation(uniforms: UniformStream) -> np.ndarray:
    return _INTERPOLATIONS[_sample_category(uniforms, (1, 1, 1))]


def _apply_round(
    images: RaggedBatch,
    uniforms: UniformStream,
    constants: Mapping[str, Any],
    keys: np.ndarray,
    blur_probability: float,
    base_sizes: Any,
) -> tuple[RaggedBatch, np.ndarray]:
    """Apply blur, resize and noise. Return the images, and the qualities for the JPEG step that follows.

    Resize factors are relative to `base_sizes`, or to the input sizes if that is None.
    """
    images = apply_filter(
        images, Taps.from_matrix(sample_blur_kernels(uniforms, constants, blur_probability)), MIRROR
    )
    low, high = constants["resize_range"]
    factors = np.choose(
        _sample_category(uniforms, constants["resize_prob"]),
        [_sample_range(uniforms, 1, high), _sample_range(uniforms, low, 1), 1],
    )[:, None]
    sizes = np.maximum(np.floor(factors * (images.sizes if base_sizes is None else base_sizes)), 1)
    modes = _sample_interpolation(uniforms)
    # With scale_factor, torch derives coordinates from the factor instead of the sizes, except in area mode.
    ends = np.where((modes[:, None] == tables.AREA) | (base_sizes is not None), images.sizes, sizes / factors)
    images = resize(images, sizes, modes, np.hstack([0 * ends, np.minimum(ends, images.sizes)]))
    is_poisson = next(uniforms) >= constants["gaussian_noise_prob"]
    strengths = np.where(
        is_poisson,
        _sample_range(uniforms, *constants["poisson_scale_range"]),
        _sample_range(uniforms, *constants["noise_range"]),
    )
    images = add_noise(images, next(uniforms) < constants["gray_noise_prob"], is_poisson, strengths, keys)
    return images, np.rint(_sample_range(uniforms, *constants["jpeg_range"]))


def apply_real_esrgan(
    constants: Mapping[str, Any], images: RaggedBatch, scales: np.ndarray, keys: np.ndarray
) -> RaggedBatch:
    """Apply both rounds to equal-size images, and downscale them by `scales[0]`."""
    uniforms = iter(rng.sample_uniform_from_keys(keys, 64).T)
    output_sizes = images.sizes // int(scales[0])
    second_constants = {name: constants[f"{name}2"] for name in _ROUND_CONSTANTS}
    if constants["sharpen"]:
        images = apply_unsharp_mask(images)
    images, qualities = _apply_round(images, uniforms, constants, rng.fold_in(keys, 100), 1, None)
    images = _apply_jpeg(images, qualities, keys)
    images, qualities = _apply_round(
        images,
        uniforms,
        second_constants,
        rng.fold_in(keys, 101),
        constants["second_blur_prob"],
        output_sizes,
    )
    is_jpeg_last = next(uniforms) < 0.5
    images = resize(
        _apply_jpeg(images, qualities * ~is_jpeg_last, keys), output_sizes, _sample_interpolation(uniforms)
    )
    sincs = _truncate_kernels(
        _make_sinc_kernels(_sample_range(uniforms, np.pi / 3, np.pi)),
        _sample_radii(uniforms, constants["final_sinc_prob"]),
    )
    return _apply_jpeg(apply_filter(images, Taps.from_matrix(sincs), MIRROR), qualities * is_jpeg_last, keys)
