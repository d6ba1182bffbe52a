"""`torchvision/NAME` or `torchvision/NAME.WEIGHTS`: torchvision's detectors and segmenters."""

from typing import Any

from torch import nn

from dalideg.base.errors import InputError, check_name
from dalideg.models.metadata import parse_factory_metadata
from dalideg.models.published import mark_published
from dalideg.models.sources.request import ModelRequest

PREFIX = "torchvision/"


def build_model(request: ModelRequest) -> nn.Module:
    from torchvision import models

    name, _, weights_name = request.name.removeprefix(PREFIX).partition(".")
    if name in models.list_models(models):
        raise InputError(
            f"{PREFIX} has detectors and segmenters; for a classifier, use timm/NAME or a factory"
        )
    check_name(
        "torchvision model",
        name,
        models.list_models(models.detection) + models.list_models(models.segmentation),
    )
    choices = models.get_model_weights(name).__members__
    check_name(f"weights of {name}", weights_name.upper() or "DEFAULT", choices)
    weights = choices[weights_name.upper() or "DEFAULT"]
    metadata = parse_factory_metadata(weights).to_dict()
    try:
        model: Any = models.get_model(
            name,
            weights=weights if request.pretrained else None,
            weights_backbone=None,
            num_classes=request.num_classes,
            progress=False,
            **request.arguments,
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{request.name} cannot be built: {error}") from error
    except OSError as error:
        raise InputError(f"the weights of {request.name} could not be loaded: {error}") from error
    model.pretrained_cfg = metadata | ({} if request.pretrained else {"label_names": None})
    if request.pretrained:
        mark_published(model)
    return model
