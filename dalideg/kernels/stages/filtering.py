"""2-D filters with signed weights, built from the padding and correlation stages."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dalideg.kernels.native import as_read_only, kernel
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.stages import allocate_like, filters, run_stage

_DTYPE_RANGES = {"uint8": (0, 255), "int16": (-32768, 32767)}
MAX_GROUP_TAPS = 257  # the sum of this many uint8 values fits in uint16


class Taps(NamedTuple):
    """Filter weights and their offsets, as (samples, taps) arrays. A single row applies to all samples."""

    weights: np.ndarray
    row_offsets: np.ndarray
    column_offsets: np.ndarray

    @classmethod
    def from_matrix(cls, weights: Any) -> "Taps":
        """Create taps from one centered (rows, columns) matrix, or from one matrix per sample."""
        weights = np.array(weights, np.float64, order="C")
        rows, columns = weights.shape[-2:]
        row_offsets, column_offsets = np.divmod(np.arange(rows * columns)[None], columns)
        return cls(
            weights.reshape(-1, rows * columns),
            row_offsets - rows // 2,
            column_offsets - columns // 2,
        )


@kernel
def _quantize_weights(
    weights: np.ndarray, row_offsets: np.ndarray, column_offsets: np.ndarray, bits: int
) -> tuple[np.ndarray, ...]:
    """Return the integer weights, each row's fixed-point scale, and the margins that nonzero taps need."""
    integer_weights = np.zeros(weights.shape, np.int32)
    scales = np.empty(len(weights), np.int64)
    margins = np.zeros((len(weights), 4), np.int64)
    for row in range(len(weights)):
        scales[row] = 1 << bits
        while np.abs(weights[row]).sum() * scales[row] > 1.002 * (1 << bits):
            scales[row] //= 2
        cumulative = 0.0
        for tap in range(weights.shape[1]):
            # Rounding the running total keeps the sum exact, so that flat areas keep their value.
            before = round(cumulative)
            cumulative += weights[row, tap] * scales[row]
            integer_weights[row, tap] = round(cumulative) - before
            if integer_weights[row, tap]:
                y = row_offsets[row % len(row_offsets), tap]
                x = column_offsets[row % len(column_offsets), tap]
                for side, extent in enumerate((-y, -x, y, x)):
                    margins[row, side] = max(margins[row, side], extent)
    return integer_weights, scales, margins


@kernel
def _build_tap_table(
    integer_weights: np.ndarray,
    row_offsets: np.ndarray,
    column_offsets: np.ndarray,
    origins: np.ndarray,
    pitches: np.ndarray,
    channels: int,
    group_taps: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the table of `correlate` or `correlate_groups`, and each sample's (start, stop) in it."""
    table = np.empty(3 * len(pitches) * integer_weights.shape[1], np.int32)
    bounds = np.zeros((len(pitches), 2), np.int64)
    is_shared = len(integer_weights) == len(row_offsets) == len(origins) == 1
    end = 0
    for sample in range(len(pitches)):
        if sample and is_shared and pitches[sample] == pitches[sample - 1]:
            bounds[sample, 0], bounds[sample, 1] = bounds[sample - 1, 0], end
            continue
        weights = integer_weights[sample % len(integer_weights)]
        taps = np.flatnonzero(weights)
        if group_taps:
            taps = taps[np.argsort(weights[taps], kind="mergesort")]
        group = bounds[sample, 0] = end
        for tap in taps:
            y = row_offsets[sample % len(row_offsets), tap] + origins[sample % len(origins), 0]
            x = column_offsets[sample % len(column_offsets), tap] + origins[sample % len(origins), 1]
            offset = y * pitches[sample] + x * channels
            if not group_taps:
                table[end], table[end + 1] = offset, weights[tap]
                end += 2
                continue
            if end == group or weights[tap] != table[group] or end - group - 2 == MAX_GROUP_TAPS:
                group = end
                table[group] = weights[tap]
                end += 2
            table[end] = offset
            end += 1
            table[group + 1] = end
        bounds[sample, 1] = end
    return table[: max(end, 1)], bounds


def _get_dtype_name(images: RaggedBatch) -> str:
    return "uint8" if images.flat.itemsize == 1 else "int16"


def pad_images(images: RaggedBatch, margins: Any, border: int) -> RaggedBatch:
    """Pad by `margins`, which is (top, left, bottom, right) for all samples or per sample."""
    margins = np.reshape(margins, (-1, 4))
    out = allocate_like(
        images, images.sizes + margins[:, :2] + margins[:, 2:], images.channels, _get_dtype_name(images)
    )
    stage = filters.pad_image if images.channels == 3 else filters.pad_plane
    return run_stage(stage, out, images, top=margins[:, 0], left=margins[:, 1], border=border)


def apply_filter(
    images: RaggedBatch,
    taps: Taps,
    border: int | None,
    round_to_nearest: bool = True,
    gain: float = 1,
    dtype: str | None = None,
    group_taps: bool = False,
) -> RaggedBatch:
    """Correlate `images` with `taps`, and multiply by `gain`, which must be a power of two.

    If `border` is None, the input is not padded and the result is smaller, as in a "valid" convolution.
    `group_taps` gives the same result faster, for uint8 images and a filter with few distinct weights.
    """
    integer_weights, scales, margins = _quantize_weights(
        *taps, 22 if _get_dtype_name(images) == "uint8" else 16
    )
    if border is None:
        margins = np.array(
            [
                [
                    -taps.row_offsets.min(),
                    -taps.column_offsets.min(),
                    taps.row_offsets.max(),
                    taps.column_offsets.max(),
                ]
            ]
        )
    else:
        images = pad_images(images, margins, border)
    pitches = images.sizes[:, 1] * images.channels
    table, bounds = _build_tap_table(
        integer_weights, taps.row_offsets, taps.column_offsets, margins, pitches, images.channels, group_taps
    )
    dtype = dtype or _get_dtype_name(images)
    out = allocate_like(images, images.sizes - margins[:, :2] - margins[:, 2:], images.channels, dtype)
    divisors = scales // gain
    min_value, max_value = _DTYPE_RANGES[dtype]
    return run_stage(
        filters.correlate_groups if group_taps else filters.correlate,
        out,
        images,
        table=table,
        per_channel=True,
        taps_start=bounds[:, 0],
        taps_stop=bounds[:, 1],
        row_stride=pitches,
        bias=divisors // 2 * round_to_nearest,
        divisor=divisors,
        min_value=min_value,
        max_value=max_value,
    )


@lru_cache(maxsize=256)
def make_gaussian_kernel(sigma: float, radius: int) -> np.ndarray:
    """Return a normalized 1-D Gaussian kernel of 2 * radius + 1 weights."""
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return as_read_only(weights / weights.sum())


def apply_separable_filter(
    images: RaggedBatch, vertical: np.ndarray, horizontal: np.ndarray, border: int, dtype: str | None = None
) -> RaggedBatch:
    """Apply a separable filter, rounding down. An int16 result of uint8 input has 7 fractional bits."""
    dtype = dtype or _get_dtype_name(images)
    intermediate_gain = 128 if _get_dtype_name(images) == "uint8" else 1
    images = pad_images(images, [len(vertical) // 2, len(horizontal) // 2] * 2, border)
    images = apply_filter(
        images, Taps.from_matrix(vertical[:, None]), None, False, intermediate_gain, "int16"
    )
    return apply_filter(
        images, Taps.from_matrix(horizontal[None]), None, False, 1 / 128 if dtype == "uint8" else 1, dtype
    )
