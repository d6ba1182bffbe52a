"""Benchmarks of augmentation overhead in training and in a sweep, and of startup time."""

import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from dalideg.base.distributed import DistributedContext
from dalideg.base.precision import PRECISIONS, disable_tf32, resolve_precision
from dalideg.base.threads import get_thread_count
from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow, build_epoch_workload
from dalideg.commands.bench.baselines import MEAN, STD
from dalideg.commands.bench.flags import DEFAULT_MODEL
from dalideg.commands.bench.timing import Workload, summarize_samples
from dalideg.data.source import ArraySource
from dalideg.data.split import Split
from dalideg.loading.augment import Augment
from dalideg.loading.crop_config import resolve_crop_config
from dalideg.loading.loader import Loader
from dalideg.models.create import create_model
from dalideg.tasks import build_train_settings
from dalideg.tasks.classify.task import Classification
from dalideg.tasks.sweep import sweep
from dalideg.training.objective import Objective, StepInputs
from dalideg.training.trainer import Trainer


def build_loader(
    bench: BenchmarkContext, split: Split, augment: Augment | None, batch_size: int, **options: Any
) -> Loader:
    return Loader(
        None,
        augment,
        batch_size,
        split=split,
        device=bench.device,
        mean=MEAN,
        std=STD,
        **options,
    )


def _format_overhead(row: ResultRow) -> str:
    return "costs {:+.1%} ({:+.1%} to {:+.1%})".format(
        *(row[key] - 1 for key in ("ratio", "ratio_low", "ratio_high"))
    )


def build_training_split(bench: BenchmarkContext) -> tuple[Split, Any, int]:
    """Return a few batches of the user's data (or of 32 px crops), its crop config and the batch size."""
    batch_count = 50 if bench.device.type == "cuda" else 2
    crop_config = (
        resolve_crop_config(bench.inputs.user_split, None, None) if bench.inputs.user_split else None
    )
    batch_size = bench.get_batch_size(crop_config.size[0] if crop_config else 32)
    if crop_config:
        return bench.inputs.sample_split(batch_count * batch_size), crop_config, batch_size
    split = Split.from_source(
        "sample",
        ArraySource(bench.inputs.generate_crops(batch_count * batch_size, 32, 32)),
        np.arange(batch_count * batch_size) % 10,
        tuple("0123456789"),
    )
    return split, resolve_crop_config(split, None, None), batch_size


def _build_model(bench: BenchmarkContext, split: Split, size: tuple[int, int]) -> torch.nn.Module:
    model = create_model(bench.settings.model or DEFAULT_MODEL, len(split.classes), image_size=size)
    return model.to(bench.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def benchmark_training(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time training steps fed by the loader, against the same number on one cached batch."""
    split, crop_config, batch_size = build_training_split(bench)
    precision = resolve_precision("auto", bench.device)
    settings = build_train_settings({"data": "bench"})
    task = Classification(settings)
    objective = Objective(task.metric, task.losses, task.scores)
    trainer = Trainer(
        _build_model(bench, split, crop_config.size),
        objective,
        settings,
        DistributedContext(bench.device),
        precision,
    )
    torch.backends.cudnn.benchmark = True

    wait_seconds: dict[Any, float] = defaultdict(float)
    total_seconds: dict[Any, float] = defaultdict(float)

    def run_steps(name: str, batches: Any) -> int:
        count = 0
        start_time = request_time = time.perf_counter()
        for images, labels in batches:
            wait_seconds[name] += time.perf_counter() - request_time
            trainer.step(StepInputs(images, labels, labels), len(labels), lr=1e-4)
            count = count + len(labels)
            request_time = time.perf_counter()
        total_seconds[name] += time.perf_counter() - start_time
        return count

    loaders = {
        name: build_loader(
            bench, split, Augment(name), batch_size, crop=crop_config, dtype=PRECISIONS[precision]
        )
        for name in bench.degradations
    }
    first_loader = next(iter(loaders.values()))
    batch_sources: dict[str, Any] = {"cached batch": [next(iter(first_loader))] * len(first_loader)}
    batch_sources |= {f"loader, {name}": loader for name, loader in loaders.items()}
    for batch_source in batch_sources.values():  # compiling and decoding are excluded from the wait time
        build_epoch_workload(batch_source)()
    rows = bench.extend_timeout().measure_rows(
        {name: partial(run_steps, name, batch_source) for name, batch_source in batch_sources.items()},
        size=crop_config.size[0],
        batch=batch_size,
    )
    for row in rows[1:]:
        wait_fraction = wait_seconds[row["contender"]] / total_seconds[row["contender"]]
        row["note"] = f"{_format_overhead(row)}; {wait_fraction:.2%} of the host's time was in the loader"
    yield rows


def benchmark_sweep(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time a sweep of seven levels and clean images, against as many forward passes on a cached batch."""
    split, crop_config, batch_size = build_training_split(bench)
    model = _build_model(bench, split, crop_config.size).eval()
    loader = build_loader(bench, split, None, batch_size, crop=crop_config)
    cached = next(iter(loader))[0]

    def run_forward_passes() -> int:
        with torch.no_grad(), disable_tf32():
            return sum(len(model(cached)) for _ in range(8 * len(loader)))

    def run_sweep(name: str) -> int:
        levels = Augment(name).levels
        selected_levels = [levels[index] for index in np.linspace(0, len(levels) - 1, 7, dtype=int)]
        return int(
            sweep(
                model,
                None,
                name,
                selected_levels,
                split=split,
                mean=MEAN,
                std=STD,
                crop=crop_config,
                batch_size=batch_size,
                precision=32,
                cuda_graph=False,
                device=bench.device,
            )["n"].sum()
        )

    workloads: dict[str, Workload] = {
        "forward passes alone": run_forward_passes,
        **{f"sweep, {name}": partial(run_sweep, name) for name in bench.degradations},
    }
    rows = bench.extend_timeout().measure_rows(workloads, size=crop_config.size[0], batch=batch_size)
    yield [rows[0], *(row | {"note": _format_overhead(row)} for row in rows[1:])]


_STARTUP_SCRIPT = """
import sys, time, numpy, torch
torch.zeros(1, device=sys.argv[1])
started = time.perf_counter()
import dalideg
data = numpy.zeros((128, 32, 32, 3), "uint8"), numpy.zeros(128, int)
next(iter(dalideg.Loader(data, dalideg.Augment(), device=sys.argv[1])))[0].cpu()
print(time.perf_counter() - started)
"""


def benchmark_startup(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time `import dalideg` and a Loader's first batch, in a new process with a warm kernel cache."""
    command = [sys.executable, "-c", _STARTUP_SCRIPT, str(bench.device)]
    seconds = [
        json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        for _ in range(min(bench.timer.repeats, 3))
    ]
    yield [
        {
            "contender": "import to first batch",
            "device": bench.device.type,
            "threads": get_thread_count(),
            "unit": "s",
            **summarize_samples(seconds),
        }
    ]
