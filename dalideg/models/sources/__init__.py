"""The registry of model sources. Each is a module in this package and an entry in `MODEL_SOURCES`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from dalideg.models.sources import (
    built_in,
    hugging_face,
    onnx_files,
    spandrel_files,
    timm_models,
    torchvision_models,
    user_file,
)
from dalideg.models.sources.request import ModelRequest

ModelBuilder = Callable[[ModelRequest], nn.Module]  # the module's `pretrained_cfg`, if any, is its metadata


class ModelSource(NamedTuple):
    matches_name: Callable[[str], bool]
    build: ModelBuilder


MODEL_SOURCES = [
    ModelSource(lambda name: name.startswith("timm/"), timm_models.build_model),
    ModelSource(lambda name: name.startswith(torchvision_models.PREFIX), torchvision_models.build_model),
    ModelSource(lambda name: name.startswith(spandrel_files.PREFIX), spandrel_files.build_model),
    ModelSource(onnx_files.matches_name, onnx_files.build_model),
    ModelSource(hugging_face.matches_name, hugging_face.build_model),
    ModelSource(lambda name: ".py" in name, user_file.build_model),
    ModelSource(lambda name: True, built_in.build_model),
]


def register_model_source(prefix: str, build: ModelBuilder) -> None:
    """Register a model source, which takes precedence over the existing ones.

    Args:
        prefix: The source handles the model names that start with it.
        build: Takes a `ModelRequest` and returns a module.
    """
    MODEL_SOURCES.insert(0, ModelSource(lambda name: name.startswith(prefix), build))


def build_model(request: ModelRequest) -> nn.Module:
    """Build the model with the first source that matches `request.name`."""
    if "hub_config" in request.arguments:  # stored in a run; the original model directory may not exist
        return hugging_face.build_model(request)
    return next(source for source in MODEL_SOURCES if source.matches_name(request.name)).build(request)
