"""A short-schedule network after Jordan (2024), "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"."""

import torch
from torch import nn
from torch.nn import functional

from dalideg.base.errors import check_integer

NORM_MOMENTUM = 0.4
WHITENING_EPSILON = 5e-4  # limits the gain of components that hold little but quantization noise


class _WhiteningStem(nn.Module):
    """Decorrelates 2x2 patches, and outputs each of their 12 components with both signs.

    Haar wavelets of opponent colors are close to the principal components of natural patches, so the filters
    are constant. The batch norm estimates each component's variance.
    """

    out_channels = 24

    def __init__(self) -> None:
        super().__init__()
        haar = torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5
        colors = functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
        filters = torch.einsum("ac,by,dx->abdcyx", colors, haar, haar).flatten(0, 2)
        self.convolution = nn.Conv2d(3, self.out_channels, 2, bias=False).requires_grad_(False)
        self.convolution.weight.copy_(torch.cat([filters, -filters]))
        self.norm = nn.BatchNorm2d(self.out_channels, WHITENING_EPSILON, NORM_MOMENTUM, affine=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return functional.gelu(self.norm(self.convolution(images)))


class _NormalizedConv(nn.Conv2d):
    """Starts partly as the identity. Training keeps its norm constant, so `lr` is a relative step size."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)
        nn.init.dirac_(self.weight.data[:in_channels])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if self.training and self.weight.requires_grad:
            with torch.no_grad():
                self.weight.mul_(self.out_channels**0.5 / self.weight.norm())
        return super().forward(features)


def _make_norm_activation(width: int) -> list[nn.Module]:
    norm = nn.BatchNorm2d(width, momentum=NORM_MOMENTUM)
    norm.weight.requires_grad_(False)
    return [norm, nn.GELU()]


class _Stage(nn.Module):
    def __init__(self, in_channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(
            _NormalizedConv(in_channels, width), nn.MaxPool2d(2), *_make_norm_activation(width)
        )
        self.branch = nn.Sequential()
        for _ in range(depth - 1):
            self.branch.extend([_NormalizedConv(width, width), *_make_norm_activation(width)])
        self.is_residual = depth > 2

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.entry(features)
        return features + self.branch(features) if self.is_residual else self.branch(features)


class _Head(nn.Linear):
    """Global max pooling and a linear layer, whose weights have unit scale at any width."""

    lr_scale = 4

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__(width, num_classes, bias=False)
        nn.init.normal_(self.weight)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return super().forward(features.amax((2, 3)) / self.in_features)


def whitened_cnn(num_classes: int, width: int = 128, depth: int = 2) -> nn.Module:
    """Build three stages of `depth` convolutions, with 1, 3 and 4 times `width` channels."""
    check_integer("width", width, 1, 1024)
    check_integer("depth", depth, 1, 8)
    widths = (_WhiteningStem.out_channels, width, 3 * width, 4 * width)
    stages = (_Stage(widths[index], widths[index + 1], depth) for index in range(3))
    return nn.Sequential(_WhiteningStem(), *stages, _Head(widths[-1], num_classes))
