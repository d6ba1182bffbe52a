"""Summarize estimated levels as a degradation string, which a sweep can vary."""

import numpy as np
import pandas as pd

from dalideg.degradations.registry import DEGRADATIONS
from dalideg.degradations.replay import SIZE_COLUMNS, STEP_NAMES
from dalideg.degradations.syntax import ChainSpec, StepSpec

MIN_CHAIN_FRACTION = 0.05  # of the images; a rarer combination of steps is omitted
RANGE_QUANTILES = (0.05, 0.95)
MIN_SIZE_RATIO = 1.25  # sizes that differ by less count as equal


def _format_range(name: str, levels: pd.Series) -> StepSpec:
    """Return the step whose range covers RANGE_QUANTILES of `levels`, widened to levels of the grid."""
    grid = np.sort(DEGRADATIONS[name].grid)
    low, high = np.quantile(levels, RANGE_QUANTILES).round(6)
    bounds = grid[grid <= low].max(initial=grid[0]), grid[grid >= high].min(initial=grid[-1])
    if low > grid[-1]:  # no range has a level there
        bounds = (round(float(np.median(levels)), 1),) * 2
    return StepSpec(name, "..".join(f"{bound:g}" for bound in dict.fromkeys(bounds)))


def format_covering_flags(levels: pd.DataFrame, reference_sizes: np.ndarray) -> str | None:
    """Return the flags whose mixture covers `levels`, for images of `reference_sizes`, or None if clean.

    It has one chain for each frequent combination of steps, weighted by its percentage of the images.
    """
    long_side = round(levels[list(SIZE_COLUMNS)].max(axis=1).median())
    ratio = long_side / np.median(reference_sizes.max(axis=1))
    prefix = (StepSpec("max-side", str(long_side)),) if ratio < 1 / MIN_SIZE_RATIO else ()
    if ratio > MIN_SIZE_RATIO:
        levels = levels.assign(blur=levels["blur"] / ratio, noise=levels["noise"] / ratio)
    chains = []
    for is_present, rows in levels.groupby([levels[name].notna() for name in STEP_NAMES]):
        names = [name for name, present in zip(STEP_NAMES, is_present, strict=True) if present]
        steps = (*prefix, *(_format_range(name, rows[name]) for name in names))
        if steps and len(rows) >= MIN_CHAIN_FRACTION * len(levels):
            chains.append(ChainSpec(steps, float(round(100 * len(rows) / len(levels)))))
    if not chains:
        return None
    chains.sort(key=lambda chain: -chain.weight)
    text = ",".join(map(str, chains if len(chains) > 1 else [ChainSpec(chains[0].steps)]))
    return f"--degradation {text}" + ("" if prefix else " --degrade_at native")
