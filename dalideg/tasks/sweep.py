"""`sweep`: a model's scores at each level of one or more degradations. `dalideg eval` calls the same."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import nn

from dalideg.base.devices import resolve_device
from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.base.files import encode_bad_files_csv
from dalideg.base.precision import resolve_sweep_precision
from dalideg.base.settings import flatten_settings, get_flat_defaults, unflatten_settings
from dalideg.degradations.syntax import split_mixture
from dalideg.evaluation import saving
from dalideg.evaluation.cost import add_model_cost
from dalideg.evaluation.inference import InferenceContext, inference_context
from dalideg.evaluation.partial import PartialResults, Scores
from dalideg.evaluation.samples import sample_stratified_ids
from dalideg.evaluation.scoring import Scorer, run_scoring_loop
from dalideg.evaluation.settings import SweepSettings, apply_run_defaults
from dalideg.models.outputs import to_module
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.run_directory import read_settings
from dalideg.runs.sweep_metadata import SweepMetadata
from dalideg.runs.sweep_writing import read_compatible_sweep, remove_report
from dalideg.runs.sweeps import SWEEP_BAD_FILES_CSV, Sweep
from dalideg.tasks import TASKS
from dalideg.tasks.model_setup import apply_task_defaults, list_data_classes, resolve_task, set_up_models
from dalideg.tasks.task import Task

logger = logging.getLogger("dalideg")


class SweepResult(NamedTuple):
    label: str
    table: pd.DataFrame
    saved: Sweep | None = None  # the stored sweep, after merging
    validation_error: str | None = None  # why it was not saved


def sweep(
    model: Callable[..., Any],
    data: Any,
    degradation: str | Sequence[str] = "jpeg",
    levels: Iterable[float] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Score a model on clean images and at each level of one or more degradations.

    The model's mode, device, weights and statistics are restored afterward.

    Args:
        model: A module, or a function of a batch of images.
        data: A dataset name, a path, arrays or a Dataset.
        degradation: One or more degradations or chains.
        levels: The levels of a single degradation. Default: its grid.
        **options: The flags of `dalideg eval`, such as `split`, `limit` and `out`. `mean` and `std`, for
            pixels scaled to 0..1, are required unless the model declares its preprocessing, as pretrained
            timm models and the results of `load_model` do.

    Returns:
        The rows of `curve.csv`.
    """
    module = to_module(model)
    names = split_mixture(degradation)
    if not names:
        raise InputError(f"degradation must name at least one degradation; got {degradation!r}")
    settings = unflatten_settings(SweepSettings, {"degradation": names, "levels": levels, **options})
    ranks = DistributedContext(resolve_device(settings.device))
    (result,) = sweep_models(
        {getattr(model, "__name__", type(model).__name__): module}, data, settings, ranks, logger.info
    )
    if result.validation_error:
        raise InputError(result.validation_error)
    return result.table


def check_sweep_settings(task: type[Task], settings: SweepSettings) -> None:
    """Raise InputError if a setting that is specific to another task differs from its default."""
    values = flatten_settings(settings)
    defaults = get_flat_defaults(SweepSettings)
    for other_task in TASKS.values():
        for name in sorted(set(other_task.specific_sweep_settings) - set(task.specific_sweep_settings)):
            if values[name] is not defaults[name] and (
                name == "metric" or not np.array_equal(values[name], defaults[name])
            ):
                raise InputError(
                    f"{name} is for models that {other_task.name}; this model's task is {task.name}"
                )


@dataclass
class SweepSession:
    """The context of a sweep, and the locked directories in which rank 0 saves their results."""

    task: type[Task]
    models: Mapping[str, nn.Module]  # by label; with a prompt, the zero-shot classifiers
    settings: SweepSettings  # with the run's defaults
    inference: InferenceContext
    ranks: DistributedContext
    out: OutputDirectory | None  # None if this process saves nothing
    directories: list[OutputDirectory]  # one for each model
    partials: list[PartialResults] = field(default_factory=list)

    def score_samples(
        self, scorer: Scorer, ids: np.ndarray, resume_key: Any
    ) -> tuple[Scores, list[pd.DataFrame]]:
        """Score the samples `ids`, resuming a stopped sweep that had the same `resume_key`."""
        partial = (
            PartialResults.from_directory(self.out.path, resume_key)
            if self.out and scorer.can_resume
            else PartialResults()
        )
        self.partials.append(partial)
        scores, tables = run_scoring_loop(scorer, ids, self.ranks, partial)
        for table in tables:
            table.attrs["bad_files"] = partial.bad_files
        return scores, tables


