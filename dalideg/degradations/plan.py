"""Plans: one row of integers per sample, which specifies its flip, degradation, box and shift."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dalideg.degradations.levels import NO_LEVELS, LevelTable
from dalideg.degradations.methods import Method
from dalideg.kernels import layout, rng
from dalideg.kernels.layout import CLEAN, DEGRADED, ERASED
from dalideg.kernels.native import inline, kernel

BOX_SIDE_RANGE = (0.125, 0.75)  # as a fraction of the image's side
_CLEAN_BOX_FILLS = {"none": CLEAN, "erase": ERASED, "cutout": ERASED, "cutblur": DEGRADED}
_DEGRADED_BOX_FILLS = {"none": DEGRADED, "erase": ERASED, "cutout": ERASED, "cutblur": CLEAN}


@dataclass(frozen=True)
class Plan:
    rows: np.ndarray  # int32, with the columns in `dalideg.kernels.layout`
    table: LevelTable
    ids: np.ndarray | None = None  # sample ids, for error messages

    def __getitem__(self, samples: slice | list[int] | np.ndarray) -> "Plan":
        return Plan(self.rows[samples].copy(), self.table, None if self.ids is None else self.ids[samples])

    @property
    def step_count(self) -> int:
        return self.rows.shape[1] - layout.LEVEL

    def select_step(self, index: int) -> "Plan":
        """Return a plan with only step `index` of each chain."""
        return Plan(self.rows.take([*range(layout.LEVEL), layout.LEVEL + index], axis=1), self.table)

    def uses_fill(self, fill: int) -> np.ndarray:
        """Return a mask of the samples that have fill mode `fill` inside or outside the box."""
        return (self.rows[:, layout.OUTSIDE] == fill) | (self.rows[:, layout.INSIDE] == fill)

    @property
    def is_degradation_only(self) -> bool:
        """Whether every sample is fully degraded, with no flip, box or shift."""
        return _is_degradation_only(self.rows)

    def to_degradation_only(self) -> "Plan":
        """Return a plan with the same levels and noise keys, and no flip, box or shift."""
        rows = np.zeros_like(self.rows)
        kept_columns = [layout.KEY_LOW, layout.KEY_HIGH, *range(layout.LEVEL, rows.shape[1])]
        rows[:, kept_columns] = self.rows[:, kept_columns]
        rows[:, [layout.OUTSIDE, layout.INSIDE]] = DEGRADED
        return Plan(rows, self.table, self.ids)

    def to_clean_view(self) -> "Plan":
        """Return a plan with the same flips and shifts, and no degradation or box."""
        rows = self.select_step(0).rows
        rows[:, [layout.OUTSIDE, layout.INSIDE]] = CLEAN
        rows[:, layout.LEVEL] = 0
        return Plan(rows, NO_LEVELS)

    def to_fill_mask(self, fill: int) -> "Plan":
        """Return a plan that copies its input where this plan has `fill`, and is black elsewhere.

        For CLEAN, erased boxes keep their color.
        """
        rows = self.select_step(0).rows
        fills = [layout.OUTSIDE, layout.INSIDE]
        rows[:, layout.COLOR] *= (rows[:, layout.INSIDE] == ERASED) & (fill == CLEAN)
        rows[:, fills] = np.where(rows[:, fills] == fill, CLEAN, ERASED)
        rows[:, layout.LEVEL] = 0
        return Plan(rows, NO_LEVELS)

    def set_sources(self, sources: np.ndarray | int) -> "Plan":
        """Set the input image index of each row, in place, and return the plan."""
        self.rows[:, layout.SOURCE] = sources
        return self


def build_level_plan(table: LevelTable, levels: np.ndarray, ids: np.ndarray, seed: int) -> Plan:
    """Return a plan that degrades whole images.

    `levels` has the table row of each step, for all samples or per sample. Row -1 means clean.
    """
    return Plan(_build_level_plan_rows(levels, ids, seed), table, ids)


def build_clean_plan(ids: np.ndarray) -> Plan:
    """Return a plan that copies its input images."""
    return build_level_plan(NO_LEVELS, np.array([[-1]]), ids, 0)


def sample_training_plan(
    table: LevelTable,
    method: Method,
    ids: np.ndarray,
    sizes: np.ndarray,
    *,
    seed: int,
    epoch: int,
    flip: bool,
    pad: int,
    mean: Sequence[float],
) -> Plan:
    """Sample the flip, level, box and shift of each sample, as a function of (seed, epoch, id).

    `sizes` has one (height, width) for all samples, or one per sample. Cutout boxes are filled with `mean`.
    """
    fills = _CLEAN_BOX_FILLS[method.clean_box], _DEGRADED_BOX_FILLS[method.degraded_box]
    cutouts = tuple(method.cutout * (box == "cutout") for box in (method.clean_box, method.degraded_box))
    color = sum(round(255 * max(value, 0)) << 8 * channel for channel, value in enumerate(mean))
    probabilities = (
        0.5 * flip,
        float(method.get_degraded_probability(len(table.rows))),
        float(method.box_prob),
    )
    rows = _sample_training_rows(
        ids,
        sizes,
        seed,
        epoch,
        table.spans,
        table.cumulative_weights,
        fills,
        cutouts,
        color,
        probabilities,
        pad,
    )
    return Plan(rows, table, ids)


@kernel
def _is_degradation_only(rows: np.ndarray) -> bool:
    for row in rows:
        is_flipped_or_shifted = row[layout.FLIP] or row[layout.SHIFT_Y] or row[layout.SHIFT_X]
        if is_flipped_or_shifted or row[layout.OUTSIDE] != DEGRADED or row[layout.INSIDE] != DEGRADED:
            return False
    return True


@inline
def _set_noise_key(row: np.ndarray, key: int) -> None:
    row[layout.KEY_LOW] = key
    row[layout.KEY_HIGH] = key >> rng.uint64(32)


@kernel
def _build_level_plan_rows(levels: np.ndarray, ids: np.ndarray, seed: int) -> np.ndarray:
    rows = np.zeros((len(ids), layout.LEVEL + levels.shape[1]), np.int32)
    for sample, row in enumerate(rows):
        level_index = min(sample, len(levels) - 1)
        row[layout.SOURCE] = sample
        for step in range(levels.shape[1]):
            row[layout.LEVEL + step] = max(levels[level_index, step], 0)
        row[layout.OUTSIDE] = row[layout.INSIDE] = DEGRADED if levels[level_index, 0] >= 0 else CLEAN
        _set_noise_key(row, rng.derive_sample_key(seed, rng.NOISE, 0, ids[sample]))
    return rows


@inline
def _sample_box_span(key: int, index: int, side: int) -> tuple[int, int]:
    """Return the (start, stop) of a random box along an axis of `side` pixels."""
    length = int(
        (BOX_SIDE_RANGE[0] + rng.uniform(key, index) * (BOX_SIDE_RANGE[1] - BOX_SIDE_RANGE[0])) * side
    )
    start = rng.randint(key, index + 1, side - length + 1)
    return start, start + length


@inline
def _sample_cutout_span(key: int, index: int, side: int, length: int, shift: int) -> tuple[int, int]:
    """Return the (start, stop) of a cutout box (DeVries and Taylor 2017): centered anywhere, and clipped."""
    start = rng.randint(key, index + 1, side) + shift - length // 2
    return min(max(start, 0), side), min(max(start + length, 0), side)


@kernel
def _sample_training_rows(
    ids: np.ndarray,
    sizes: np.ndarray,
    seed: int,
    epoch: int,
    spans: np.ndarray,
    cumulative_weights: np.ndarray,
    box_fills: tuple[int, int],
    cutouts: tuple[int, ...],
    color: int,
    probabilities: tuple[float, float, float],
    pad: int,
) -> np.ndarray:
    # Each decision has a fixed random index, so changing one setting does not alter the other decisions.
    flip_probability, share_degraded, box_probability = probabilities
    rows = np.zeros((len(ids), layout.LEVEL + spans.shape[1]), np.int32)
    for sample, row in enumerate(rows):
        key = rng.derive_sample_key(seed, rng.AUGMENT, epoch, ids[sample])
        height = sizes[min(sample, len(sizes) - 1), 0]
        width = sizes[min(sample, len(sizes) - 1), 1]
        is_degraded = rng.uniform(key, 1) < share_degraded
        row[layout.SOURCE] = sample
        row[layout.FLIP] = rng.uniform(key, 0) < flip_probability
        chain = rng.sample_categorical(key, 11, cumulative_weights)
        for step in range(spans.shape[1]):
            level = rng.randint(key, 11 + step if step else 2, spans[chain, step, 1])
            row[layout.LEVEL + step] = spans[chain, step, 0] + level
        row[layout.SHIFT_Y] = rng.randint(key, 8, 2 * pad + 1) - pad
        row[layout.SHIFT_X] = rng.randint(key, 9, 2 * pad + 1) - pad
        row[layout.OUTSIDE] = row[layout.INSIDE] = DEGRADED if is_degraded else CLEAN
        fill = box_fills[int(is_degraded)]
        cutout = cutouts[int(is_degraded)]
        if fill != row[layout.OUTSIDE] and rng.uniform(key, 3) < box_probability:
            row[layout.INSIDE] = fill
            if cutout:
                row[layout.COLOR] = color
                row[layout.TOP], row[layout.BOTTOM] = _sample_cutout_span(
                    key, 4, height, cutout, row[layout.SHIFT_Y]
                )
                row[layout.LEFT], row[layout.RIGHT] = _sample_cutout_span(
                    key, 6, width, cutout, row[layout.SHIFT_X]
                )
            else:
                row[layout.TOP], row[layout.BOTTOM] = _sample_box_span(key, 4, height)
                row[layout.LEFT], row[layout.RIGHT] = _sample_box_span(key, 6, width)
        _set_noise_key(row, rng.random_uint64(key, 10))
    return rows
