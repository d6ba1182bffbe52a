"""Detect training images that are already degraded, which a router would learn as clean."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.data.split import Split
from dalideg.loading.cache import ImageCache
from dalideg.loading.crop_config import ResizeCropConfig
from dalideg.loading.resize import Resizer

SAMPLE_COUNT = 128
MIN_IMAGE_SIDE = 16
MAX_DEGRADED_FRACTION = 0.35
REFERENCE_MARGIN = 1.25  # over the median of the model's training images


def _compute_diagonal_detail(plane: np.ndarray) -> np.ndarray:
    """Return the magnitudes of the finest diagonal Haar coefficients, where white noise keeps its sigma."""
    return np.abs(np.diff(np.diff(plane, axis=0), axis=1)) / 2


def estimate_color_noise(image: np.ndarray) -> float:
    """Return the sigma of per-channel noise, from a color difference in which photos have little detail."""
    return float(np.median(_compute_diagonal_detail(image @ [1, -2, 1] / 6**0.5)) / 0.6745)


def estimate_gray_noise(image: np.ndarray) -> float:
    """Return the sigma of noise that the channels share, from the flattest fifth of the image."""
    return float(np.quantile(_compute_diagonal_detail(image.mean(2)), 0.2) / 0.2533)


def estimate_smoothness(image: np.ndarray) -> float:
    """Return the RMS of first differences over that of second ones: 0.8 in photos, more if blurred."""
    first, second = (
        sum(np.square(np.diff(image.mean(2), order, axis)).mean() for axis in (0, 1)) for order in (1, 2)
    )
    return float(np.sqrt(first / max(second, 1e-9)))


def estimate_blockiness(image: np.ndarray) -> float:
    """Return the mean step across JPEG's 8-pixel block boundaries over the mean step elsewhere."""
    steps = np.abs(np.diff(image.mean(2), axis=1)).mean(0)
    is_boundary = np.arange(len(steps)) % 8 == 7
    return float(steps[is_boundary].mean() / max(steps[~is_boundary].mean(), 1e-9))


class Detector(NamedTuple):
    description: str
    estimate: Callable[[np.ndarray], float]
    threshold: float  # over nine in ten CIFAR-10 and ImageNet images are below it


DETECTORS = (
    Detector("noisy", estimate_color_noise, 4.0),
    Detector("noisy", estimate_gray_noise, 11.0),
    Detector("blurred", estimate_smoothness, 1.4),
    Detector("heavily compressed", estimate_blockiness, 1.5),
)


def _measure_images(split: Split, crop_config: ResizeCropConfig) -> np.ndarray:
    """Return (images, detectors) estimates, at the smaller of the model's size and the native size."""
    device = torch.device("cpu")
    resize = Resizer(crop_config, device)
    ids = np.unique(np.linspace(0, len(split) - 1, SAMPLE_COUNT).astype(np.int64))
    rows = []
    with closing(ImageCache(split, device, "skip", cache_gb=0).iterate_decoded([ids])) as decoded_batches:
        for decoded in decoded_batches:
            for original, resized in zip(decoded.images, resize(decoded.images), strict=True):
                image = np.asarray(
                    min(original, resized, key=lambda pixels: pixels.shape[0] * pixels.shape[1]), float
                )
                if min(image.shape[:2]) >= MIN_IMAGE_SIDE:
                    rows.append([detector.estimate(image) for detector in DETECTORS])
    return np.array(rows).reshape(-1, len(DETECTORS))


def check_images_are_clean(split: Split, crop_config: ResizeCropConfig, reference: Split | None) -> None:
    """Raise InputError if many images look degraded, and more so than the `reference` images do."""
    estimates = _measure_images(split, crop_config)
    is_degraded = estimates > [detector.threshold for detector in DETECTORS]
    if (
        is_degraded.any()
        and reference is not None
        and len(baseline := _measure_images(reference, crop_config))
    ):
        is_degraded &= estimates > REFERENCE_MARGIN * np.median(baseline, axis=0)
    if len(estimates) and (fraction := is_degraded.any(1).mean()) > MAX_DEGRADED_FRACTION:
        raise InputError(
            f"{fraction:.0%} of the training images are already degraded, mostly "
            f"{DETECTORS[is_degraded.sum(0).argmax()].description}. Hardening would treat them as clean, and "
            "change the model's outputs on clean images; use clean images, or add --allow_degraded"
        )