@contextmanager
def open_sweep(
    models: Mapping[str, nn.Module],
    data: Any,
    settings: SweepSettings,
    ranks: DistributedContext,
    classes: Sequence[str] = (),
) -> Iterator[SweepSession]:
    """Set up models of one task for inference. On success, list bad files and delete partial results.

    `classes` are those of `data`, for a prompt. By default they are read from it.
    """
    first_model = next(iter(models.values()))
    run = saving.get_run_directory(first_model)
    task = resolve_task(models, data, settings)
    check_sweep_settings(task, settings)
    train_settings = read_settings(run) if run else None
    out = (
        saving.open_output_directory(
            settings.out, run, data, apply_run_defaults(settings, train_settings).samples.data_root
        )
        if settings.out and ranks.is_main_process
        else None
    )
    directories = saving.get_model_directories(list(models), out) if out else []
    with inference_context(
        models.values(), ranks.device, resolve_sweep_precision(settings.precision)
    ) as inference:
        models = ranks.run_main_first(
            lambda: set_up_models(
                task, models, lambda: classes or list_data_classes(task, data, settings), settings, inference
            )
        )
        settings = apply_run_defaults(apply_task_defaults(task, first_model, data, settings), train_settings)
        session = SweepSession(task, models, settings, inference, ranks, out, directories)
        yield session
        bad_files = {path: error for partial in session.partials for path, error in partial.bad_files.items()}
        if out and bad_files:
            out.write(SWEEP_BAD_FILES_CSV, encode_bad_files_csv(bad_files))
        if out and not settings.pictures:
            for directory in (out, *directories):
                remove_report(directory)  # an earlier page may show the images
        for partial in session.partials:
            partial.discard()


def sweep_models(
    models: Mapping[str, nn.Module],
    data: Any,
    settings: SweepSettings,
    ranks: DistributedContext,
    log: Callable[[str], None],
) -> list[SweepResult]:
    """Sweep models of one task, by label. With `settings.out`, rank 0 saves their results there."""
    with open_sweep(models, data, settings, ranks) as session:
        models, settings, inference = session.models, session.settings, session.inference
        scorer = ranks.run_main_first(
            lambda: session.task.build_scorer(list(models.values()), data, settings, inference)
        )
        ids = sample_stratified_ids(scorer.samples.split, settings.samples.limit, int(settings.samples.seed))
        log(_describe_sweep(scorer, list(models), ids, settings))
        if not session.out:
            return [
                SweepResult(*pair)
                for pair in zip(models, session.score_samples(scorer, ids, None)[1], strict=True)
            ]

        image_metadata = saving.describe_images(scorer, ids)
        metadata_list = [
            SweepMetadata.from_dict(
                saving.describe_model(label, model, data, settings, inference)
                | image_metadata
                | scorer.get_sweep_metadata(index)
            )
            for index, (label, model) in enumerate(models.items())
        ]
        inference.cleanup.enter_context(session.out.lock())
        for directory, metadata in zip(session.directories, metadata_list, strict=True):
            read_compatible_sweep(directory, metadata, scorer.plan.scales)
        scores, tables = session.score_samples(
            scorer, ids, [[metadata.to_dict() for metadata in metadata_list], scorer.plan.to_config()]
        )
        results = []
        for index, (label, table) in enumerate(zip(models, tables, strict=True)):
            if validation_error := scorer.validation_error(index, table):
                results.append(SweepResult(label, table, validation_error=f"{label} {validation_error}"))
                continue
            metadata = add_model_cost(metadata_list[index], models[label], inference.device)
            saved = saving.save_sweep(
                session.directories[index], label, metadata, table, scorer, index, scores
            )
            results.append(SweepResult(label, table, saved))
    return results


def _describe_sweep(scorer: Scorer, labels: list[str], ids: np.ndarray, settings: SweepSettings) -> str:
    samples = scorer.samples
    sampling_text = (
        f", a stratified sample of {len(samples.split):,}" if len(ids) < len(samples.split) else ""
    )
    degraded_size = f"{settings.degradation.degrade_at} size"
    if settings.degradation.degrade_at == "resized" and scorer.plan.changes_size:
        degraded_size += " (native for a chain that changes it)"
    lines = [samples.summary] if samples.summary else []
    lines += [f"{label}: {scorer.summarize_preprocessing(index)}" for index, label in enumerate(labels)]
    lines.append(
        f"Sweeping {len(ids):,} images (split: {samples.split.name}){sampling_text}, clean and at "
        f"{len(scorer.plan.steps) - 1:,} levels, degraded at their {degraded_size}: "
        f"{len(ids) * len(scorer.plan.steps) * len(labels):,} passes in all"
    )
    return "\n".join(lines)
