"""CapsuleNet (Sabour, Frosst and Hinton 2017) as Roy et al. (2018) use it, and their V-CapsNet."""

from typing import Any

import torch
from torch import nn

from dalideg.base.errors import InputError, check_integer, check_range
from dalideg.models.networks.vgg import load_pretrained_vgg19

_PRIMARY_CAPSULE_DIM = 8
_CLASS_CAPSULE_DIM = 16
# (channels, convolutions) of each stage, up to conv5_1
_VGG19_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 1))


def _compute_length(capsules: torch.Tensor) -> torch.Tensor:
    return (capsules.square().sum(-1, keepdim=True) + 1e-12).sqrt()  # epsilon keeps the gradient finite at 0


def squash(capsules: torch.Tensor) -> torch.Tensor:
    """Scale each capsule to length |s|^2 / (1 + |s|^2), keeping its direction."""
    length = _compute_length(capsules)
    return capsules / (length + 1 / length)


def route(votes: torch.Tensor, rounds: int) -> torch.Tensor:
    """Run dynamic routing on (N, classes, inputs, dim) `votes`. Return (N, classes, dim) capsules."""
    routing_logits = votes.new_zeros(*votes.shape[:3], 1)
    for iteration in range(1, rounds + 1):
        capsules = squash(routing_logits.softmax(1).mT @ votes)
        if iteration < rounds:
            routing_logits = routing_logits + votes @ capsules.mT
    return capsules[:, :, 0]


class CapsuleNet(nn.Module):
    """A capsule classifier whose logits are the logarithms of the class capsules' lengths."""

    def __init__(
        self,
        features: nn.Sequential,
        num_classes: int,
        image_size: tuple[int, int],
        rounds: int,
        decoder: bool,
    ) -> None:
        super().__init__()
        check_integer("rounds", rounds, 1, 20)
        for layer in features:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.get_parameter("bias"))
        self.features = features
        self.rounds = rounds
        try:
            with torch.no_grad():
                primary_count = features(torch.zeros(1, 3, *image_size)).numel() // _PRIMARY_CAPSULE_DIM
        except RuntimeError as error:
            raise InputError(
                f"image_size {image_size[0]} x {image_size[1]} is too small for this model; increase it"
            ) from error
        # This scale keeps the initial class capsule lengths away from 0 and 1 for any primary_count.
        self.transforms = nn.Parameter(
            torch.randn(num_classes, primary_count, _CLASS_CAPSULE_DIM, _PRIMARY_CAPSULE_DIM)
            * num_classes
            / 8
            / primary_count**0.5
        )
        self.decoder = None
        if decoder:
            self.decoder = nn.Sequential(
                nn.Linear(num_classes * _CLASS_CAPSULE_DIM, 512),
                nn.ReLU(),
                nn.Linear(512, 1024),
                nn.ReLU(),
                nn.Linear(1024, 3 * image_size[0] * image_size[1]),
                nn.Sigmoid(),
            )

    def compute_capsules(self, images: torch.Tensor) -> torch.Tensor:
        feature_maps = self.features(images)
        with torch.autocast(images.device.type, enabled=False):  # squared sums overflow float16
            primary = squash(
                feature_maps.float().permute(0, 2, 3, 1).reshape(len(feature_maps), -1, _PRIMARY_CAPSULE_DIM)
            )
            return route(torch.einsum("cidp,nip->ncid", self.transforms, primary), self.rounds)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return _compute_length(self.compute_capsules(images))[..., 0].log()

    def training_loss(self, images: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits, and each sample's margin loss plus its reconstruction loss."""
        capsules = self.compute_capsules(images)
        lengths = _compute_length(capsules)[..., 0]
        class_targets = targets if targets.ndim == 2 else nn.functional.one_hot(targets, lengths.shape[1])
        losses = (
            class_targets * (0.9 - lengths).relu() ** 2
            + 0.5 * (1 - class_targets) * (lengths - 0.1).relu() ** 2
        ).sum(1)
        if self.decoder is not None:
            target_mask = nn.functional.one_hot(class_targets.argmax(1), lengths.shape[1])
            reconstruction = (
                self.decoder((capsules * target_mask[..., None]).flatten(1)).float().view(images.shape)
            )
            losses = losses + 0.0005 * (reconstruction - self._denormalize(images)).square().mean((1, 2, 3))
        return lengths.log(), losses

    def _denormalize(self, images: torch.Tensor) -> torch.Tensor:
        pretrained_cfg: Any = getattr(self, "pretrained_cfg", None) or {"mean": [0] * 3, "std": [1] * 3}
        channels = zip(images.float().unbind(1), pretrained_cfg["mean"], pretrained_cfg["std"], strict=True)
        return torch.stack([values * std + mean for values, mean, std in channels], 1)


def _scale_channels(channels: int, width: float) -> int:
    """Return `channels * width`, rounded to a whole number of primary capsules."""
    check_range("width", width, 0.01, 4)
    return max(round(channels * width / _PRIMARY_CAPSULE_DIM), 1) * _PRIMARY_CAPSULE_DIM


def capsulenet(
    num_classes: int,
    image_size: tuple[int, int] = (104, 104),
    rounds: int = 3,
    decoder: bool = False,
    width: float = 1,
) -> nn.Module:
    wide_channels = _scale_channels(256, width)
    narrow_channels = _scale_channels(128, width)
    features = nn.Sequential(
        nn.Conv2d(3, wide_channels, 9, 2),
        nn.ReLU(),
        nn.Conv2d(wide_channels, narrow_channels, 9),
        nn.ReLU(),
        nn.Conv2d(narrow_channels, wide_channels, 9, 2),
    )
    return CapsuleNet(features, num_classes, image_size, rounds, decoder)


def v_capsnet(
    num_classes: int,
    image_size: tuple[int, int] = (224, 224),
    rounds: int = 3,
    width: float = 1,
    pretrained: bool = False,
) -> nn.Module:
    if pretrained and width != 1:
        raise InputError(f"pretrained v-capsnet requires width 1; got width {width}")
    features = nn.Sequential()
    in_channels = 3
    for stage, (channels, depth) in enumerate(_VGG19_STAGES):
        features.extend([nn.MaxPool2d(2)] if stage else [])
        for _ in range(depth):
            features.extend(
                [nn.Conv2d(in_channels, _scale_channels(channels, width), 3, padding=1), nn.ReLU()]
            )
            in_channels = _scale_channels(channels, width)
    features.append(nn.Conv2d(in_channels, _scale_channels(256, width), 3, 2, 1))
    model: Any = CapsuleNet(features, num_classes, image_size, rounds, decoder=False)
    if pretrained:
        vgg = load_pretrained_vgg19()
        features[:-1].load_state_dict(vgg.features[: len(features) - 1].state_dict())
        model.pretrained_cfg = {key: vgg.pretrained_cfg[key] for key in ("mean", "std")} | {
            "input_size": [3, *image_size]
        }
    return model
