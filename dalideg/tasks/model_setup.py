"""Select the task of a sweep, and complete its models' metadata from the settings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from dalideg.base.data_options import split_options
from dalideg.base.errors import InputError, check_name
from dalideg.base.settings import replace_settings
from dalideg.data.annotations.label_sets import open_label_sets
from dalideg.data.dataset import Dataset
from dalideg.data.readers import open_data
from dalideg.data.split import Split
from dalideg.degradations.registry import DOWNSCALE
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.settings import SweepSettings
from dalideg.models.metadata import get_metadata, get_pretrained_cfg
from dalideg.models.output_kinds import OutputKind
from dalideg.models.zero_shot import build_zero_shot_classifier
from dalideg.tasks import find_task
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.multilabel.task import MultiLabel
from dalideg.tasks.restore.recipe import NONE
from dalideg.tasks.restore.task import Restoration
from dalideg.tasks.restore.tiles import describe_restorer
from dalideg.tasks.spatial_task import SpatialTask
from dalideg.tasks.task import Task

_TORCHVISION_TASKS = {"torchvision.models.detection": "detect", "torchvision.models.segmentation": "segment"}


def _get_declared_task(model: nn.Module, settings: SweepSettings) -> str | None:
    """Return the task in the model's metadata, or else that of its torchvision package."""
    if (name := get_metadata(model).task) or settings.metric is not None:
        return name
    return _TORCHVISION_TASKS.get(type(model).__module__.rpartition(".")[0])


def _needs_label_sets(model: nn.Module, data: Any, settings: SweepSettings) -> bool:
    """Return whether the model declares several labels per image, and `data` is not single-label."""
    kind = _parse_output_kind(settings) or get_metadata(model).output_kind
    if (
        not (kind and OutputKind(kind).is_multi_label)
        or settings.metric is not None
        or settings.classifier.ignore_labels
    ):
        return False
    try:
        dataset = open_data(data, settings.samples.data_root)
    except InputError:
        return True
    return any(split.source.has_custom_targets and not split.has_labels for split in dataset.splits.values())


def resolve_task(models: Mapping[str, nn.Module], data: Any, settings: SweepSettings) -> type[Task]:
    """Return the requested task, or else the one that the models declare, or else classification."""
    declared = {
        label: name for label, model in models.items() if (name := _get_declared_task(model, settings))
    }
    name = settings.task.name or next(iter(declared.values()), None)
    if name is None and not isinstance(settings.samples.split, Split):
        name = (
            MultiLabel.name
            if any(_needs_label_sets(model, data, settings) for model in models.values())
            else None
        )
    task = find_task(name)
    for label, declared_name in declared.items():
        if declared_name != task.name and not all(
            issubclass(entry, ClassifierTask) for entry in (task, find_task(declared_name))
        ):
            raise InputError(f"{label} is a model for task {declared_name}, not {task.name}")
    return task


def _parse_output_kind(settings: SweepSettings) -> str | None:
    if settings.task.output_kind is None:
        return None
    kinds = {kind.replace(" ", "-"): kind.value for kind in OutputKind if kind != OutputKind.EMBEDDING}
    name = settings.task.output_kind.replace(" ", "-")
    check_name("output_kind", name, kinds)
    return kinds[name]


@contextmanager
def _override_metadata(model: Any, fields: Mapping[str, Any]) -> Iterator[None]:
    original = getattr(model, "pretrained_cfg", None)
    model.pretrained_cfg = {**get_pretrained_cfg(model), **fields}
    try:
        yield
    finally:
        if original is None and "pretrained_cfg" in vars(model):
            del model.pretrained_cfg
        else:
            model.pretrained_cfg = original


def open_labeled_data(task: type[Task], data: Any, settings: SweepSettings) -> Dataset:
    return (open_label_sets if issubclass(task, MultiLabel) else open_data)(data, settings.samples.data_root)


def list_data_classes(task: type[Task], data: Any, settings: SweepSettings) -> Sequence[str]:
    """Return the class names of labeled `data`, or () if it has none."""
    dataset = open_labeled_data(task, data, settings)
    split = next(iter(dataset.splits.values()))
    return dataset.classes if split.has_labels and not split.is_flat_directory else ()


def set_up_models(
    task: type[Task],
    models: Mapping[str, nn.Module],
    list_classes: Callable[[], Sequence[str]],
    settings: SweepSettings,
    inference: InferenceContext,
) -> dict[str, nn.Module]:
    """Return the models to score. Changes to their metadata last until `inference` ends."""
    models = dict(models)
    if settings.task.prompt is not None:
        classes = list(map(str, settings.classifier.classes or list_classes()))
        if not classes:
            raise InputError(
                "a prompt needs class names, but the data has no labels; list them with --classes"
            )
        # A model with a fixed head can be compared with a zero-shot one in the same sweep.
        encoders = [label for label, model in models.items() if get_metadata(model).embedding] or list(models)
        models |= {
            label: build_zero_shot_classifier(models[label], classes, settings.task.prompt)
            for label in encoders
        }
    for model in models.values():
        fields: dict[str, Any] = {"output_kind": kind} if (kind := _parse_output_kind(settings)) else {}
        if issubclass(task, Restoration) and not get_metadata(model).run_directory:
            fields |= describe_restorer(model, inference.device)
        if fields:
            inference.cleanup.enter_context(_override_metadata(model, fields))
    return models


def apply_task_defaults(
    task: type[Task], model: nn.Module, data: Any, settings: SweepSettings
) -> SweepSettings:
    """Return `settings` with the defaults that follow from the task, for a model that has no run."""
    if issubclass(task, SpatialTask):
        if settings.degradation.degrade_at not in (None, "native"):
            raise InputError(f"task {task.name} degrades images at their native size; omit degrade_at")
        return replace_settings(settings, degrade_at="native")
    if issubclass(task, Restoration) and not (settings.degradation.name or get_metadata(model).run_directory):
        has_pairs = isinstance(data, str) and "inputs" in split_options(data)[1]
        if has_pairs or (get_metadata(model).scale or 1) > 1:
            return replace_settings(settings, degradation=[NONE if has_pairs else DOWNSCALE])
    return settings
