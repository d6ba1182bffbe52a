"""Extract the main tensor from a model's outputs, and wrap a callable as a module."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.degradations.user_code import digest_of_function


def get_main_output(outputs: Any) -> Any:
    """Return `.logits`, a dict's `logits`, `out` or only value, or a tuple's first item.

    A NumPy array becomes a tensor. Anything else is returned unchanged.
    """
    if isinstance(outputs, torch.Tensor):
        return outputs
    if getattr(outputs, "logits", None) is not None:
        return outputs.logits
    if isinstance(outputs, Mapping):
        keys = [key for key in outputs if key in ("logits", "out") or len(outputs) == 1]
        return get_main_output(outputs[keys[0]]) if len(keys) == 1 else outputs
    if isinstance(outputs, tuple | list) and outputs and isinstance(outputs[0], torch.Tensor | np.ndarray):
        return get_main_output(outputs[0])
    return torch.tensor(outputs) if isinstance(outputs, np.ndarray) else outputs


class FunctionModule(nn.Module):
    """Wraps a plain callable, so that it can be evaluated like a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)  # registers a bound method's module as a submodule
        self.weights_digest = digest_of_function(function)

    def forward(self, images: torch.Tensor) -> Any:
        return self.function(images)


def to_module(model: Any) -> nn.Module:
    """Return `model` as a module: unwrap DistributedDataParallel, or wrap a callable."""
    if not callable(model):
        raise InputError(f"model must be a torch.nn.Module or a function; got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):  # its forward pass synchronizes the ranks
        return model.module
    return model if isinstance(model, nn.Module) else FunctionModule(model)
