"""Paired tests of whether a sweep's scores have fallen from a baseline's."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

# One-sided. It applies once to all single-level tests, and once to all tests of means over levels.
FALSE_ALARM_RATE = 0.025


class Comparison(NamedTuple):
    status: str  # pass, fail or inconclusive
    low: float  # the ends of the mean change's interval
    high: float
    images_needed: int | None = None


def compare_changes(
    changes: np.ndarray, tolerance: float, test_count: int, margin: float = math.inf
) -> Comparison:
    """Judge each image's change in score, as one of `test_count` tests (Bonferroni).

    It fails if the interval is below -`tolerance`, and is inconclusive if it reaches below -`margin`.
    """
    mean = float(changes.mean())
    half_width = float(stats.t.ppf(1 - FALSE_ALARM_RATE / test_count, len(changes) - 1) * stats.sem(changes))
    low, high = mean - half_width, mean + half_width
    if high < -tolerance:
        return Comparison("fail", low, high)
    if low >= -margin:
        return Comparison("pass", low, high)
    distance = max(mean + margin, -tolerance - mean)  # to the bound that more images would clear first
    return Comparison("inconclusive", low, high, math.ceil(len(changes) * (half_width / distance) ** 2))
