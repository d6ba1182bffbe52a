"""Other libraries' loaders of JPEG files: stock DALI, and a torch DataLoader with Pillow."""

import io
import os
import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.threads import get_thread_count
from dalideg.commands.bench.augmentation import (
    BenchmarkContext,
)
from dalideg.commands.bench.baselines import MEAN, STD
from dalideg.commands.bench.timing import Workload, pin_worker
from dalideg.degradations import references
from dalideg.loading.crop_config import DEFAULT_IMAGE_SIZE

HARDWARE_FRACTIONS = (0.0, 0.12, 0.3, 0.5, 0.75, 1.0)
TRIAL_FILES = 4096

Consumer = Callable[[torch.Tensor], int]  # takes a normalized batch, and returns its image count


class PillowTransform:
    """The benchmark's augmentation of one file. It returns uint8, which is faster to collate than float32."""

    def __init__(self) -> None:
        from torchvision import transforms

        self._crop = transforms.Compose(
            [transforms.RandomResizedCrop(DEFAULT_IMAGE_SIZE), transforms.RandomHorizontalFlip()]
        )

    def __call__(self, file: bytes) -> torch.Tensor:
        image = Image.open(io.BytesIO(file))
        clean = np.asarray(self._crop(image if image.mode == "RGB" else image.convert("RGB")))
        return torch.tensor(references.degrade("jpeg", clean, random.randint(1, 100)))


class PillowDataset(torch.utils.data.Dataset[Any]):
    def __init__(self, read: Callable[[int], Any], count: int) -> None:
        """Create a dataset of `count` files, whose bytes `read` returns by index."""
        self._read = read
        self._count = count
        self._transform = PillowTransform()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._transform(self._read(index))


def build_data_loader_workload(
    bench: BenchmarkContext, dataset: Any, batch_size: int, consume: Consumer = len
) -> Workload:
    """Return one epoch of a DataLoader with a worker per thread, normalized on the device."""
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size,
        shuffle=not isinstance(dataset, torch.utils.data.IterableDataset),
        num_workers=get_thread_count(),
        persistent_workers=True,
        worker_init_fn=partial(pin_worker, os.sched_getaffinity(0)),
        pin_memory=bench.device.type == "cuda",
    )
    mean, std = (255 * torch.tensor(values, device=bench.device)[:, None, None] for values in (MEAN, STD))
    return lambda: sum(
        consume(x.to(bench.device, non_blocking=True).permute(0, 3, 1, 2).float().sub_(mean).div_(std))
        for x in loader
    )


def _build_stock_dali(
    bench: BenchmarkContext,
    paths: list[str],
    batch_size: int,
    hardware_fraction: float,
    thread_count: int,
    consume: Consumer | None = None,
) -> Workload:
    """Build DALI's usual training pipeline, with its own reader and prefetching."""
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(batch_size, thread_count, bench.device.index)
    with pipeline:
        encoded, _ = fn.readers.file(files=paths, random_shuffle=True, initial_fill=batch_size)
        images = fn.decoders.image_random_crop(
            encoded,
            device="mixed" if bench.device.type == "cuda" else "cpu",
            hw_decoder_load=hardware_fraction,
            random_area=[0.08, 1],
            random_aspect_ratio=[3 / 4, 4 / 3],
        )
        images = fn.resize(images, size=[DEFAULT_IMAGE_SIZE] * 2)
        images = fn.jpeg_compression_distortion(
            images, quality=fn.random.uniform(range=[1, 100], dtype=types.INT32)
        )
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        pipeline.set_outputs(
            fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip())
        )

    def run_epoch() -> int:
        batches = (pipeline.run()[0] for _ in range(max(len(paths) // batch_size, 1)))
        count = sum(
            consume(torch.from_dlpack(batch.as_tensor())) if consume else len(batch) for batch in batches
        )
        # The first batches were prefetched before the timing, so a CPU waits for the current prefetch.
        # A GPU's epoch is so long that this hardly matters, and DALI gets the benefit.
        for _ in range(1000 if bench.device.type == "cpu" else 0):
            before = time.process_time()
            time.sleep(0.002)
            if time.process_time() - before < 0.0005:
                break
        return count

    return run_epoch


def select_stock_dali(
    bench: BenchmarkContext, paths: list[str], batch_size: int, consume: Consumer | None = None
) -> tuple[Workload, str]:
    """Return the pipeline with the fastest `hw_decoder_load` and thread count, and a note of the trials."""
    core_count = get_thread_count()
    if bench.device.type == "cpu":
        return _build_stock_dali(bench, paths, batch_size, 0, core_count, consume), ""
    timer = replace(bench.timer, repeats=1, timeout=0)

    @cache
    def measure_rate(fraction: float, thread_count: int) -> float:
        workload = _build_stock_dali(bench, paths[:TRIAL_FILES], batch_size, fraction, thread_count)
        return timer.compare_workloads({"": workload})[""]["high"]

    fraction = max(HARDWARE_FRACTIONS, key=lambda value: measure_rate(value, core_count))
    thread_count = max(
        {max(core_count // 2, 1), core_count, 2 * core_count}, key=lambda value: measure_rate(fraction, value)
    )
    trials = ", ".join(f"{value}: {measure_rate(value, core_count):,.0f}" for value in HARDWARE_FRACTIONS)
    note = f"{thread_count} threads, hw_decoder_load {fraction} ({trials})"
    return _build_stock_dali(bench, paths, batch_size, fraction, thread_count, consume), note
