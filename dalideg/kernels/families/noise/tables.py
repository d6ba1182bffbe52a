"""Conversion of noise levels to level table rows, and the table of standard normal quantiles."""

from functools import cache
from statistics import NormalDist

import numpy as np

from dalideg.kernels import layout
from dalideg.kernels.native import as_read_only, kernel

IDENTITY_LEVEL = np.array([[layout.IMPULSE, 0, 0, 0]], np.int32)  # changes no pixel and needs no scratch


@kernel
def _build_noise_rows(family: int, levels: np.ndarray, scale: int, mono: bool) -> np.ndarray:
    rows = np.empty((len(levels), layout.VALUES), np.int32)
    for index, level in enumerate(levels):
        rows[index, layout.FAMILY] = family
        rows[index, layout.AMOUNT] = round(level * scale)
        rows[index, layout.MONO] = mono
        rows[index, layout.STREAM] = 2 * (family - layout.GAUSSIAN) + mono
    return rows


def build_gaussian_rows(sigmas: np.ndarray, mono: bool = False) -> np.ndarray:
    return _build_noise_rows(layout.GAUSSIAN, sigmas, 1 << layout.SIGMA_BITS, mono)


def build_impulse_rows(densities: np.ndarray, mono: bool = False) -> np.ndarray:
    return _build_noise_rows(layout.IMPULSE, densities, 1 << (layout.DRAW_BITS - 1), mono)


def offset_random_stream(rows: np.ndarray, occurrence: int) -> np.ndarray:
    """Return `rows` with an independent random stream, for a step that occurred `occurrence` times before."""
    if occurrence and rows[0, layout.FAMILY] in (layout.GAUSSIAN, layout.IMPULSE, layout.UNFUSED):
        rows = rows.copy()
        rows[:, layout.STREAM] += 4 * occurrence
    return rows


@cache
def get_normal_quantiles() -> np.ndarray:
    """Return the fixed-point standard normal quantile of each 16-bit random value."""
    count = 1 << layout.DRAW_BITS
    lower_half = np.array(list(map(NormalDist().inv_cdf, ((np.arange(count // 2) + 0.5) / count).tolist())))
    scaled = np.rint(lower_half * (1 << layout.NORMAL_BITS)).astype(np.int16)
    return as_read_only(np.concatenate([scaled, -scaled[::-1]]))
