"""Scores of a ranking of images: average precision, and the true-positive rate at a false-positive rate."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from dalideg.base.errors import InputError, check_name, check_range
from dalideg.evaluation.task_settings import TaskSettings

DEFAULT_FALSE_POSITIVE_RATE = 0.01
_NEGATIVE_CLASS = re.compile(
    r"[\W\d_]*(real|nature|natural|authentic|genuine|original|human|live|clean|normal|negative|no[nt]?([\W_].*)?)",
    re.IGNORECASE,
)


def compute_average_precisions(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the uninterpolated average precision for each column of the (images, columns) `weights`.

    Tied scores share one threshold, as in scikit-learn. A column without a positive gives NaN.
    """
    thresholds = np.unique(-scores[is_positive])  # in ascending order, so the highest score is first
    threshold_indices = np.searchsorted(thresholds, -scores)  # the first threshold that each image passes

    def sum_by_threshold(is_selected: np.ndarray) -> np.ndarray:
        images = np.flatnonzero(is_selected)
        entries = np.ones(len(images), weights.dtype), (threshold_indices[images], images)
        return (sparse.csr_array(entries, (len(thresholds), len(scores))) @ weights).astype(float)

    positives = sum_by_threshold(is_positive)
    totals = sum_by_threshold(threshold_indices < len(thresholds))
    precisions = positives.cumsum(0) / np.maximum(totals.cumsum(0), 1)
    with np.errstate(invalid="ignore"):
        return (positives * precisions).sum(0) / positives.sum(0)


def compute_true_positive_rate(scores: np.ndarray, is_positive: np.ndarray, max_rate: float) -> float:
    """Return the highest true-positive rate with a false-positive rate of at most `max_rate`."""
    negatives = np.sort(scores[~is_positive])[::-1]
    allowed_count = int(max_rate * len(negatives) + 1e-9)
    threshold = negatives[allowed_count] if allowed_count < len(negatives) else -np.inf
    return float(np.mean(scores[is_positive] > threshold))


def select_positive_output(output_names: Sequence[str], positive_class: str | None) -> int:
    """Return the output to detect: `positive_class`, or else 1 unless only its name denotes a negative."""
    if positive_class is not None:
        check_name("positive_class", str(positive_class), output_names)
        return output_names.index(str(positive_class))
    is_negative = [bool(_NEGATIVE_CLASS.fullmatch(name)) for name in output_names]
    return 0 if is_negative == [False, True] else 1


def describe_binary_scoring(
    output_names: Sequence[str], has_both_classes: bool, settings: TaskSettings
) -> str:
    """Validate the settings for two classes. Return a clause that names the positive class, if it applies."""
    if has_both_classes and len(output_names) == 2:
        for rate in np.ravel(settings.false_positive_rate or ()):
            check_range("false_positive_rate", rate, 0, 1)
        name = output_names[select_positive_output(output_names, settings.positive_class)]
        return f"; the positive class is {name!a}"
    if settings.positive_class is not None or settings.false_positive_rate is not None:
        raise InputError(
            "positive_class and false_positive_rate need a model of two classes, and labeled images of both"
        )
    return ""


def compute_binary_metrics(
    margins: np.ndarray, labels: np.ndarray, output_names: Sequence[str], settings: TaskSettings
) -> dict[str, list[float]]:
    """Return the ranking scores of each step. `margins` is (steps, images): logit 1 minus logit 0."""
    positive_output = select_positive_output(output_names, settings.positive_class)
    step_scores = margins if positive_output else -margins
    is_positive = labels == positive_output
    weights = np.ones((len(labels), 1))
    rates = (
        DEFAULT_FALSE_POSITIVE_RATE if settings.false_positive_rate is None else settings.false_positive_rate
    )
    return {
        "average_precision": [
            compute_average_precisions(scores, is_positive, weights).item() for scores in step_scores
        ],
        **{
            f"tpr_at_fpr_{rate:g}": [
                compute_true_positive_rate(scores, is_positive, rate) for scores in step_scores
            ]
            for rate in np.ravel(rates).tolist()
        },
    }
