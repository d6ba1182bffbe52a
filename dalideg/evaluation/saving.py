"""Save a sweep's results, with the metadata of the model and images that produced them."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from dalideg.base.data_options import split_options
from dalideg.base.errors import InputError
from dalideg.base.files import encode_figure
from dalideg.data.readers import list_data_directories, resolve_data_name
from dalideg.degradations.user_code import digest_of_function, is_user_code
from dalideg.evaluation.bootstrap import BootstrapScorer
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.partial import Scores
from dalideg.evaluation.plots import plot_sweep, remove_directories
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.models.metadata import get_metadata
from dalideg.models.published import compute_weights_digest, has_published_weights
from dalideg.models.sources import spandrel_files
from dalideg.models.zero_shot import ZeroShotClassifier
from dalideg.runs import run_directory as runs
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweep_metadata import SweepMetadata
from dalideg.runs.sweep_writing import write_sweep
from dalideg.runs.sweeps import CLEAN_KEY, PLOT_FILE, ImageResults, Sweep, get_main_metric


def get_run_directory(model: nn.Module) -> Path | None:
    """Return the run directory that `load_model` loaded `model` from, or None."""
    directory = get_metadata(model).run_directory
    return Path(directory) if directory else None


def open_output_directory(
    out: str | os.PathLike[str], run_directory: Path | None, data: Any, data_root: Any
) -> OutputDirectory:
    """Return `out`, after checking that it is outside the data and is not the directory of another run."""
    input_directories = list_data_directories(data, data_root)
    if run_directory:
        data_settings = runs.read_settings(run_directory).data
        input_directories += list_data_directories(data_settings.name, data_settings.data_root)
    output_directory = OutputDirectory(Path(out), input_directories)
    if output_directory.is_owned(runs.CONFIG_FILE) and not (
        run_directory and output_directory.path.samefile(run_directory)
    ):
        raise InputError(f"{output_directory.path} holds another run; choose another --out")
    return output_directory


def _shorten_label(label: str) -> str:
    return remove_directories(label.removeprefix(spandrel_files.PREFIX))


def get_model_directories(labels: Sequence[str], out: OutputDirectory) -> list[OutputDirectory]:
    """Return `out` for a single model, or else one subdirectory per label."""
    if len(labels) == 1:
        return [out]
    names = [
        re.sub(r"[^\w.-]+", "_", _shorten_label(label).removeprefix("timm/")).strip("._")[-100:]
        for label in labels
    ]
    return [
        OutputDirectory(out / (f"{name}-{index}" if names.count(name) > 1 else name))
        for index, name in enumerate(names, 1)
    ]


def _needs_code_digest(model: nn.Module) -> bool:
    """Return whether the model could change with its name and its weights staying the same."""
    if any(is_user_code(type(module)) for module in model.modules()):
        return True
    if run_directory := get_run_directory(model):
        return bool(runs.list_code_files({"model": runs.read_settings(run_directory).model.name}))
    return not (type(model).__module__.startswith("timm.") and has_published_weights(model))


def describe_model(
    label: str, model: nn.Module, data: Any, settings: SweepSettings, context: InferenceContext
) -> dict[str, Any]:
    """Return the model and sweep settings that the scores depend on, as keys of sweep.json."""
    description: dict[str, Any] = {
        "model": {"name": label, "weights": compute_weights_digest(model)},
        "degrade_at": settings.degradation.degrade_at,
        "engine": settings.degradation.engine,
        "precision": context.precision,
        "seed": int(settings.samples.seed),
        "device": context.device.type,
        "data_name": Path(split_options(resolve_data_name(data))[0]).name
        if isinstance(data, str | os.PathLike)
        else "The data",
        "data_folders": list(map(str, list_data_directories(data, settings.samples.data_root))),
    }
    metadata = get_metadata(model)
    if run_directory := get_run_directory(model):
        train_settings = runs.read_settings(run_directory)
        checkpoint = str(metadata.checkpoint)
        with open(runs.find_weights_file(run_directory, checkpoint), "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        description["model"] = {"name": train_settings.model.name, "weights": digest}
        description["training"] = runs.get_stored_settings(train_settings)
        if checkpoint == "best":
            description["checkpoint"] = checkpoint
    if _needs_code_digest(model):
        description["model"]["code"] = digest_of_function([model, metadata.processor])
    if (model_device := getattr(model, "execution_device", context.device.type)) != context.device.type:
        description["model"]["device"] = model_device
    if isinstance(model, ZeroShotClassifier):
        description["prompt"] = settings.task.prompt
    if metadata.training_data:
        description["training_data"] = metadata.training_data
    return description


def describe_images(scorer: Scorer, ids: np.ndarray) -> dict[str, Any]:
    """Return the keys of sweep.json that identify the scored images."""
    split = scorer.samples.split
    data = {
        "split": split.name,
        "images": len(ids),
        "fingerprint": scorer.compute_fingerprint(split.take(split.name, ids)),
        **split.source.notes,
    }
    if len(ids) < len(split):
        data["stratified_sample_of"] = len(split)
    return {"data": data, "training_duplicates": scorer.samples.duplicate_count}


def save_sweep(
    output_directory: OutputDirectory,
    label: str,
    metadata: SweepMetadata,
    table: pd.DataFrame,
    scorer: Scorer,
    model_index: int,
    scores: Scores,
) -> Sweep:
    """Write one model's tables, per-image results, plot and task-specific files. Return the saved sweep."""
    ids = scores.ids

    def index_by_step(rows: np.ndarray | None) -> dict[tuple[str, float], np.ndarray]:
        # A custom metric has no per-image rows.
        steps = zip(scorer.plan.steps, () if rows is None else rows, strict=False)
        return {
            (step.name, step.levels[0]) if step.levels else CLEAN_KEY: row
            for step, row in steps
            if len(step.levels) < 2
        }

    split = scorer.samples.split
    values, predictions = (
        index_by_step(scores.per_image[model_index]),
        index_by_step(scorer.get_predictions(model_index, scores)),
    )
    bootstrap = index_by_step(
        scorer.bootstrap_scores[model_index] if isinstance(scorer, BootstrapScorer) else None
    )
    per_image = ImageResults(ids, split.labels[ids], split.classes, values, predictions, bootstrap)
    saved = write_sweep(output_directory, metadata, table, per_image, scorer.plan.scales)
    figure = plot_sweep(
        saved.curve, saved.grid, saved.scales, get_main_metric(saved.curve), _shorten_label(label)
    )
    output_directory.write(PLOT_FILE, encode_figure("png", figure, dpi=130))
    scorer.save_artifacts(model_index, output_directory, saved, scores)
    return saved
