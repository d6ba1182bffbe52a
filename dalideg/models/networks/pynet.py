"""PyNET (Ignatov, Van Gool and Timofte 2020): from a packed Bayer mosaic to RGB at twice its size."""

from bisect import bisect_right
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dalideg.base.errors import InputError, check_integer
from dalideg.base.image_metrics import MS_SSIM_MIN_SIZE, compute_ms_ssim, compute_ssim
from dalideg.models.networks.vgg import load_pretrained_vgg19

LEVEL_EPOCHS = (8, 8, 17, 17, 25, 50)  # relative training time of levels 5 to 0
# Four 2x poolings must divide the input size and leave more than one pixel for instance norm.
_SIZE_MULTIPLE = 16
_MIN_SIZE = 32

# Each level's blocks, as (max kernel size, connections). "+" is a residual connection, "e" concatenates
# the encoder's features at that level, and "u" a second upsampling of the coarser level's features.
_DECODER_SPECS = {
    5: ((3, "+"), (3, "+"), (3, "+")),
    4: ((3, ""), (3, "+"), (3, "+"), (3, "u"), (3, "")),
    3: ((5, "+"), (5, "+"), (5, "+"), (5, "eu"), (3, "")),
    2: ((5, "e"), (7, "+"), (7, "+"), (7, "+"), (7, "e"), (5, "u"), (3, "")),
    1: ((5, "e"), (7, ""), (9, ""), (9, "+"), (9, "+"), (9, "+"), (7, "e"), (5, "ue"), (3, "")),
}


def _make_conv_layers(
    in_channels: int, out_channels: int, kernel_size: int, use_norm: bool
) -> list[nn.Module]:
    norm = [nn.InstanceNorm2d(out_channels, affine=True)] if use_norm else []
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, padding_mode="replicate"),
        *norm,
        nn.LeakyReLU(0.2),
    ]


class MultiKernelBlock(nn.Module):
    """Parallel two-layer branches, one for each odd kernel size from 3 to `max_kernel_size`."""

    def __init__(self, in_channels: int, width: int, max_kernel_size: int = 3, use_norm: bool = True) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                *_make_conv_layers(in_channels, width, kernel_size, use_norm),
                *_make_conv_layers(width, width, kernel_size, use_norm),
            )
            for kernel_size in range(3, max_kernel_size + 1, 2)
        )
        self.out_channels = width * len(self.branches)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(features) for branch in self.branches], 1)


