"""Robustness thresholds, with their uncertainty, and the degradation that a model fails under."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dalideg.degradations.syntax import REPLAY_UNIT
from dalideg.evaluation.plots import format_level, get_metric_label, is_fraction
from dalideg.report.markup import Answer
from dalideg.report.series import Section, Series
from dalideg.report.statistics import compute_paired_difference, format_score

RETAINED_SCORE_FRACTION = 0.9
MAX_THRESHOLDS_SHOWN = 4
MIN_CLEAN_SCORE = 0.01  # of a fraction that has no chance level, such as mAP


class Threshold(NamedTuple):
    """Counts of levels, from the mildest, at which a series keeps RETAINED_SCORE_FRACTION of its score."""

    estimate: int
    low: int  # by the lower ends of the 95% intervals
    high: int


def _get_mean_score(series: Series, level: float | None, metric: str) -> float:
    return float(series.compute_seed_means([level], metric).mean())


def is_at_chance(series: Series, metric: str) -> bool:
    """Return whether the clean score is so low that guessing would keep RETAINED_SCORE_FRACTION of it."""
    results, is_correct = series.runs[0].sweep.per_image, series.compute_image_means([None])
    if metric == "top1" and results and is_correct is not None:
        _, classes, counts = np.unique(results.labels, return_inverse=True, return_counts=True)
        if len(counts) > 1:
            # The balanced accuracy of any guess is 1 / class count, however imbalanced the classes are.
            weights, chance = 1 / (len(counts) * counts[classes]), 1 / len(counts)
            margin = 1.645 * np.sqrt(chance * (1 - chance) * np.square(weights).sum())
            return bool(
                is_correct.mean(0) @ weights <= max(chance + margin, chance / RETAINED_SCORE_FRACTION)
            )
    return _get_mean_score(series, None, metric) <= MIN_CLEAN_SCORE * is_fraction(metric)


def _compute_margin(series: Series, level: float, metric: str, fraction: float) -> tuple[float, float, float]:
    """Return the score at `level` minus `fraction` of the clean score, and its 95% interval."""
    mean = _get_mean_score(series, level, metric) - fraction * _get_mean_score(series, None, metric)
    degraded, clean = series.compute_image_means([level]), series.compute_image_means([None])
    results = series.runs[0].sweep.per_image
    if degraded is None or clean is None or results is None:
        return mean, mean, mean
    _, low, high = compute_paired_difference(degraded - fraction * clean, np.zeros_like(clean[:1]))
    half_width = (high - low) / 2 if np.isfinite(high) else 0
    if is_fraction(metric):  # n images that all agree still allow a rate of 3 / n
        half_width = max(half_width, 3 / len(results.ids))
    return mean, mean - half_width, mean + half_width


def compute_threshold(series: Series, metric: str) -> Threshold | None:
    """Return the series' robustness threshold, or None if it is at chance."""
    if is_at_chance(series, metric):
        return None
    margins = [_compute_margin(series, level, metric, RETAINED_SCORE_FRACTION) for level in series.levels]
    is_retained = np.reshape(margins, (-1, 3)) >= -1e-12  # a score of exactly that fraction is retained
    return Threshold(*np.logical_and.accumulate(is_retained).sum(axis=0).tolist())


def compute_retained_fraction(series: Series, metric: str) -> float:
    """Return the mean degraded score divided by the clean score."""
    degraded_score = series.compute_seed_means(list(series.levels), metric).mean()
    return float(degraded_score / max(_get_mean_score(series, None, metric), 1e-12))


def _format_threshold(series: Series, section: Section, threshold: Threshold) -> str:
    levels = series.levels
    if section.scale.unit == REPLAY_UNIT:
        outcome = "holds" if threshold.low else "possibly holds" if threshold.high else "fails"
        return f"{outcome} under {section.title}"
    name = f"{section.title} {section.scale.unit}"
    if not threshold.high:
        return f"not even {name} {levels[0]:g}, the mildest swept"
    text = f"{name} {levels[threshold.high - 1]:g}"
    if not threshold.low:
        text = f"undecided, at best {text}"
    elif threshold.low < threshold.high:
        text = f"{name} {levels[threshold.low - 1]:g}, possibly {levels[threshold.high - 1]:g}"
    return text + ", the worst swept" * (threshold.high == len(levels))


