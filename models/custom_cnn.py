"""An example custom network: python train.py --data digits --model models/custom_cnn.py:create

The factory is called with `num_classes`. Its module takes normalized (N, 3, H, W) images, which are
channels-last in memory, and returns (N, num_classes) logits.
"""

import torch
from torch import nn


def make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


class CustomCNN(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            make_conv_block(3, 32, 2), make_conv_block(32, 64, 2), make_conv_block(64, 128, 2)
        )
        self.refine = make_conv_block(128, 128)
        self.classify = nn.Linear(128, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.features(images)
        return self.classify((features + self.refine(features)).mean(dim=(2, 3)))


def create(num_classes: int) -> nn.Module:
    return CustomCNN(num_classes)