def _make_upsampler(in_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear"),
        *_make_conv_layers(in_channels, in_channels // 2, 3, use_norm=False),
    )


class DecoderLevel(nn.Module):
    def __init__(self, level: int, width: int) -> None:
        super().__init__()
        self.block_specs = _DECODER_SPECS[level]
        self.enlargings = nn.ModuleList(_make_upsampler(2 * width) for _ in range(2 if level < 5 else 0))
        self.blocks = nn.ModuleList()
        channels = 2 * width if level < 5 else width
        for block_number, (max_kernel_size, connections) in enumerate(self.block_specs, 1):
            # Level 1's first and last blocks skip instance norm, which would remove the image's brightness.
            use_norm = level > 1 or 1 < block_number < len(self.block_specs)
            self.blocks.append(block := MultiKernelBlock(channels, width, max_kernel_size, use_norm))
            channels = block.out_channels + width * len(connections.strip("+"))

    def forward(self, encoded: torch.Tensor, coarser: torch.Tensor | None) -> torch.Tensor:
        features = encoded
        skip_features = {"e": encoded}
        if coarser is not None:
            upsampled, skip_features["u"] = (upsampler(coarser) for upsampler in self.enlargings)
            features = torch.cat([encoded, upsampled], 1)
        for block, (_, connections) in zip(self.blocks, self.block_specs, strict=True):
            output = block(features)
            features = (
                output + features
                if connections == "+"
                else torch.cat([output, *(skip_features[key] for key in connections)], 1)
            )
        return features


@cache
def _load_perceptual_extractor(device: torch.device) -> Any:
    """Return VGG-19 up to relu5_4 as a function. It is not a submodule, so it is not trained or saved."""
    try:
        with torch.random.fork_rng(devices=[]):
            vgg = load_pretrained_vgg19()
    except InputError as error:
        raise InputError(f"{error}. Set --model_args.perceptual false to train without them") from error
    layers = vgg.features[:-1].eval().requires_grad_(False).to(device)
    mean, std = (
        torch.tensor(vgg.pretrained_cfg[key], device=device)[:, None, None] for key in ("mean", "std")
    )
    return lambda images: layers((images - mean) / std).float()


class PyNet(nn.Module):
    """Trains progressively from level 5 (1/32 resolution) to level 0. Coarse outputs are upsampled."""

    def __init__(self, channels: int = 4, scale: int = 2, width: int = 32, perceptual: bool = True) -> None:
        super().__init__()
        check_integer("width", width, 2, 256)
        if scale != 2:
            raise InputError(f"pynet supports only scale 2, for packed Bayer mosaics; got scale {scale}")
        widths = [width << index for index in range(5)]
        self.encoders = nn.ModuleList(
            MultiKernelBlock(in_channels, out_channels, use_norm=out_channels > width)
            for in_channels, out_channels in zip([channels, *widths], widths, strict=False)
        )
        self.decoders = nn.ModuleList(
            DecoderLevel(level, level_width) for level, level_width in enumerate(widths, 1)
        )
        self.enlarging = _make_upsampler(width)
        self.outputs = nn.ModuleList(
            nn.Conv2d(in_channels, 3, 3, padding=1, padding_mode="replicate")
            for in_channels in (width // 2, *widths)
        )
        self.level = 0
        self.perceptual = perceptual

    def set_progress(self, fraction: float) -> None:
        """Select the level to train after `fraction` of the run."""
        self.level = max(5 - bisect_right(list(accumulate(LEVEL_EPOCHS)), fraction * sum(LEVEL_EPOCHS)), 0)
        if self.perceptual:  # load now, so that missing weights fail the run at its start
            _load_perceptual_extractor(next(self.parameters()).device)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.level)  # a checkpoint's weights are valid only at its level

    def set_extra_state(self, level: torch.Tensor) -> None:
        self.level = int(level)

    def _forward_at_level(self, mosaics: torch.Tensor) -> torch.Tensor:
        encoded = [self.encoders[0](mosaics)]
        for encoder in self.encoders[1:]:
            encoded.append(encoder(functional.max_pool2d(encoded[-1], 2)))
        features = None
        for index in range(4, max(self.level, 1) - 2, -1):
            features = self.decoders[index](encoded[index], features)
        output = self.outputs[self.level](features if self.level else self.enlarging(features))
        return output.float().tanh() * 0.58 + 0.5  # reaches 0 and 1 before tanh saturates

    def _upsample_to_full_size(self, coarse: torch.Tensor, mosaics: torch.Tensor) -> torch.Tensor:
        output = (
            functional.interpolate(coarse, scale_factor=2**self.level, mode="bilinear")
            if self.level
            else coarse
        )
        return output[..., : 2 * mosaics.shape[2], : 2 * mosaics.shape[3]]

    def forward(self, mosaics: torch.Tensor) -> torch.Tensor:
        return self._upsample_to_full_size(self._forward_at_level(_pad_to_valid_size(mosaics, 1)), mosaics)

    def training_loss(
        self, mosaics: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        output = self._forward_at_level(_pad_to_valid_size(mosaics, 1))
        level_targets = functional.avg_pool2d(_pad_to_valid_size(targets, 2), 2**self.level)
        losses = (output - level_targets).square().mean((1, 2, 3)) * (10 if 1 <= self.level <= 3 else 1)
        if self.perceptual and self.level <= 3 and min(output.shape[2:]) >= 16:
            extract_features = _load_perceptual_extractor(output.device)
            losses = losses + (extract_features(output) - extract_features(level_targets)).square().mean(
                (1, 2, 3)
            )
        if self.level == 0:
            with torch.autocast(output.device.type, enabled=False):
                losses = losses + 0.4 * (
                    1
                    - (compute_ms_ssim if min(output.shape[2:]) >= MS_SSIM_MIN_SIZE else compute_ssim)(
                        output, level_targets
                    )
                )
        return self._upsample_to_full_size(output.detach(), mosaics), losses


def _pad_to_valid_size(images: torch.Tensor, scale: int) -> torch.Tensor:
    bottom, right = (
        max(-side % (_SIZE_MULTIPLE * scale), _MIN_SIZE * scale - side) for side in images.shape[2:]
    )
    return functional.pad(images, (0, right, 0, bottom), "replicate") if bottom or right else images
