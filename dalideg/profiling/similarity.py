"""A classifier two-sample test: can a linear model tell the replay from the production images?"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

MIN_SAMPLE_COUNT = 20  # of each set
MAX_AUC = 0.75  # the sets differ if the AUC is significantly above this
_FOLD_COUNT = 5
_RIDGE = 0.1  # added to the variances of standardized features
_MAX_COMPONENTS = 32


@dataclass(frozen=True)
class Separability:
    auc: float  # 0.5 if the sets look alike, and 1 if they are disjoint
    is_different: bool


def project_onto_components(values: np.ndarray) -> np.ndarray:
    """Return the rows of `values` on their leading principal components."""
    centered = values - values.mean(axis=0)
    left, singular_values, _ = np.linalg.svd(centered, full_matrices=False)
    return (left * singular_values)[:, :_MAX_COMPONENTS]


def measure_separability(features: np.ndarray, is_production: np.ndarray) -> Separability | None:
    """Return the cross-validated AUC of a linear discriminant, or None with too few samples."""
    smaller_count = min(is_production.sum(), (~is_production).sum())
    if smaller_count < MIN_SAMPLE_COUNT:
        return None
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    folds = np.arange(len(features)) % _FOLD_COUNT
    scores = np.empty(len(features))
    for fold in range(_FOLD_COUNT):
        groups = [features[(folds != fold) & (is_production == value)] for value in (False, True)]
        means = np.array([group.mean(axis=0) for group in groups])
        covariance = np.atleast_2d(sum(np.cov(group.T) for group in groups) / 2)
        direction = np.linalg.solve(covariance + _RIDGE * np.eye(len(covariance)), means[1] - means[0])
        scores[folds == fold] = (features[folds == fold] - means.mean(axis=0)) @ direction
    statistic = stats.mannwhitneyu(scores[is_production], scores[~is_production]).statistic
    auc = float(statistic / (is_production.sum() * (~is_production).sum()))
    standard_error = np.sqrt(auc * (1 - auc) / smaller_count)  # an upper bound (Birnbaum and Klose 1957)
    return Separability(auc, bool(auc - 1.645 * standard_error > MAX_AUC))
