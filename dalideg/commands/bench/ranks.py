"""The benchmark of streaming files in several processes."""

import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dalideg.base.threads import get_thread_count
from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow, build_epoch_workload
from dalideg.commands.bench.baselines import MEAN, STD, is_installed
from dalideg.commands.bench.timing import summarize_samples
from dalideg.data.decoder import BadFiles, Decoder
from dalideg.data.split import Split
from dalideg.loading.augment import Augment
from dalideg.loading.crop_config import DEFAULT_IMAGE_SIZE
from dalideg.loading.loader import Loader


def _run_rank(split: Split, rank: int, world_size: int, device: str, barrier: Any, epochs: int) -> None:
    torch.set_num_threads(1)
    options: dict[str, Any] = {
        "crop": "resized",
        "mean": MEAN,
        "std": STD,
        "cache_gb": 0,
        "allow_empty": True,
    }
    loader = Loader(
        None,
        Augment(),
        32 * world_size,
        split=split,
        device=device,
        rank=rank,
        world_size=world_size,
        **options,
    )
    for _ in range(epochs):
        build_epoch_workload(loader)()
        barrier.wait()


def benchmark_ranks(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time streaming files in one process and in several, each with one decoding thread."""
    split = bench.inputs.files
    if not is_installed("nvidia.dali") or split.pixels is not None:
        return
    list(
        map(
            len,
            Decoder(split, torch.device("cpu"), BadFiles("error").record).iterate_decoded(
                [np.arange(len(split))]
            ),
        )
    )
    context = multiprocessing.get_context("forkserver")
    rows = []
    for world_size in sorted({1, min(get_thread_count(), 8)}):
        barrier = context.Barrier(world_size + 1, timeout=600)
        epochs = bench.timer.repeats + 1
        workers = [
            context.Process(
                target=_run_rank,
                args=(split, rank, world_size, str(bench.device), barrier, epochs),
                daemon=True,
            )
            for rank in range(world_size)
        ]
        for worker in workers:
            worker.start()
        end_times = []
        for _ in range(epochs):
            barrier.wait()
            end_times.append(time.perf_counter())
        for worker in workers:
            worker.join()
        columns = {
            "device": bench.device.type,
            "threads": world_size,
            "unit": "img/s",
            "size": DEFAULT_IMAGE_SIZE,
        }
        rows.append(
            {
                "contender": f"ranks: {world_size}",
                **columns,
                **summarize_samples((len(split) / np.diff(end_times)).tolist()),
            }
        )
    yield rows
