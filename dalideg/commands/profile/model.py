"""Load the model of `dalideg profile` as `eval` does, and select the reference images for it."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.precision import resolve_sweep_precision
from dalideg.base.settings import flatten_settings, get_flat_defaults, unflatten_settings
from dalideg.commands.eval.flags import EvalSettings
from dalideg.commands.eval.models import load_models
from dalideg.commands.profile.flags import ProfileSettings
from dalideg.commands.stored_run import open_run
from dalideg.data.readers import open_data, resolve_data_name
from dalideg.data.split import Split
from dalideg.evaluation.inference import inference_context
from dalideg.evaluation.samples import select_samples
from dalideg.evaluation.settings import ClassifierSettings
from dalideg.loading.crop_config import resolve_loader_crop_config
from dalideg.models.metadata import get_metadata
from dalideg.profiling.observations import Observer
from dalideg.profiling.replay_check import ReplayCheck
from dalideg.runs.run_directory import CONFIG_FILE
from dalideg.tasks import find_task
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.classify.classifier import Classifier
from dalideg.tasks.classify.scores import compute_wilson_interval
from dalideg.tasks.classify.sweep_setup import ARCHITECTURE_CROP, resolve_metadata

DEFAULT_BATCH_SIZE = 32  # without a model
_MODEL_FLAGS = ("num_classes", "image_size", *get_flat_defaults(ClassifierSettings))
_SHARED_FLAGS = ("split", "seed", "allow_overlap", "data_root", "trust_code", *_MODEL_FLAGS)


def _build_eval_settings(settings: ProfileSettings, model_name: str) -> EvalSettings:
    """Return the settings with which `eval` would score the model on the reference images."""
    values = flatten_settings(settings)
    is_run = (Path(model_name).expanduser() / CONFIG_FILE).is_file()
    flags = {name: values[name] for name in _SHARED_FLAGS} | {
        "data": resolve_data_name(settings.reference),
        "weights": settings.weights and [settings.weights],
        "crop": ARCHITECTURE_CROP if settings.classifier.mean else None,
    }
    return unflatten_settings(
        EvalSettings, flags | ({"run": model_name} if is_run else {"model": [model_name]})
    )


def build_observer(
    settings: ProfileSettings, device: torch.device, cleanup: ExitStack
) -> tuple[Observer, Split]:
    """Return the observer and the reference split. The model is in inference mode until `cleanup` unwinds."""
    if not settings.model:
        if settings.classifier != ClassifierSettings() or settings.weights or settings.num_classes:
            raise InputError("--weights, --mean, --class_map and the other classifier flags require --model")
        split = open_data(settings.reference, settings.data_root).split(settings.split)
        crop_config = resolve_loader_crop_config(split, None, settings.image_size)
        return Observer(crop_config, None, settings.batch_size or DEFAULT_BATCH_SIZE, settings.seed), split
    eval_settings = _build_eval_settings(settings, settings.model)
    open_run(eval_settings.run, settings.plugin, settings.trust_code)
    dataset = open_data(eval_settings.data, settings.data_root)
    (model,) = load_models(eval_settings, lambda: len(dataset.classes)).values()
    if not issubclass(find_task(get_metadata(model).task), ClassifierTask):
        raise InputError(f"--model must be a classifier; for {settings.model}, omit it, and then run eval")
    split = select_samples(
        [model],
        eval_settings.data,
        eval_settings.sweep.samples,
        lambda name: dataset if name is eval_settings.data else open_data(name, settings.data_root),
    ).split
    inference = cleanup.enter_context(
        inference_context([model], device, resolve_sweep_precision(settings.precision))
    )
    (metadata,) = resolve_metadata([model], split, eval_settings.sweep)
    classifier = Classifier(model, metadata, split, settings.classifier, inference)
    if classifier.output_indices is None:
        raise InputError("--model needs outputs that are classes, and a --reference with their labels")
    batch_size = inference.select_batch_size(settings.batch_size, metadata.crop_config.size)
    return Observer(metadata.crop_config, classifier, batch_size, settings.seed), split


def check_above_chance(classifier: Classifier | None, check: ReplayCheck) -> None:
    """Raise InputError if the assumed order of the classes gives no better accuracy than guessing."""
    if classifier and check.model and classifier.is_mapping_assumed:
        low, _ = compute_wilson_interval(np.array([check.model.clean_accuracy]), check.model.reference_count)
        if low[0] <= classifier.chance_accuracy:
            raise InputError(
                "the model does no better than chance on --reference, so its outputs may not be those "
                "classes in sorted order; check its preprocessing, or set --class_map"
            )
