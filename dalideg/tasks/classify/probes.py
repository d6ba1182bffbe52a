"""Probe a classifier's feature maps and its input gradient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from dalideg.base.errors import InputError, format_suggestion
from dalideg.base.image_metrics import compute_ssim

LAST_CONVOLUTION = "last"  # selects the last convolution with large enough feature maps
MIN_MAP_SIZE = 3
MAX_SSIM_WINDOW_SIZE = 7


def _is_feature_map(output: object) -> bool:
    return isinstance(output, torch.Tensor) and output.ndim == 4 and min(output.shape[2:]) >= MIN_MAP_SIZE


def find_feature_layer(model: nn.Module, name: str, run_forward: Callable[[], object]) -> str:
    """Return the name of the layer that `name` selects, after checking that it outputs feature maps."""
    layers = dict(model.named_modules())
    if name != LAST_CONVOLUTION and name not in layers:
        examples = [key for key, layer in layers.items() if isinstance(layer, nn.Conv2d)][-5:]
        choices = f"; it is a name from named_modules(), such as {', '.join([*examples, LAST_CONVOLUTION])}"
        raise InputError(f"unknown layer {name!r}{format_suggestion(name, layers) or choices}")
    matching_names: list[str] = []

    def record_layer(key: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if _is_feature_map(output):
            matching_names.append(key)

    with ExitStack() as hooks:
        for key, layer in layers.items():
            if key == name or (name == LAST_CONVOLUTION and isinstance(layer, nn.Conv2d)):
                hooks.enter_context(layer.register_forward_hook(partial(record_layer, key)))
        run_forward()
    if not matching_names:
        subject = (
            "no convolution of the model outputs"
            if name == LAST_CONVOLUTION
            else f"layer {name} does not output"
        )
        raise InputError(
            f"{subject} (N, C, H, W) feature maps of at least {MIN_MAP_SIZE} px; choose another layer"
        )
    return matching_names[-1]


@contextmanager
def capture_output(layer: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yield a one-element list that is updated with the layer's latest output."""
    latest_output: list[torch.Tensor] = []

    def store_output(_module: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        latest_output[:] = [output.detach().to(torch.float32, copy=True)]  # the next layer may work in place

    with layer.register_forward_hook(store_output):
        yield latest_output


def compute_feature_ssim(maps: torch.Tensor, clean_maps: torch.Tensor) -> torch.Tensor:
    """Return each image's SSIM, averaged over channels, with the data range of its `clean_maps`."""
    data_range = (clean_maps.amax((1, 2, 3), keepdim=True) - clean_maps.amin((1, 2, 3), keepdim=True)).clamp(
        min=1e-12
    )
    with torch.autocast(maps.device.type, enabled=False):
        return compute_ssim(
            maps / data_range,
            clean_maps / data_range,
            min((min(maps.shape[2:]) - 1) | 1, MAX_SSIM_WINDOW_SIZE),
        )


def compute_gradient_signs(
    forward: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """Return the int16 sign of the loss's input gradient, for FGSM (Goodfellow, Shlens and Szegedy 2015)."""
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits = forward(images).double()
        if not logits.requires_grad:
            raise InputError("fgsm needs a model whose outputs have a gradient")
        # The margin's gradient has the cross-entropy's signs, and does not underflow at high confidence.
        is_label = nn.functional.one_hot(labels, logits.shape[1]).bool()
        margin = logits.masked_fill(is_label, -1e300).logsumexp(1) - logits[is_label]
        return torch.autograd.grad(margin.sum(), images)[0].sign().to(torch.int16)
