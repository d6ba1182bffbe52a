"""Level ranges: the unit, valid range, default grid and summary intervals of a degradation's levels."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dalideg.base.errors import InputError

INTERVAL_COUNT = 5  # a grid is summarized in this many equal parts


@dataclass(frozen=True, eq=False)
class LevelRange:
    """The levels that a degradation accepts. Its fields are stored with the results of a sweep."""

    name: str
    unit: str
    valid: tuple[float, float]
    grid: tuple[float, ...]  # the default levels, mildest first
    spacing: int = 0  # 0 for real numbers, 1 for integers, and 2 for odd integers
    digest: str = ""  # hash of a user's filter or function, which detects edits under the same name

    def to_config(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(LevelRange)}

    @property
    def is_descending(self) -> bool:
        """Whether a lower level is more severe."""
        return len(self.grid) > 1 and self.grid[0] > self.grid[-1]

    @property
    def intervals(self) -> dict[str, np.ndarray]:
        parts = np.array_split(np.sort(self.grid), min(INTERVAL_COUNT, len(self.grid))) if self.grid else []
        return {f"{part[0]:g}" + (f"-{part[-1]:g}" if len(part) > 1 else ""): part for part in parts}

    def validate_levels(self, levels: Any) -> np.ndarray:
        """Return `levels` as float64. Raise InputError for the first level that is not valid."""
        array = np.asarray(levels)
        if array.dtype.kind not in "iuf":
            raise InputError(f"a {self.name} {self.unit} must be a number, not {levels!r:.80}")
        values = array.astype(np.float64)
        low, high = self.valid
        if values.size == 1 and low <= values.item() <= high and not self.spacing:
            return values  # the usual case in a DataLoader worker, where NumPy's overhead would show
        is_valid = (values >= low) & (values <= high)
        if self.spacing:
            is_valid &= (np.where(is_valid, values, low) - low) % self.spacing == 0
        if not is_valid.all():
            qualifier = ("", "a whole number ", "an odd number ")[self.spacing]
            raise InputError(
                f"{self.name} {self.unit} must be {qualifier}from {low:g} to {high:g}, "
                f"not {values[~is_valid][0]:g}"
            )
        return values

    def sort_by_severity(self, levels: Iterable[float] | None) -> tuple[float, ...]:
        """Return the unique `levels`, mildest first, or the default grid if `levels` is None."""
        if levels is None:
            return self.grid
        # Rounding makes 0.1 * 3, and a float32 0.3, the grid's 0.3.
        distinct = {float(f"{level:.7g}") for level in self.validate_levels(levels).ravel()}
        if not distinct:
            raise InputError(f"the list of {self.name} levels is empty")
        return tuple(sorted(distinct, reverse=self.is_descending))


def make_grid(count: int, divisor: int = 1) -> tuple[float, ...]:
    """Return (1 / divisor, 2 / divisor, ..., count / divisor)."""
    return tuple(step / divisor for step in range(1, count + 1))
