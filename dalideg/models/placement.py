"""Move a model to a device in a supported memory format, and validate it with a dry forward pass."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from dalideg.base.errors import InputError
from dalideg.base.exit_status import is_out_of_memory
from dalideg.models.outputs import get_main_output


def _set_conv_memory_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    """Convert the convolution weights to `memory_format`. Other 4-D weights are unchanged."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.clone(memory_format=memory_format)


def _make_inputs_contiguous(_model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in inputs)


def create_dummy_input(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return a channels-last batch of two zero images of (C, H, W) `shape`."""
    return torch.zeros(2, *shape[1:], shape[0], device=device).permute(0, 3, 1, 2)


def move_to_device(model: nn.Module, dummy_input: torch.Tensor) -> RemovableHandle | None:
    """Move an eval-mode `model` to the device of `dummy_input`, in channels-last format.

    A model that flattens with `view` cannot run channels-last. It stays contiguous and gets a pre-hook that
    makes its inputs contiguous. Return that hook's handle, or None.
    """
    _set_conv_memory_format(model.to(dummy_input.device), torch.channels_last)
    try:
        run_dry_forward(model, dummy_input)
    except InputError as error:
        if "view size is not compatible" not in str(error):
            raise
        _set_conv_memory_format(model, torch.contiguous_format)
        return model.register_forward_pre_hook(_make_inputs_contiguous)
    return None


@torch.no_grad()
def run_dry_forward(model: nn.Module, dummy_input: torch.Tensor) -> Any:
    """Return the main output for `dummy_input`. Raise InputError if the forward pass fails."""
    try:
        return get_main_output(model(dummy_input))
    except InputError:
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"the model fails on inputs of shape {tuple(dummy_input.shape)}: {error}") from error


def count_outputs(model: nn.Module, dummy_input: torch.Tensor) -> int:
    """Return a classifier's output count. Raise InputError if its output is not (N, classes)."""
    logits = run_dry_forward(model, dummy_input)
    if not isinstance(logits, torch.Tensor):
        raise InputError(
            f"the model must return logits of shape (N, classes), as a tensor, a tuple's first item "
            f"or `logits`; got {type(logits).__name__}"
        )
    if not logits.ndim or len(logits) != len(dummy_input) or sum(side > 1 for side in logits.shape[1:]) > 1:
        raise InputError(
            f"the model must return logits of shape (N, classes); got {tuple(logits.shape)} for 2 images"
        )
    return logits[0].numel()


def check_bf16_gradients(model: nn.Module, dummy_input: torch.Tensor) -> None:
    """Raise InputError if a strided convolution's input is smaller than its kernel.

    On CPUs with AMX, torch computes wrong bf16 weight gradients for such a layer.
    """

    def check_input_size(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if max(layer.stride) > 1 and min(inputs[0].shape[2:]) < max(layer.kernel_size):
            raise InputError(
                "on this CPU, torch's bf16 gradients are wrong for a convolution of this model at this "
                "image size; train with --precision 32, or with a larger --image_size"
            )

    hooks = [
        module.register_forward_pre_hook(check_input_size)
        for module in model.modules()
        if isinstance(module, nn.Conv2d)
    ]
    try:
        with torch.no_grad():
            model(dummy_input)
    finally:
        for hook in hooks:
            hook.remove()