def _describe_thresholds(curves: Sequence[tuple[Series, Section]], metric: str) -> Answer:
    texts = [
        _format_threshold(series, section, threshold)
        for series, section in curves[:MAX_THRESHOLDS_SHOWN]
        if (threshold := compute_threshold(series, metric))
    ]
    reason = f"The criterion is {RETAINED_SCORE_FRACTION:.0%} of its clean {get_metric_label(metric)}"
    has_intervals = curves[0][0].compute_image_means([None]) is not None
    reason += (
        ", by the 95% interval." if has_intervals else ". This score has no interval, so that is uncertain."
    )
    if any("possibly" in text or "undecided" in text for text in texts):
        reason += " More images are needed to decide some levels."
    if len(curves) > MAX_THRESHOLDS_SHOWN:
        reason += f" These are the weakest {MAX_THRESHOLDS_SHOWN} of {len(curves)}."
    return Answer("Robustness threshold", "; ".join(texts), reason)


def _find_lowest_level(series: Series, metric: str) -> float:
    """Return the level with the lowest score, or the most severe of several."""
    return min(reversed(series.levels), key=lambda level: _get_mean_score(series, level, metric))


def _is_broken(series: Series, metric: str) -> bool:
    """Return whether the lowest score is below the retained fraction, and significantly below clean."""
    level = _find_lowest_level(series, metric)
    is_low = _compute_margin(series, level, metric, RETAINED_SCORE_FRACTION)[0] < 0
    return is_low and _compute_margin(series, level, metric, 1)[2] < 0


def _describe_worst_degradation(curves: Sequence[tuple[Series, Section]], metric: str) -> Answer:
    broken = [(series, section) for series, section in curves if _is_broken(series, metric)]
    series, section = (broken or curves)[0]
    level = _find_lowest_level(series, metric)
    condition = (
        "Under" if section.scale.unit == REPLAY_UNIT else f"At {format_level(section.scale, level)} of"
    )
    reason = (
        f"{condition} {section.title}, its {get_metric_label(metric)} is "
        f"{format_score(_get_mean_score(series, level, metric), metric)}"
    )
    if metric == "top1" and series.has_metric("confidence"):
        confidence = _get_mean_score(series, level, "confidence")
        if not np.isnan(confidence):  # the level may have been swept before that was recorded
            reason += f", at a mean confidence of {confidence:.0%}"
    if len(series.levels) > 1 or len(curves) > 1:
        retained_fraction = compute_retained_fraction(series, metric)
        reason += f". Over the levels swept it keeps {retained_fraction:.0%} of its clean score"
        reason += ", the least of any" * (len(curves) > 1 and series is curves[0][0])
    if not broken:
        reason += f". No level shows a loss of {1 - RETAINED_SCORE_FRACTION:.0%} beyond sampling error"
    return Answer(
        "What breaks it", section.title if broken else "Nothing that these images show", f"{reason}."
    )


def describe_robustness(curves: Sequence[tuple[Series, Section]]) -> list[Answer]:
    """Return the verdict on one model, given its series under each degradation, weakest first."""
    series, section = curves[0]
    metric = section.metric
    if is_at_chance(series, metric):
        clean_score = format_score(_get_mean_score(series, None, metric), metric)
        reason = (
            f"Its clean {get_metric_label(metric)} of {clean_score} is too near to that of guessing on these "
            "images, so a flat curve would not show robustness."
        )
        return [Answer("Robustness threshold", "None: the model is at chance", reason, is_warning=True)]
    return [_describe_thresholds(curves, metric), _describe_worst_degradation(curves, metric)]
