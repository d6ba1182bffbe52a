"""Confidence intervals of differences, their formatting, and per-class scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from dalideg.evaluation.plots import format_number, get_metric_label, is_fraction
from dalideg.report.series import Series, Span


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    covers_seeds: bool  # true if each side has several seeds, or was not trained by dalideg

    @property
    def verdict(self) -> str:
        if not (self.low > 0 or self.high < 0):
            return "no clear difference"
        return ("better" if self.mean > 0 else "worse") + ("" if self.covers_seeds else ", for these weights")


def compute_paired_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of `first - second`, each (seeds, images), and its 95% confidence interval.

    The variance over paired images and each side's variance over seeds are summed, with Welch-Satterthwaite
    degrees of freedom.
    """
    by_image = first.mean(0) - second.mean(0)
    samples = [values for values in (by_image, first.mean(1), second.mean(1)) if len(values) > 1]
    variances = np.array([values.var(ddof=1) / len(values) for values in samples])
    mean = float(by_image.mean())
    total = variances.sum()
    if len(by_image) < 2 or total == 0:  # the variance cannot be estimated
        return (mean, mean, mean) if mean == 0 else (mean, -np.inf, np.inf)
    degrees_of_freedom = total**2 / sum(
        variance**2 / (len(values) - 1) for variance, values in zip(variances, samples, strict=True)
    )
    half_width = stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(total)
    return mean, mean - half_width, mean + half_width


def compare_series(first: Series, second: Series, span: Span) -> Difference | None:
    """Return the paired difference over `span`, or None if per-image scores are missing."""
    first_scores = first.compute_image_means(span)
    second_scores = second.compute_image_means(span)
    if first_scores is None or second_scores is None:
        return None
    covers_seeds = all(len(series.runs) > 1 or series.runs[0].training is None for series in (first, second))
    return Difference(*compute_paired_difference(first_scores, second_scores), covers_seeds)


def format_score(value: float, metric: str) -> str:
    """Format a score with its unit, for a sentence."""
    return format_number(value, metric) + ("%" if is_fraction(metric) else " dB" if metric == "psnr" else "")


def format_difference(difference: Sequence[float], metric: str) -> str:
    """Format the mean and the interval with which `difference` begins."""
    mean, low, high = (format_number(value, metric, "+") for value in difference[:3])
    return f"{mean} ({low} to {high})"


def get_difference_unit(metric: str) -> str:
    return "points" if is_fraction(metric) else "dB" if metric == "psnr" else get_metric_label(metric)


def compute_class_scores(series: Series, span: Span) -> list[tuple[str, int, float, float]]:
    """Return (name, image count, clean top-1, top-1 over `span`) per class, largest drop first."""
    clean = series.compute_image_means([None])
    degraded = series.compute_image_means(span)
    results = series.runs[0].sweep.per_image
    if clean is None or degraded is None or results is None or results.bootstrap:
        return []
    counts = np.bincount(results.labels)
    clean_scores, degraded_scores = (
        np.bincount(results.labels, values.mean(0)) / np.maximum(counts, 1) for values in (clean, degraded)
    )
    order = np.argsort(degraded_scores - clean_scores, kind="stable")
    return [
        (results.classes[label], int(counts[label]), clean_scores[label], degraded_scores[label])
        for label in order
        if counts[label]
    ]
