"""`dalideg eval` on the released files of CIFAR-10-C, CIFAR-100-C or ImageNet-C."""

from dataclasses import replace
from typing import Any

import pandas as pd

from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.base.files import encode_dataframe_csv, encode_json
from dalideg.commands.eval.flags import EvalSettings
from dalideg.commands.eval.models import load_models
from dalideg.commands.eval.tables import print_errors
from dalideg.evaluation import saving
from dalideg.evaluation.plan import SweepPlan
from dalideg.evaluation.samples import Samples, sample_stratified_ids
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.settings import TrainSettings
from dalideg.runs.sweeps import CORRUPTION_SUMMARY_FILE, CORRUPTIONS_FILE, SWEEP_BAD_FILES_CSV
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.classify.corruptions import CorruptionBenchmark
from dalideg.tasks.classify.mce import build_error_table
from dalideg.tasks.classify.scorer import ClassifierScorer
from dalideg.tasks.classify.sweep_setup import resolve_metadata
from dalideg.tasks.multilabel.task import MultiLabel
from dalideg.tasks.sweep import open_sweep

_RELEASE_IMAGE_COUNTS = {True: 50_000, False: 10_000}  # per severity, keyed by is_imagenet


def score_benchmark(
    benchmark: CorruptionBenchmark,
    data: str,
    eval_settings: EvalSettings,
    train_settings: TrainSettings | None,
    ranks: DistributedContext,
) -> None:
    """Score the models on every corruption and severity of `benchmark`, and save their error tables."""
    level_settings = eval_settings.sweep.degradation
    if (
        level_settings.name
        or level_settings.levels
        or level_settings.grid
        or eval_settings.sweep.classifier.features
        or eval_settings.sweep.samples.split
    ):
        raise InputError(
            f"{data} is already corrupted, so --degradation, --levels, --grid, --features and --split "
            "do not apply"
        )
    first_split = next(iter(benchmark.sets.values()))()
    # Tiny ImageNet-C and others have the same layout, but AlexNet's reference errors do not apply.
    is_imagenet = benchmark.has_class_directories and next(first_split.sizes(), None) in (
        (224, 224),
        (299, 299),
    )
    models_by_label = ranks.run_main_first(
        lambda: load_models(eval_settings, lambda: len(first_split.classes))
    )
    plan = SweepPlan.clean_only("corrupted")
    tables_by_model: list[list[pd.DataFrame]] = [[] for _ in models_by_label]
    validation_errors = []
    with open_sweep(models_by_label, data, eval_settings.sweep, ranks, first_split.classes) as session:
        if not issubclass(session.task, ClassifierTask) or issubclass(session.task, MultiLabel):
            raise InputError(f"{data} is a classification benchmark; the model's task is {session.task.name}")
        models = list(session.models.values())
        settings, context = session.settings, session.inference
        metadata_list = resolve_metadata(models, first_split, settings)
        if benchmark.has_class_directories:  # these files are already resized and cropped
            metadata_list = [
                replace(metadata, crop="none", crop_pct=1.0, processor=None) for metadata in metadata_list
            ]
        for directory in session.directories:
            if (directory / CORRUPTIONS_FILE).exists():
                raise InputError(f"{directory.path} already holds a {CORRUPTIONS_FILE}; choose another --out")
            directory.check_replaceable(CORRUPTION_SUMMARY_FILE, SWEEP_BAD_FILES_CSV)
        if session.out:
            context.cleanup.enter_context(session.out.lock())
        ranks.log(f"Data: {data}; {len(benchmark.sets)} corrupted sets of {len(first_split):,} images")
        descriptions = [
            saving.describe_model(*pair, data, settings, context) for pair in session.models.items()
        ]
        for (name, severity), load_split in benchmark.sets.items():
            split = load_split()
            ids = sample_stratified_ids(split, settings.samples.limit, settings.samples.seed)
            scorer = ClassifierScorer(models, metadata_list, Samples(split), plan, settings, context)
            descriptions = [
                description | scorer.get_sweep_metadata(index)
                for index, description in enumerate(descriptions)
            ]
            _, tables = session.score_samples(
                scorer, ids, [descriptions, name, severity, split.fingerprint(quick=True), len(ids)]
            )
            for model_tables, table in zip(tables_by_model, tables, strict=True):
                model_tables.append(table.assign(corruption=name, severity=severity))
        for index, label in enumerate(models_by_label):
            table = pd.concat(tables_by_model[index], ignore_index=True)
            if validation_error := scorer.validation_error(index, table):
                validation_errors.append(f"{label} {validation_error}")
            elif session.out:
                _save_error_table(
                    session.directories[index],
                    label,
                    {"data": data, **descriptions[index]},
                    table,
                    train_settings,
                    is_imagenet,
                )
    if validation_errors:
        raise InputError(validation_errors[0])


def _save_error_table(
    directory: OutputDirectory,
    label: str,
    description: dict[str, Any],
    table: pd.DataFrame,
    train_settings: TrainSettings | None,
    is_imagenet: bool,
) -> None:
    experiment = train_settings.get_experiment_settings() if train_settings else None
    error_table = build_error_table(
        table,
        experiment,
        is_imagenet,
        None,
        generated=False,
        images_in_release=_RELEASE_IMAGE_COUNTS[is_imagenet],
    )
    directory.write(CORRUPTION_SUMMARY_FILE, encode_json(error_table.summary | description))
    directory.write(CORRUPTIONS_FILE, encode_dataframe_csv(error_table.errors))
    print_errors(label, error_table)
    print(f"Saved {CORRUPTIONS_FILE} and {CORRUPTION_SUMMARY_FILE} in {directory.path}")
