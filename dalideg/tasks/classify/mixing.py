"""Apply Mixup and CutMix through timm, and load a user-defined transform."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dalideg.base.errors import InputError, check_name
from dalideg.base.plugins import import_file


def mix_batch(
    images: torch.Tensor, targets: torch.Tensor, mixup: float, cutmix: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mixed images and soft `targets`. The last image of an odd batch stays unmixed."""
    from timm.data import Mixup

    paired_count = len(images) // 2 * 2
    if not paired_count:
        return images, targets
    images = images.clone()
    # With each image as its own class, timm's targets are the mixing weights.
    mixer = Mixup(mixup, cutmix, label_smoothing=0, num_classes=paired_count)
    _, mixing_weights = mixer(images[:paired_count], torch.arange(paired_count, device=images.device))
    return images, torch.cat([mixing_weights @ targets[:paired_count], targets[paired_count:]])


def load_transform(name: str) -> Callable[[Any], Any]:
    """Call the factory `name`, written as file.py:factory, and return its PIL transform."""
    file, _, factory_name = name.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"transform must have the form file.py:factory; got {name!r}")
    factories = {key: value for key, value in vars(import_file(file, "transform")).items() if callable(value)}
    check_name(f"factory in {Path(file).name}", factory_name, factories)
    transform = factories[factory_name]()
    if not callable(transform):
        raise InputError(f"{name} must return a function of a PIL image, not {type(transform).__name__}")
    return transform
