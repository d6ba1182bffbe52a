"""Choose the samples, the preprocessing and the scorer of a classifier's sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from dalideg.base.errors import InputError
from dalideg.base.settings import replace_settings
from dalideg.data.dataset import Dataset
from dalideg.data.readers import open_data
from dalideg.data.readers.columns import select_column
from dalideg.data.split import Split
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.plan import SweepPlan
from dalideg.evaluation.samples import select_samples
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.loading.crop_config import ResizeCropConfig, resolve_loader_crop_config
from dalideg.models.metadata import ModelMetadata, get_metadata
from dalideg.models.published import get_trusted_metadata
from dalideg.tasks.classify.classifier import outputs_embeddings
from dalideg.tasks.classify.scorer import ClassifierScorer
from dalideg.tasks.metric_scorer import NATIVE_SIZE_CROP, MetricScorer

# The value of `crop` that selects timm's default for the architecture, if the images are photos
ARCHITECTURE_CROP = "model"


def build_classifier_scorer(
    models: Sequence[nn.Module],
    data: Any,
    plan: SweepPlan,
    settings: SweepSettings,
    inference: InferenceContext,
) -> Scorer:
    data_root = settings.samples.data_root
    dataset = None if isinstance(settings.samples.split, Split) else open_data(data, data_root)
    ignores_labels = (
        settings.classifier.ignore_labels
        or settings.classifier.embedding
        or all(map(outputs_embeddings, models))
    )
    if dataset and ignores_labels:
        dataset = dataset.replace_split_fields(has_labels=False, is_flat_directory=False)

    def open_dataset(name: Any) -> Dataset:
        return dataset if dataset and name is data else open_data(name, data_root)

    samples = select_samples(models, data, settings.samples, open_dataset)
    has_classes = samples.split.has_labels and not samples.split.is_flat_directory
    if settings.metric is not None and (not has_classes or settings.samples.crop == NATIVE_SIZE_CROP):
        return MetricScorer(models[0], samples, plan, settings, inference)
    if not has_classes and not ignores_labels:
        _check_no_label_is_dropped(samples.split)
    return ClassifierScorer(
        models, resolve_metadata(models, samples.split, settings), samples, plan, settings, inference
    )


def _check_no_label_is_dropped(split: Split) -> None:
    """Raise InputError if a Dataset has targets that are not classes and would be ignored."""
    target = split.source.target(int(split.rows[0])) if split.source.has_custom_targets else None
    if isinstance(target, Mapping):
        target = target.get(select_column("the dataset", "label_column", list(map(str, target)), None, {}))
    if target is not None and not np.array_equal(np.asarray(target, object), -1):
        raise InputError(
            f"the dataset's targets are not classes, such as {target!r:.40}; pass a metric for them, "
            "or ignore_labels=True to score agreement"
        )


def resolve_metadata(
    models: Sequence[nn.Module], split: Split, settings: SweepSettings
) -> list[ModelMetadata]:
    """Return each model's metadata with the settings applied.

    Among several models, `mean` and `std` apply only to those that do not declare a normalization.
    """
    keeps_normalization = [len(models) > 1 and bool(get_trusted_metadata(model).mean) for model in models]
    if settings.classifier.mean is not None and all(keeps_normalization):
        raise InputError("every model declares its mean and std; to override them, sweep one model at a time")
    without_normalization = replace_settings(settings, mean=None, std=None)
    return [
        _apply_settings(model, split, without_normalization if keeps else settings)
        for model, keeps in zip(models, keeps_normalization, strict=True)
    ]


def _apply_settings(model: nn.Module, split: Split, settings: SweepSettings) -> ModelMetadata:
    metadata, trusted = get_metadata(model), get_trusted_metadata(model)
    overrides = settings.classifier
    if (overrides.mean is None) != (overrides.std is None) or (overrides.mean is None and not trusted.mean):
        raise InputError("set both mean and std, as in training: the model does not declare them")
    if overrides.mean is not None and metadata.input == "uint8":
        raise InputError("the model takes uint8 pixels and normalizes them itself; leave out mean and std")
    crop_config = _select_crop_config(metadata, bool(trusted.mean), split, settings)
    if overrides.mean is not None:
        metadata = metadata.with_normalization(overrides.mean, overrides.std)
    if overrides.classes is not None:
        metadata = replace(metadata, label_names=list(map(str, overrides.classes)))
    return replace(metadata.with_crop_config(crop_config), num_classes=trusted.num_classes)


def _select_crop_config(
    metadata: ModelMetadata, is_trusted: bool, split: Split, settings: SweepSettings
) -> ResizeCropConfig:
    crop, size = settings.samples.crop, settings.samples.image_size
    prefers_model_crop = settings.classifier.mean is None
    if crop == ARCHITECTURE_CROP:
        crop = None
        prefers_model_crop = bool(metadata.input_size) and (
            is_trusted or resolve_loader_crop_config(split, None, None).crop == "resized"
        )
    declares_crop = metadata.input_size and (metadata.crop or not metadata.fixed_size)
    if prefers_model_crop and crop is None and declares_crop:
        return metadata.crop_config.with_image_size(size)
    if prefers_model_crop and isinstance(crop, str) and size is None:
        raise InputError("crop overrides the model's resize, so image_size is required too")
    crop_config = resolve_loader_crop_config(split, crop, size)
    return (
        replace(crop_config, size=metadata.crop_config.size)
        if metadata.fixed_size and not size
        else crop_config
    )
