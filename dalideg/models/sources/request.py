"""`ModelRequest`: the arguments of a model source, and their translation to a factory call."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from dalideg.base.errors import InputError
from dalideg.models.metadata import parse_factory_metadata


class ModelRequest(NamedTuple):
    name: str
    num_classes: int | None  # None keeps a pretrained model's head
    pretrained: bool
    size: tuple[int, int] | None
    arguments: dict[str, Any]
    trust_code: bool = False


def call_factory(factory: Callable[..., Any], request: ModelRequest) -> nn.Module:
    """Call `factory`, which returns a module or (module, metadata), and return the module."""
    signature = inspect.signature(factory)
    if request.pretrained and "pretrained" not in signature.parameters:
        raise InputError(f"{request.name} has no pretrained weights: it needs --weights, or training")
    optional_arguments = {"image_size": request.size, "pretrained": request.pretrained}
    arguments = request.arguments | {
        key: value for key, value in optional_arguments.items() if value and key in signature.parameters
    }
    if request.num_classes is not None:
        arguments["num_classes"] = request.num_classes
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{request.name} takes {', '.join(signature.parameters) or 'no arguments'}: {error}. "
            "A classifier's factory receives num_classes, and a restorer's channels and scale"
        ) from error
    model = factory(**arguments)
    if isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], nn.Module):
        model, metadata = model
        model.pretrained_cfg = parse_factory_metadata(metadata).to_dict()
    if not isinstance(model, nn.Module):
        raise InputError(f"{request.name} must return a torch.nn.Module; got {type(model).__name__}")
    return model
