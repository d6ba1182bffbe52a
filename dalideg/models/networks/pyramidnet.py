"""PyramidNet (Han, Kim and Kim 2017) with ShakeDrop (Yamada et al. 2019)."""

import torch
from torch import nn

from dalideg.models.networks.layers import make_classifier_head, make_conv_norm

_BLOCK_COUNT = 54
_STEM_WIDTH = 16
_TOTAL_WIDENING = 270


class ShakeDrop(nn.Module):
    """With `drop_probability` per batch, scale each sample by U(-1, 1) and its gradient by U(0, 1)."""

    def __init__(self, drop_probability: float) -> None:
        super().__init__()
        self.drop_probability = drop_probability

    def forward(self, branch: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return branch * (1 - self.drop_probability)
        # The draw stays on the device: branching on it would synchronize with the host in every block.
        is_dropped = torch.rand((), device=branch.device) < self.drop_probability
        alpha, beta = torch.rand(2, len(branch), 1, 1, 1, device=branch.device)
        forward_scale, backward_scale = (
            torch.where(is_dropped, scale, 1).to(branch.dtype) for scale in (2 * alpha - 1, beta)
        )
        # The first term carries the value and no gradient, and the second the gradient and no value.
        return branch.detach() * forward_scale + (branch - branch.detach()) * backward_scale


class Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, drop_probability: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            *make_conv_norm(in_channels, out_channels, stride=stride),
            nn.ReLU(inplace=True),
            *make_conv_norm(out_channels, out_channels),
            ShakeDrop(drop_probability),
        )
        self.pool = nn.AvgPool2d(2, ceil_mode=True) if stride > 1 else nn.Identity()
        self.added_channels = out_channels - in_channels

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.branch(features) + nn.functional.pad(
            self.pool(features), (0, 0, 0, 0, 0, self.added_channels)
        )


def pyramidnet110_270(num_classes: int) -> nn.Module:
    widths = [_STEM_WIDTH + _TOTAL_WIDENING * block // _BLOCK_COUNT for block in range(_BLOCK_COUNT + 1)]
    blocks = (
        Block(
            widths[index],
            widths[index + 1],
            2 if index and index % (_BLOCK_COUNT // 3) == 0 else 1,
            0.5 * (index + 1) / _BLOCK_COUNT,
        )
        for index in range(_BLOCK_COUNT)
    )
    head = nn.BatchNorm2d(widths[-1]), nn.ReLU(inplace=True), *make_classifier_head(widths[-1], num_classes)
    return nn.Sequential(*make_conv_norm(3, _STEM_WIDTH, bias=True), *blocks, *head)
