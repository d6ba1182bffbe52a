"""Load the models of `dalideg eval`: a run's model, pretrained models, or models with weights files."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from dalideg.base.errors import InputError
from dalideg.commands.eval.flags import EvalSettings
from dalideg.models.checkpoints import load_weights
from dalideg.models.create import create_model, create_restorer
from dalideg.models.metadata import get_metadata, get_pretrained_cfg
from dalideg.models.sources import torchvision_models
from dalideg.runs.run_directory import load_model
from dalideg.tasks import find_task
from dalideg.tasks.restore.task import Restoration
from dalideg.tasks.spatial_task import SpatialTask


def load_models(settings: EvalSettings, count_classes: Callable[[], int]) -> dict[str, nn.Module]:
    """Return the models by unique label. `count_classes` is called only to size a head for `--weights`."""
    names = settings.model or []
    if settings.run:
        run_directory = Path(settings.run).expanduser()
        model_override = names[0] if names else None
        return {
            run_directory.resolve().name: load_model(
                run_directory, model_override, settings.checkpoint, trust_code=settings.trust_code
            )
        }
    models = {}
    for name, weights in zip(names, settings.weights or [""] * len(names), strict=True):
        label = f"{name} {weights}" if names.count(name) > 1 and weights else name
        if label in models:
            raise InputError(f"--model lists {name} twice")
        models[label] = _load_named_model(name, weights, settings, count_classes)
    return models


def _load_named_model(
    name: str, weights: str, settings: EvalSettings, count_classes: Callable[[], int]
) -> nn.Module:
    task = find_task(settings.sweep.task.name)
    if issubclass(task, Restoration):
        return create_restorer(name, weights, settings.scale)
    if settings.scale is not None:
        raise InputError("--scale requires --task restore")
    is_spatial = issubclass(task, SpatialTask) or name.startswith(torchvision_models.PREFIX)
    has_normalization = settings.sweep.classifier.mean and settings.sweep.classifier.std
    if weights and not (is_spatial or has_normalization):
        raise InputError("--weights requires --mean and --std, which a weights file does not store")
    model = create_model(
        name,
        (settings.num_classes or (None if is_spatial else count_classes())) if weights else None,
        pretrained=not weights,
        image_size=settings.sweep.samples.image_size,
        trust_code=settings.trust_code,
    )
    if weights:
        load_weights(model, name, weights)
        if not get_metadata(model).task:
            for key in ("mean", "std"):  # these describe the published weights, not the loaded ones
                get_pretrained_cfg(model).pop(key, None)
    return model
