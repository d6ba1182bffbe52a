"""Recompute in 32 bits each fp16 prediction whose outcome could depend on the rounding.

A row is one image at one step, numbered step * image_count + image. Each group of images measures its own
error bound, so its scores do not depend on the other groups.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from dalideg.evaluation.plan import SweepPlan
from dalideg.tasks.classify.failures import find_first_failures

TOP_K = (1, 3, 5)
CHECKED_FRACTION = 0.01  # of the rows are recomputed whatever their margin, to measure the error
MIN_CHECKED_COUNT = 128
SAFETY_FACTOR = 2  # the bound over the largest measured error
MAX_AMBIGUOUS_FRACTION = 0.5  # beyond it, fp16 saves too little
LOSS_TOLERANCE = 0.02  # of the mean absolute error of the checked rows' losses


class Decisions(NamedTuple):
    """What the check needs of each row's fp16 logits."""

    margins: torch.Tensor  # the least change of a logit difference that alters an outcome; 0 if not finite
    classes: torch.Tensor  # (rows, classes): those that decide the outcomes
    logits: torch.Tensor  # of those classes

    @classmethod
    def from_logits(
        cls, logits: torch.Tensor, labels: torch.Tensor | None, clean_predictions: torch.Tensor
    ) -> "Decisions":
        """Take top-k and agreement as the outcomes. Without `labels`, the outcome is the prediction."""
        top_logits, top_classes = logits.topk(min(TOP_K[-1] + 1, logits.shape[1]))

        def compute_margins(classes: torch.Tensor, k: int) -> torch.Tensor:
            """Return how far the logits of `classes` are from entering or leaving the top `k`."""
            selected = logits.gather(1, classes[:, None])[:, 0]
            return torch.maximum(selected - top_logits[:, k], top_logits[:, k - 1] - selected)

        if labels is None:
            margins, labels = [compute_margins(top_classes[:, 0], 1)], clean_predictions
        else:
            margins = [compute_margins(labels, k) for k in TOP_K if k < logits.shape[1]]
            margins.append(compute_margins(clean_predictions, 1))
        classes = torch.cat([top_classes, labels[:, None], clean_predictions[:, None]], 1)
        least_margins = torch.stack(margins).amin(0).masked_fill(~logits.isfinite().all(1), 0)
        return cls(least_margins, classes, logits.gather(1, classes))

    def measure_errors(self, rows: torch.Tensor, exact_logits: torch.Tensor) -> torch.Tensor:
        """Return the largest error of a difference between two logits, for each of `rows`."""
        errors = self.logits[rows] - exact_logits.gather(1, self.classes[rows])
        return errors.amax(1) - errors.amin(1)


class RecomputedRows(NamedTuple):
    logit_errors: np.ndarray
    loss_errors: np.ndarray
    is_correct: np.ndarray  # (steps, images): the current main score of every row


class RecomputationSummary(NamedTuple):
    row_count: int
    recomputed_count: int
    error_bound: float
    fallback_reason: str | None  # why every row was recomputed


def recompute_ambiguous_rows(
    margins: np.ndarray,
    plan: SweepPlan,
    recompute: Callable[[np.ndarray], RecomputedRows],
    generator: np.random.Generator,
) -> RecomputationSummary:
    """Call `recompute` on the rows whose `margins` are within the error bound, and on those of failures.csv.

    `margins` has shape (steps, images). The first step is already in 32 bits. Every recomputed row is another
    measurement of the error, so the bound can grow, and the selection repeats until it adds no row.
    """
    image_count = margins.shape[1]
    is_fp16 = np.arange(margins.size) >= image_count
    row_count = int(is_fp16.sum())
    checked_count = min(max(round(CHECKED_FRACTION * row_count), MIN_CHECKED_COUNT), row_count)
    result = recompute(
        rows := np.sort(image_count + generator.choice(row_count, checked_count, replace=False))
    )
    loss_errors = np.abs(result.loss_errors[np.isfinite(result.loss_errors)])
    loss_error = loss_errors.sum() / max(len(loss_errors), 1)
    reason = f"fp16 changes its loss by {loss_error:.2g} on average" if loss_error > LOSS_TOLERANCE else None
    bound = 0.0
    while True:
        is_fp16[rows] = False
        errors = result.logit_errors
        bound = max(bound, SAFETY_FACTOR * float(errors.max(initial=0, where=np.isfinite(errors))))
        is_selected = margins <= bound
        if (fraction := is_selected[1:].mean()) > MAX_AMBIGUOUS_FRACTION:
            reason = f"fp16 overflows, or cannot decide the outcome, in {fraction:.0%} of its predictions"
        for name in plan.scales:
            is_selected[find_first_failures(plan, name, result.is_correct)] = True
        rows = np.flatnonzero(is_fp16 & (is_selected.ravel() | bool(reason)))
        if not len(rows):
            return RecomputationSummary(row_count, row_count - int(is_fp16.sum()), bound, reason)
        result = recompute(rows)
