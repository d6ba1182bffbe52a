"""Model wrappers: the NTT layer, the head of Roy et al., and CutBlur's full-size input."""

import math
from typing import Any

import torch
from torch import nn

from dalideg.base.errors import InputError, check_integer


class Wrapper(nn.Module):
    """Transforms the input of `model`, and delegates `pretrained_cfg` and `training_loss` to it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def transform_input(self, images: torch.Tensor) -> torch.Tensor:
        return images

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(self.transform_input(images))

    @property
    def training_loss(self) -> Any:
        inner_loss = getattr(self.model, "training_loss", None)
        return inner_loss and (lambda images, targets: inner_loss(self.transform_input(images), targets))

    @property
    def pretrained_cfg(self) -> Any:
        return getattr(self.model, "pretrained_cfg", None)

    @pretrained_cfg.setter
    def pretrained_cfg(self, config: Any) -> None:
        self.model.pretrained_cfg = config


class NttWrapper(Wrapper):
    """Prepends the NTT layer of Roy et al. (2018). The paper specifies no filter; this one is binomial."""

    def __init__(self, model: nn.Module, channels: int, size: int, depth: int) -> None:
        super().__init__(model)
        check_integer("ntt_size", size, 3, 51)
        check_integer("ntt_depth", depth, 1, 16)
        if size % 2 == 0:
            raise InputError(f"ntt_size must be odd; got {size}")
        taps = torch.tensor([math.comb(size - 1, index) / 2 ** (size - 1) for index in range(size)])
        self.ntt = nn.Sequential()
        for _ in range(depth):
            frozen, trainable = (
                nn.Conv2d(
                    channels,
                    channels,
                    size,
                    1,
                    size // 2,
                    groups=channels,
                    bias=False,
                    padding_mode="replicate",
                )
                for _ in range(2)
            )
            frozen.weight.requires_grad_(False).copy_(taps[:, None] * taps)
            nn.init.dirac_(trainable.weight, channels)  # the identity, so pretrained weights stay usable
            self.ntt.extend([frozen, trainable])

    def transform_input(self, images: torch.Tensor) -> torch.Tensor:
        return self.ntt(images)


class FullSizeInputWrapper(Wrapper):
    """Accepts CutBlur's inputs (Yoo, Ahn and Sohn 2020): target-size images after pixel unshuffle.

    A low-resolution input is converted to the equivalent of its nearest-neighbor upsampling.
    """

    def __init__(self, model: nn.Module, channels: int, subpixel_count: int) -> None:
        super().__init__(model)
        self.channels = channels
        self.subpixel_count = subpixel_count

    def transform_input(self, images: torch.Tensor) -> torch.Tensor:
        return (
            images.repeat_interleave(self.subpixel_count, 1) if images.shape[1] == self.channels else images
        )


class RoyHead(Wrapper):
    """Flattens a backbone's last feature maps into a 1024-1024-num_classes MLP (Roy et al. 2018)."""

    def __init__(self, backbone: nn.Module, num_classes: int, size: tuple[int, int]) -> None:
        super().__init__(backbone)
        try:
            with torch.no_grad():
                feature_count = backbone.eval()(torch.zeros(1, 3, *size))[-1].numel()
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"the backbone fails at image_size {size[0]} x {size[1]}: {error}") from error
        backbone.train()
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(feature_count, 1024),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(1024, 1024),
            nn.ReLU(),
            nn.Linear(1024, num_classes),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.model(images)[-1])
