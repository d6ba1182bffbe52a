"""The benchmark of the paired patch loader against a Pillow baseline."""

import random
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.threads import get_thread_count
from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow, build_epoch_workload
from dalideg.degradations.levels import NO_LEVELS
from dalideg.degradations.methods import METHODS
from dalideg.degradations.resampling import downscale
from dalideg.tasks import build_train_settings
from dalideg.tasks.restore.pairs import open_pairs
from dalideg.tasks.restore.patches import PatchLoader

SCALE = 4
PATCH_SIZE = 48
BATCH_SIZE = 16
IMAGE_COUNT = 8
IMAGE_SIZE = (768, 1020)
PATCHES_PER_IMAGE = {"cached": 128, "uncached": 4}


class _PillowPairs(torch.utils.data.Dataset[Any]):
    """Random patch pairs for a torch DataLoader. Workers return uint8, which is faster than float32."""

    def __init__(self, paths: list[tuple[Path, Path]], patches: int, is_cached: bool) -> None:
        self.pairs: list[Any] = [
            [Image.open(path).convert("RGB") for path in pair] if is_cached else pair for pair in paths
        ]
        self.patches = patches
        self.is_cached = is_cached

    def __len__(self) -> int:
        return len(self.pairs) * self.patches

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        pair = self.pairs[index // self.patches]
        low_resolution, high_resolution = pair if self.is_cached else map(Image.open, pair)
        left, top = (random.randrange(side - PATCH_SIZE + 1) for side in low_resolution.size)
        transposition = random.choice([None, *Image.Transpose])
        patches = []
        for image, scale in ((low_resolution, 1), (high_resolution, SCALE)):
            patch = image.crop(
                (scale * left, scale * top, scale * (left + PATCH_SIZE), scale * (top + PATCH_SIZE))
            )
            patches.append(
                torch.from_numpy(np.array(patch if transposition is None else patch.transpose(transposition)))
            )
        return patches


def _save_pairs(bench: BenchmarkContext, root: Path) -> list[tuple[Path, Path]]:
    directories = root / "DIV2K_train_LR_bicubic" / f"X{SCALE}", root / "DIV2K_train_HR"
    for directory in directories:
        directory.mkdir(parents=True)
    paths = [
        (directories[0] / f"{index}x{SCALE}.png", directories[1] / f"{index}.png")
        for index in range(IMAGE_COUNT)
    ]
    for image, (low_resolution, high_resolution) in zip(
        bench.inputs.generate_crops(IMAGE_COUNT, *IMAGE_SIZE), paths, strict=True
    ):
        Image.fromarray(downscale(image, SCALE)).save(low_resolution, compress_level=1)
        Image.fromarray(image).save(high_resolution, compress_level=1)
    return paths


def benchmark_pairs(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time x4 PNG pairs to flipped and rotated float32 patches of 48 and 192 px, on all threads."""
    with TemporaryDirectory() as root:
        paths = _save_pairs(bench, Path(root))
        index = open_pairs(root, None, SCALE, False)
        for mode, patches in PATCHES_PER_IMAGE.items():
            settings = build_train_settings({"data": root, "task": "restore", "patches": patches})
            loader = PatchLoader(
                index,
                index.dataset.split("all"),
                settings,
                SCALE * PATCH_SIZE,
                NO_LEVELS,
                METHODS["degraded"],
                True,
                mode == "cached",
                BATCH_SIZE,
                bench.device,
            )
            workloads = {f"dalideg, {mode}": build_epoch_workload(loader)}
            for workers in (0, get_thread_count()):
                baseline_loader = torch.utils.data.DataLoader(
                    _PillowPairs(paths, patches, mode == "cached"),
                    BATCH_SIZE,
                    shuffle=True,
                    num_workers=workers,
                    persistent_workers=workers > 0,
                )
                workloads[f"Pillow, {workers} workers"] = build_epoch_workload(
                    _FloatBatches(baseline_loader, bench.device)
                )
            yield bench.measure_rows(workloads, size=SCALE * PATCH_SIZE, batch=BATCH_SIZE)


class _FloatBatches:
    def __init__(self, batches: Any, device: torch.device) -> None:
        self.batches = batches
        self.device = device

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for batch in self.batches:
            yield [patches.to(self.device).permute(0, 3, 1, 2).float().div_(255) for patches in batch]
