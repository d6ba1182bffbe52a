"""A hardened model: the original, an expert for degraded images, and a router that selects one per image."""

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional

from dalideg.models.networks.wrappers import Wrapper
from dalideg.models.outputs import get_main_output

MAX_EXPERT_FRACTION = 0.285  # of the model's parameter count
ROUTER_FILTER_COUNT = 24
LOG_EPSILON = 0.01  # roughly the 8-bit quantization noise of a normalized image


class Router(nn.Module):
    """Predicts the logit that an image is degraded, from the size and sparsity of its high frequencies."""

    lr_scale = 20  # its learning rate over the expert's, since it starts from random weights

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.randn(ROUTER_FILTER_COUNT, 3, 5, 5))
        self.head = nn.Sequential(nn.Linear(2 * ROUTER_FILTER_COUNT, 32), nn.ReLU(), nn.Linear(32, 1))

    def raise_threshold(self, logit: float) -> None:
        self.head.get_parameter("2.bias").data -= logit

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            filters = self.filters - self.filters.mean((2, 3), keepdim=True)
            filters = filters / filters.square().sum((1, 2, 3), keepdim=True).sqrt()
            # A stride of 3 samples every offset within JPEG's 8 x 8 blocks.
            responses = functional.conv2d(images.float(), filters, stride=3).abs() + LOG_EPSILON
            log_magnitude = responses.log().mean((2, 3))
            sparsity = responses.mean((2, 3)).log() - log_magnitude
            return self.head(torch.cat([log_magnitude + 2, 4 * sparsity - 2], 1))[:, 0]


def select_expert_parameters(model: nn.Module) -> list[str]:
    """Return the names of all biases and norm weights, and of early weights up to MAX_EXPERT_FRACTION."""
    named = dict(model.named_parameters())
    names = [name for name, weights in named.items() if weights.ndim < 2]
    remaining_count = MAX_EXPERT_FRACTION * sum(each.numel() for each in named.values()) - sum(
        named[name].numel() for name in names
    )
    for name, weights in named.items():
        if weights.ndim > 1:
            remaining_count -= weights.numel()
            if remaining_count < 0:
                break
            names.append(name)
    return names or list(named)[:1]


class RoutedModel(Wrapper):
    """An image that the router classifies as clean gets exactly the original model's outputs.

    The attribute names `specialist` (the expert) and `gate` (the router) are keys in stored weights.
    """

    training_loss = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.requires_grad_(False))
        self.names = select_expert_parameters(model)
        self.specialist = nn.ParameterList(model.get_parameter(name).detach().clone() for name in self.names)
        self.gate = Router()

    def train(self, mode: bool = True) -> "RoutedModel":
        super().train(mode)
        self.model.eval()  # the original model shares its batch norm statistics
        return self

    def blend_expert(self, weights: dict[str, torch.Tensor], fraction: float) -> dict[str, torch.Tensor]:
        """Return the expert's entries of the state dict `weights`, moved `fraction` from the original's."""
        return {
            f"specialist.{index}": weights[f"model.{name}"].lerp(weights[f"specialist.{index}"], fraction)
            for index, name in enumerate(self.names)
        }

    def run_expert(self, images: torch.Tensor) -> torch.Tensor:
        return get_main_output(
            functional_call(self.model, dict(zip(self.names, self.specialist, strict=True)), images)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        is_degraded = self.gate(images) > 0
        if torch.compiler.is_compiling():  # a fixed graph cannot split the batch, so it runs both
            original = get_main_output(self.model(images))
            return torch.where(
                is_degraded.reshape(-1, *[1] * (original.ndim - 1)), self.run_expert(images), original
            )
        count = int(is_degraded.sum())
        if count in (0, len(images)):
            return self.run_expert(images) if count else get_main_output(self.model(images))
        order = is_degraded.argsort(stable=True)
        clean, degraded = images[order].split([len(images) - count, count])
        return torch.cat([get_main_output(self.model(clean)), self.run_expert(degraded)])[order.argsort()]
