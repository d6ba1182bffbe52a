"""Means of a curve over intervals of levels."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dalideg.degradations.level_range import LevelRange
from dalideg.runs.sweeps import get_main_metric


def get_averaged_levels(levels: Sequence[float], metric: str) -> list[float | None]:
    """Return the levels of the overall mean. None is the clean image, which only top-1 includes.

    The PSNR of an undegraded input would dominate the mean.
    """
    return [None, *levels] if metric == "top1" else list(levels)


def find_complete_intervals(
    level_range: LevelRange, swept_levels: Sequence[float], metric: str
) -> dict[str, list[float | None]]:
    """Return the levels of each interval that was fully swept. None is the clean image."""
    intervals: dict[str, list[float | None]] = {
        name: levels.tolist() for name, levels in level_range.intervals.items()
    }
    intervals |= (
        {"clean": [None], "all": get_averaged_levels(level_range.grid, metric)}
        if level_range.grid
        else {"clean": [None]}
    )
    return {name: levels for name, levels in intervals.items() if set(levels) <= {None, *swept_levels}}


def compute_mean_over_levels(rows: pd.DataFrame, levels: Sequence[float | None], metric: str) -> float:
    """Return the mean of `metric` over `levels` in one degradation's `rows`, or NaN if one is missing."""
    values = dict(zip([None, *rows["level"].iloc[1:]], rows[metric], strict=True))
    return sum(values.get(level, np.nan) for level in levels) / len(levels)


def compute_interval_means(curve: pd.DataFrame, level_ranges: Mapping[str, LevelRange]) -> pd.DataFrame:
    """Return the rows of intervals.csv: the main metric's mean over each complete interval."""
    metric = get_main_metric(curve)
    rows = [
        (name, interval, compute_mean_over_levels(degradation_rows, levels, metric))
        for name, degradation_rows in curve.groupby("degradation", sort=False)
        for interval, levels in find_complete_intervals(
            level_ranges[str(name)], degradation_rows["level"].tolist(), metric
        ).items()
    ]
    return pd.DataFrame(rows, columns=["degradation", "interval", metric])
