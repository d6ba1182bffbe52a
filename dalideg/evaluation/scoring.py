"""The scoring loop: collect per-image scores from a task's `Scorer`, and aggregate them into tables."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd

from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.base.progress import track_progress
from dalideg.data.split import Split
from dalideg.evaluation.partial import PartialResults, Scores
from dalideg.evaluation.plan import SweepPlan
from dalideg.evaluation.samples import Samples
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import Sweep

_RUNTIME_HINT = "Use --limit for fewer images, or --levels for fewer levels"


class Scorer(ABC):
    """Scores one or more models, identified by `model_index`, at each step of `plan`."""

    samples: Samples
    plan: SweepPlan
    metrics: tuple[str, ...]  # averaged over images; the main metric is first
    can_resume = True
    bad_files: dict[str, str]

    @abstractmethod
    def score_groups(
        self, groups: Iterable[np.ndarray], advance: Callable[[int], None]
    ) -> Generator[Scores, None, None]:
        """Yield the scores of each group of ids. Call `advance` with each count of scored (image, step)s."""

    @abstractmethod
    def get_sweep_metadata(self, model_index: int) -> dict[str, Any]:
        """Return sweep.json's `preprocessing`, and any other setting that the scores depend on."""

    @abstractmethod
    def summarize_preprocessing(self, model_index: int) -> str:
        """Return a human-readable description of the model's preprocessing."""

    def get_group_size(self, shard_size: int) -> int:
        """Return the number of images between checkpoints, for `shard_size` images on each rank."""
        return min(shard_size // 64 + 1, 64)

    def compute_fingerprint(self, split: Split) -> str:
        return split.fingerprint()

    def compute_dataset_metrics(self, model_index: int, scores: Scores) -> dict[str, np.ndarray]:
        """Return the metrics that are not means over images, with one value per step."""
        return {}

    def get_predictions(self, model_index: int, scores: Scores) -> np.ndarray | None:
        """Return (steps, images) predicted outputs, if the main score is agreement."""
        return None

    def add_confidence_intervals(self, table: pd.DataFrame) -> pd.DataFrame:
        return table

    def validation_error(self, model_index: int, table: pd.DataFrame) -> str | None:
        """Return the reason why these scores must not be saved, or None if they are valid."""
        return None

    def save_artifacts(  # noqa: B027
        self, model_index: int, directory: OutputDirectory, saved: Sweep, scores: Scores
    ) -> None:
        """Write task-specific files, such as example images for the report."""


def run_scoring_loop(
    scorer: Scorer, ids: np.ndarray, ranks: DistributedContext, partial: PartialResults
) -> tuple[Scores, list[pd.DataFrame]]:
    """Score the samples `ids`, resuming from `partial`. Return the scores and one table per model.

    In each round every rank scores one group, so the results keep the order of a single process.
    """
    partial.completed_count, partial.parts = ranks.run_on_main(
        lambda: (partial.completed_count, partial.parts)
    )
    if partial.completed_count:
        ranks.log(f"Resuming an interrupted sweep from image {partial.completed_count:,} of {len(ids):,}")
    # The batch size depends on the hardware, which may differ between ranks.
    group_size = ranks.run_on_main(lambda: scorer.get_group_size(-(-len(ids) // ranks.world_size)))
    round_starts = range(partial.completed_count, len(ids), ranks.world_size * group_size)
    groups = (ids[start + ranks.rank * group_size :][:group_size] for start in round_starts)
    with (
        track_progress(
            "Sweeping", (len(ids) - partial.completed_count) * len(scorer.plan.steps), advice=_RUNTIME_HINT
        ) as advance,
        closing(
            scorer.score_groups(groups, lambda increment: advance(increment * ranks.world_size))
        ) as parts,
    ):
        for start, part in zip(round_starts, parts, strict=True):
            completed_count = min(start + round_starts.step, len(ids))
            partial.add(
                completed_count,
                Scores.concatenate(ranks.all_gather(part)),
                ranks.all_gather_dicts(dict(scorer.bad_files)),
            )
    scores = Scores.concatenate(partial.parts)
    image_count = len(scores.ids)
    scorer.samples.split.check_has_valid_images(image_count)
    tables = []
    for model_index, totals in enumerate(scores.totals):
        means = dict(zip(scorer.metrics, totals.T / image_count, strict=True))
        _check_finite_losses(scorer.plan, means.get("loss"))
        columns = means | scorer.compute_dataset_metrics(model_index, scores)
        tables.append(scorer.add_confidence_intervals(_build_table(scorer.plan, columns, image_count)))
    return scores, tables


def _check_finite_losses(plan: SweepPlan, losses: np.ndarray | None) -> None:
    for step, loss in zip(plan.steps, [] if losses is None else losses, strict=False):
        if not np.isfinite(loss):
            step_description = f"{step.name} level {step.levels[0]:g}" if step.levels else "clean images"
            raise InputError(
                f"the model's outputs are not finite on {step_description}, so no score is defined; "
                "if it ran in 16 bits, try --precision 32"
            )


def _build_table(plan: SweepPlan, columns: dict[str, np.ndarray], image_count: int) -> pd.DataFrame:
    steps = plan.steps
    means = np.column_stack(list(columns.values()))
    level_columns = ["level", "level2"][: max(1, *(len(step.levels) for step in steps))]
    rows = []
    for name in plan.scales:
        step_indices = [0, *(index for index, step in enumerate(steps) if step.name == name)]
        for step_number, index in enumerate(step_indices):
            rows.append(
                (
                    name,
                    step_number,
                    *(steps[index].levels or [np.nan] * len(level_columns)),
                    image_count,
                    *means[index],
                )
            )
    return pd.DataFrame(rows, columns=["degradation", "step", *level_columns, "n", *columns])
