"""The noise corruptions."""

from functools import cache

import numpy as np
from scipy.special import pdtr

from dalideg.kernels.dispatch import apply_level
from dalideg.kernels.families.noise.tables import build_impulse_rows, get_normal_quantiles
from dalideg.kernels.native import as_read_only
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.stages import allocate_like, noises, run_stage

SHOT_BITS = 11  # few enough for the table to stay in the cache


def gaussian_noise(images: RaggedBatch, keys: np.ndarray, profile: str, std: float) -> RaggedBatch:
    """Add Gaussian noise. `std` is relative to a pixel range of 0 to 1."""
    return run_stage(
        noises.add_gaussian_noise,
        allocate_like(images),
        images,
        std_q8=round(std * 255 * 256),
        relative_std_q8=0,
        table=get_normal_quantiles(),
        keys=keys,
        per_channel=True,
    )


def speckle_noise(images: RaggedBatch, keys: np.ndarray, profile: str, std: float) -> RaggedBatch:
    """Add Gaussian noise whose standard deviation is `std` times the pixel value."""
    return run_stage(
        noises.add_gaussian_noise,
        allocate_like(images),
        images,
        std_q8=0,
        relative_std_q8=round(std * 256),
        table=get_normal_quantiles(),
        keys=keys,
        per_channel=True,
    )


@cache
def _build_poisson_quantiles(photons: int) -> np.ndarray:
    """Return evenly spaced quantiles of the noisy output, for each of the 256 input values."""
    probabilities = (np.arange(1 << SHOT_BITS) + 0.5) / (1 << SHOT_BITS)
    counts = [
        np.searchsorted(pdtr(np.arange(photons), value / 255 * photons), probabilities)
        for value in range(256)
    ]
    return as_read_only((np.array(counts) / photons * 255).astype(np.uint8))


def shot_noise(images: RaggedBatch, keys: np.ndarray, profile: str, photons: int) -> RaggedBatch:
    """Apply Poisson noise, with a mean count of `photons` at white."""
    return run_stage(
        noises.sample_from_quantiles,
        allocate_like(images),
        images,
        quantile_bits=SHOT_BITS,
        table=_build_poisson_quantiles(photons),
        keys=keys,
        per_channel=True,
    )


def impulse_noise(images: RaggedBatch, keys: np.ndarray, profile: str, density: float) -> RaggedBatch:
    """Set a fraction `density` of the channel values to 0 or 255."""
    return apply_level(images, build_impulse_rows(np.array([density])), keys)
