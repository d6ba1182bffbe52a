"""Conversion of filter weights to fixed-point taps."""

import numpy as np

from dalideg.kernels import layout
from dalideg.kernels.native import inline, kernel


@inline
def _set_taps(row: np.ndarray, weights: np.ndarray, count_column: int, first_column: int) -> None:
    """Quantize `weights` into every second column of `row`, and store the tap count."""
    # The kernels add the samples on both sides, so they count the center twice.
    cumulative = np.cumsum(weights) - weights[0] / 2
    previous_total = 0
    for offset in range(len(cumulative)):
        # Rounding the running total keeps the sum exact, so that flat areas keep their value.
        total = round(cumulative[offset] * ((1 << layout.TAP_BITS) / 2 / cumulative[-1]))
        if total > previous_total:
            row[first_column + 2 * offset] = min(total - previous_total, 0xFFFF)
            row[count_column] = offset + 1
        previous_total = total


@kernel
def build_filter_rows(vertical: np.ndarray, horizontal: np.ndarray, zero_border: bool) -> np.ndarray:
    """Return one level table row per filter.

    Each row of `vertical` and `horizontal` is one half of a symmetric, non-negative kernel, center first.
    """
    rows = np.zeros(
        (len(horizontal), layout.VALUES + 2 * max(vertical.shape[1], horizontal.shape[1])), np.int32
    )
    for level, row in enumerate(rows):
        row[layout.FAMILY] = layout.FILTER
        row[layout.ZERO_BORDER] = zero_border
        _set_taps(row, horizontal[level], layout.AMOUNT, layout.VALUES)
        _set_taps(row, vertical[level], layout.VERTICAL_TAPS, layout.VALUES + 1)
    return rows


def get_filter_radii(rows: np.ndarray) -> np.ndarray:
    """Return the filter radius, in pixels, of each level table row."""
    return rows[:, [layout.AMOUNT, layout.VERTICAL_TAPS]].max(axis=1) - 1
