"""Estimate the accuracy on unlabeled production images from a labeled replay of their levels."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


def compute_confidences(logits: np.ndarray) -> np.ndarray:
    """Return the probability of each row's predicted class."""
    return special.softmax(logits, axis=1).max(axis=1)


def estimate_accuracy(
    is_correct: np.ndarray, confidences: np.ndarray, production_confidences: np.ndarray, production_count: int
) -> Estimate:
    """Regress correctness on confidence over the replay, and average the fit over the production images.

    This corrects the replay's accuracy for production images that are easier or harder than the reference.
    The interval covers the choice of reference images, the outcomes of all `production_count` images, and
    the choice of those whose confidences were measured.
    """
    design, production_design = (
        np.column_stack([np.ones(len(values)), values, np.sqrt(values)])
        for values in (confidences.astype(float), production_confidences.astype(float))
    )
    # The ridge shrinks a slope that the replay does not determine, as when every confidence is 1.
    inverse = np.linalg.inv(design.T @ design + np.diag([0, 0.01, 0.01]))
    coefficients = inverse @ design.T @ is_correct
    # One pseudo-error keeps the interval open if every prediction is correct.
    variance = (np.square(is_correct - design @ coefficients).sum() + 1) / max(len(design) - 3, 1)
    fitted, center = production_design @ coefficients, production_design.mean(axis=0)
    half_width = stats.t.ppf(0.975, max(len(design) - 3, 1)) * np.sqrt(
        variance * (center @ inverse @ center + 1 / production_count)
        + fitted.var() * (1 / len(fitted) - 1 / production_count)
    )
    value = np.clip(fitted.mean(), 0, 1)
    return Estimate(*np.clip([value, value - half_width, value + half_width], 0, 1).tolist())


def estimate_cost(is_correct_without: np.ndarray, is_correct_with: np.ndarray) -> Estimate:
    """Return the accuracy that a degradation costs, from paired results without it and with it."""
    differences = is_correct_without.astype(float) - is_correct_with
    half_width = 1.96 * np.sqrt(np.square(differences - differences.mean()).sum() + 1) / len(differences)
    return Estimate(*(differences.mean() + half_width * np.array([0, -1, 1])).tolist())
