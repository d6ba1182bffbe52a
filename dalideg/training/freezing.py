"""Freeze submodules and batch-norm statistics."""

from collections.abc import Sequence

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dalideg.base.errors import InputError, check_name

ALL_NORMS = "norms"  # the statistics of every batch norm, but not their weights


def freeze_modules(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """Disable gradients in the submodules `names`. Return the batch norms to keep in eval mode."""
    submodules = {name: submodule for name, submodule in model.named_modules() if name}
    submodules = {
        name.removeprefix("model."): submodule for name, submodule in submodules.items()
    } | submodules
    frozen_norms: list[nn.Module] = []
    for name in names:
        check_name("part to freeze", name, [ALL_NORMS, *submodules])
        submodule = model if name == ALL_NORMS else submodules[name].requires_grad_(False)
        frozen_norms += [module for module in submodule.modules() if isinstance(module, _BatchNorm)]
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no trainable parameters after applying --freeze")
    return frozen_norms
