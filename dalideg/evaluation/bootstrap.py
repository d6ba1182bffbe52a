"""Score tasks whose main metric is not a mean over images, with intervals from a bootstrap over images."""

from abc import abstractmethod

import numpy as np
from scipy import stats

from dalideg.evaluation.partial import Scores
from dalideg.evaluation.scoring import Scorer
from dalideg.kernels import rng

RESAMPLE_COUNT = 200  # enough for a standard error within 5%
_RNG_EPOCH = 2  # the selection of `limit` uses 0 and 1


def sample_bootstrap_weights(image_count: int) -> np.ndarray:
    """Return (images, 1 + resamples) counts: ones, and then each image's multiplicity in each resample.

    They depend only on `image_count`, so that the sweeps of different models are paired.
    """
    weights = np.ones((image_count, 1 + RESAMPLE_COUNT), np.float32)
    for index in range(1, 1 + RESAMPLE_COUNT):
        draws = rng.sample_uniform(np.array([index]), image_count, 0, rng.SHUFFLE, _RNG_EPOCH)[0]
        weights[:, index] = np.bincount((draws * image_count).astype(int), minlength=image_count)
    return weights


def get_record_name(model_index: int, step_index: int | str) -> str:
    """Return the key in `Scores.records` of one model's table at one step."""
    return f"model{model_index}.{step_index}"


def average_defined(values: np.ndarray) -> np.ndarray:
    """Return the mean over the first axis without the NaNs, or NaN if there are only NaNs."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 0) / np.isfinite(values).sum(0)


class BootstrapScorer(Scorer):
    metrics = ()

    def __init__(self) -> None:
        self.bootstrap_scores: dict[int, np.ndarray] = {}  # by model: (steps, 1 + resamples) main scores

    @abstractmethod
    def compute_step_metrics(
        self, model_index: int, step_index: int, scores: Scores, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return one step's metrics. The first has a value for each column of `weights`, the others one."""

    def compute_dataset_metrics(self, model_index: int, scores: Scores) -> dict[str, np.ndarray]:
        image_count = len(scores.ids)
        weights = sample_bootstrap_weights(image_count)
        rows = [
            self.compute_step_metrics(model_index, index, scores, weights)
            for index in range(len(self.plan.steps))
        ]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        main_metric = next(iter(columns))
        resampled = columns.pop(main_metric)
        main_scores = resampled[:, 0]
        # A resample may have no positive, and so no score.
        resampled = np.where(np.isnan(resampled), main_scores[:, None], resampled)
        self.bootstrap_scores[model_index] = resampled
        half_widths = np.ones(len(rows))
        if image_count > 1:
            half_widths = stats.t.ppf(0.975, image_count - 1) * resampled[:, 1:].std(1, ddof=1)
        return {
            main_metric: main_scores,
            **columns,
            f"{main_metric}_low": (main_scores - half_widths).clip(0, 1),
            f"{main_metric}_high": (main_scores + half_widths).clip(0, 1),
        }
