"""Residual networks (He et al. 2016) for small images: a 3x3 stem at stride 1, and no max pool."""

import torch
from torch import nn

from dalideg.models.networks.layers import make_classifier_head, make_conv_norm


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.out_channels = 4 * width if bottleneck else width
        if bottleneck:
            first_layers = [
                *make_conv_norm(in_channels, width, 1),
                nn.ReLU(inplace=True),
                *make_conv_norm(width, width, 3, stride),
            ]
        else:
            first_layers = make_conv_norm(in_channels, width, 3, stride)
        self.branch = nn.Sequential(
            *first_layers,
            nn.ReLU(inplace=True),
            *make_conv_norm(width, self.out_channels, 1 if bottleneck else 3),
        )
        needs_projection = stride > 1 or in_channels != self.out_channels
        self.shortcut = nn.Sequential(
            *make_conv_norm(in_channels, self.out_channels, 1, stride) if needs_projection else ()
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (self.branch(features) + self.shortcut(features)).relu()


def _build_resnet(num_classes: int, width: int, depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    layers = [*make_conv_norm(3, width), nn.ReLU(inplace=True)]
    in_channels = width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = ResidualBlock(in_channels, width << stage, 2 if stage and not index else 1, bottleneck)
            layers.append(block)
            in_channels = block.out_channels
    return nn.Sequential(*layers, *make_classifier_head(in_channels, num_classes))


def resnet18(num_classes: int) -> nn.Module:
    return _build_resnet(num_classes, 64, (2, 2, 2, 2), bottleneck=False)


def resnet50(num_classes: int) -> nn.Module:
    return _build_resnet(num_classes, 64, (3, 4, 6, 3), bottleneck=True)


def resnet56(num_classes: int) -> nn.Module:
    return _build_resnet(num_classes, 16, (9, 9, 9), bottleneck=False)
