"""`file.py:factory`: a model built by a function in the user's file."""

import inspect
from pathlib import Path

from torch import nn

from dalideg.base.errors import InputError, check_name
from dalideg.base.plugins import get_absolute_path, import_file
from dalideg.models.published import compute_weights_digest
from dalideg.models.sources import hugging_face, spandrel_files
from dalideg.models.sources.request import ModelRequest, call_factory


def is_user_file(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def resolve_model_name(name: str) -> str:
    """Return `name` with its file or directory, if it has one, made absolute."""
    if name.startswith(spandrel_files.PREFIX):
        return spandrel_files.PREFIX + get_absolute_path(name.removeprefix(spandrel_files.PREFIX))
    if hugging_face.is_local_directory(name):
        return get_absolute_path(name)
    file, _, factory = name.rpartition(":")
    return f"{get_absolute_path(file)}:{factory}" if is_user_file(name) else name


def build_model(request: ModelRequest) -> nn.Module:
    if not is_user_file(request.name):
        raise InputError(f"a custom model must be named as file.py:factory; got {request.name}")
    file, _, factory = request.name.rpartition(":")
    factories = {key: value for key, value in vars(import_file(file, "model")).items() if callable(value)}
    check_name(f"factory in {Path(file).name}", factory, factories)
    function = factories[factory]
    parameters = inspect.signature(function).parameters
    accepts_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if "num_classes" not in parameters and not accepts_kwargs:  # the factory fixes the head's size
        request = request._replace(num_classes=None)
    if not accepts_kwargs:  # or a restorer's shape, which its outputs are checked against
        fixed_names = {"channels", "scale"} - parameters.keys()
        request = request._replace(
            arguments={key: value for key, value in request.arguments.items() if key not in fixed_names}
        )
    if not request.pretrained or "pretrained" in parameters:
        return call_factory(function, request)
    requires_num_classes = (
        "num_classes" in parameters and parameters["num_classes"].default is inspect.Parameter.empty
    )
    no_weights_error = InputError(
        f"{request.name} has no pretrained weights: it needs --weights, or training"
    )
    if requires_num_classes and not request.num_classes:
        raise no_weights_error
    # Weights that the factory does not load are randomly initialized, so they differ between two calls.
    first, second = (call_factory(function, request._replace(pretrained=False)) for _ in range(2))
    if compute_weights_digest(first) != compute_weights_digest(second):
        raise no_weights_error
    return first
