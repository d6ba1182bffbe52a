"""Compare each engine's output with the reference implementations on the selected device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from dalideg.degradations import references
from dalideg.engines.pixels import to_channels_last, to_device
from dalideg.loading.augment import Augment, degrade


class CheckResult(NamedTuple):
    component: str
    name: str
    detail: str
    passed: bool


def generate_sample_images() -> np.ndarray:
    ramp = np.add.outer(np.arange(37), np.arange(50))[..., None] * (1, 2, 2)
    return (ramp + np.random.default_rng(0).integers(0, 80, (20, 37, 50, 3))).astype(np.uint8)


def check_pixels(engine: str, device: torch.device) -> Iterator[CheckResult]:
    images = generate_sample_images()
    gray = np.full_like(images, 128)
    ids = np.arange(len(images))

    def to_tensor(array: np.ndarray) -> torch.Tensor:
        return to_channels_last(to_device(array, device))

    def to_array(tensor: torch.Tensor) -> np.ndarray:
        return tensor.permute(0, 2, 3, 1).cpu().numpy().astype(int)

    for name, levels, tolerance in (("jpeg", ids * 5 + 5, 0), ("blur", ids / 4, 1)):
        expected = np.stack(
            [references.degrade(name, *pair) for pair in zip(images, levels.tolist(), strict=True)]
        )
        error = np.abs(to_array(degrade(to_tensor(images), name, levels, engine=engine)) - expected)
        if (engine, name, device.type) == ("dali", "jpeg", "cuda"):
            yield CheckResult(
                engine, name, f"an approximation: mean error {error.mean():.1f}", error.mean() < 20
            )
        else:
            yield CheckResult(engine, name, f"largest error {error.max()}", error.max() <= tolerance)
    std = to_array(degrade(to_tensor(gray), "noise", 20, seed=0, engine=engine)).std()
    yield CheckResult(engine, "noise", f"std {std:.2f} at sigma 20", abs(std - 20) < 0.2)
    fraction = (to_array(degrade(to_tensor(gray), "salt-pepper", 0.2, seed=0, engine=engine)) != 128).mean()
    yield CheckResult(
        engine, "salt-pepper", f"fraction {fraction:.3f} at density 0.2", abs(fraction - 0.2) < 0.005
    )
    augmented = to_array(Augment("noise", seed=0, engine=engine)(to_tensor(images), ids=ids))
    error = np.abs(augmented - Augment("noise", seed=0)(images, ids=ids)).max()
    yield CheckResult(
        engine, "full pipeline", f"largest difference from the fused engine on a CPU {error}", error == 0
    )
