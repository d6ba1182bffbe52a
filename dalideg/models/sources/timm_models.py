"""`timm/NAME`, through timm."""

from typing import Any

from torch import nn

from dalideg.base.errors import InputError, check_name
from dalideg.models.metadata import ModelMetadata
from dalideg.models.published import mark_published
from dalideg.models.sources.request import ModelRequest


def build_model(request: ModelRequest) -> nn.Module:
    import timm

    name = request.name.removeprefix("timm/")
    architecture, _, tag = name.partition(".")
    check_name("timm model", architecture, timm.list_models())
    if tag:
        check_name("timm model", name, timm.list_pretrained(f"{architecture}.*"))
    config = timm.models.get_pretrained_cfg(name)
    if request.pretrained and not (config and config.has_weights):
        raise InputError(f"timm has no pretrained weights for {name}")
    arguments = dict(request.arguments)
    if request.size and config and config.fixed_input_size:
        arguments["img_size"] = request.size
    if not arguments.get("features_only"):
        arguments["num_classes"] = request.num_classes
    try:
        model: Any = timm.create_model(name, pretrained=request.pretrained, **arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"timm/{name} cannot be built with {', '.join(arguments)}: {error}") from error
    except OSError as error:
        raise InputError(f"the weights of timm/{name} could not be loaded: {error}") from error
    if request.pretrained:
        mark_published(model)
    return model


def get_architecture_metadata(name: str) -> ModelMetadata:
    """Return timm's metadata for `timm/NAME` without building it, or empty metadata for other names."""
    import timm

    architecture = name.removeprefix("timm/").partition(".")[0]
    if not name.startswith("timm/") or not timm.is_model(architecture):
        return ModelMetadata()
    try:
        config = timm.models.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError:  # an unknown tag, which `build_model` reports
        return ModelMetadata()
    return ModelMetadata.from_dict(config.to_dict() if config else {})
