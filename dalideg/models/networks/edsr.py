"""EDSR (Lim et al. 2017), with inputs and outputs in [0, 1]."""

import torch
from torch import nn

from dalideg.base.errors import check_integer


def _make_conv3x3(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class ResidualBlock(nn.Module):
    def __init__(self, width: int, residual_scale: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _make_conv3x3(width, width), nn.ReLU(inplace=True), _make_conv3x3(width, width)
        )
        self.residual_scale = residual_scale

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features.add(self.branch(features), alpha=self.residual_scale)


class Edsr(nn.Module):
    """EDSR. At scale 1, which the paper lacks, it predicts a zero-initialized residual of its input."""

    def __init__(self, channels: int, scale: int, blocks: int, width: int, residual_scale: float) -> None:
        super().__init__()
        check_integer("scale", scale, 1, 16)
        check_integer("blocks", blocks, 1, 256)
        check_integer("width", width, 1, 4096)
        self.head = _make_conv3x3(channels, width)
        self.body = nn.Sequential(
            *(ResidualBlock(width, residual_scale) for _ in range(blocks)), _make_conv3x3(width, width)
        )
        self.tail = nn.Sequential()
        self.predicts_residual = scale == 1 and channels == 3
        while scale > 1:
            factor = scale if scale % 2 else 2
            self.tail.extend([_make_conv3x3(width, width * factor**2), nn.PixelShuffle(factor)])
            scale //= factor
        self.tail.append(output_conv := _make_conv3x3(width, 3))
        for parameter in output_conv.parameters() if self.predicts_residual else ():
            nn.init.zeros_(parameter)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.head(images - 0.5)
        # Add in float32, because 16-bit floats cannot resolve every gray level.
        return self.tail(features + self.body(features)).float() + (images if self.predicts_residual else 0.5)


def edsr_small(channels: int = 3, scale: int = 4, blocks: int = 4, width: int = 32) -> nn.Module:
    return Edsr(channels, scale, blocks, width, 1.0)


def edsr_baseline(channels: int = 3, scale: int = 4, blocks: int = 16, width: int = 64) -> nn.Module:
    return Edsr(channels, scale, blocks, width, 1.0)


def edsr(channels: int = 3, scale: int = 4, blocks: int = 32, width: int = 256) -> nn.Module:
    return Edsr(channels, scale, blocks, width, 0.1)
