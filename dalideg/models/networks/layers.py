"""Layers used by several built-in networks."""

from torch import nn


def make_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, bias: bool = False
) -> list[nn.Module]:
    """Return a convolution with Kaiming initialization (He et al. 2015), and its batch norm."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=bias)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return [convolution, nn.BatchNorm2d(out_channels)]


def make_classifier_head(in_features: int, num_classes: int) -> list[nn.Module]:
    """Return global average pooling and a linear layer, which accept any input size."""
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_features, num_classes)]
