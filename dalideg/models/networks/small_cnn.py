"""Small, fast classifiers for any input size."""

import torch
from torch import nn

from dalideg.base.errors import check_integer
from dalideg.models.networks.layers import make_classifier_head, make_conv_norm


def _build_plain_cnn(num_classes: int, widths: tuple[int, ...]) -> nn.Module:
    """Build a stack of 3x3 convolutions. Pooling precedes batch norm, which quarters the norm's cost."""
    layers: list[nn.Module] = []
    for index, (in_channels, out_channels) in enumerate(zip((3, *widths), widths, strict=False)):
        layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False))
        if index % 2 == 0:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *make_classifier_head(widths[-1], num_classes))


def small_cnn(num_classes: int) -> nn.Module:
    return _build_plain_cnn(num_classes, (24, 48, 48, 96, 96, 128))


def tiny_cnn(num_classes: int) -> nn.Module:
    return _build_plain_cnn(num_classes, (16, 32, 32, 48, 64))


class _ResidualStage(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        convolution, norm = make_conv_norm(in_channels, width)
        self.entry = nn.Sequential(convolution, nn.MaxPool2d(2, ceil_mode=True), norm, nn.ReLU(inplace=True))
        self.branch = nn.Sequential(*make_conv_norm(width, width), nn.ReLU(inplace=True))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.entry(features)
        return features + self.branch(features)


def fast_cnn(num_classes: int, width: int = 128) -> nn.Module:
    """Build a shallow, wide network that downsamples early, which suits a GPU's tensor cores."""
    check_integer("width", width, 1, 4096)
    widths = (width, 3 * width, 4 * width)
    stem_width = max(width // 4, 8)
    stages = (_ResidualStage(*channels) for channels in zip((stem_width, *widths), widths, strict=False))
    return nn.Sequential(
        *make_conv_norm(3, stem_width),
        nn.ReLU(inplace=True),
        *stages,
        *make_classifier_head(widths[-1], num_classes),
    )
