"""In-memory benchmarks: single degradations, the full augmentation, input types and thread scaling."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from dalideg.base.threads import get_thread_count
from dalideg.commands.bench.baselines import (
    MEAN,
    STD,
    AugmentationCase,
    Implementation,
    build_baselines,
    is_installed,
)
from dalideg.commands.bench.flags import BenchSettings
from dalideg.commands.bench.inputs import BenchmarkInputs
from dalideg.commands.bench.timing import Timer, Workload, limit_threads
from dalideg.degradations import references
from dalideg.degradations.mixtures import resolve_mixture
from dalideg.engines.pixels import to_channels_last, to_device
from dalideg.kernels import layout
from dalideg.loading.augment import Augment, degrade
from dalideg.loading.loader import Loader

ResultRow = dict[str, Any]
CPU_BATCH_PIXELS = 32 * 224 * 224
EPOCH_PIXELS = {
    "cpu": 1 << 22,
    "cuda": 1 << 28,
}  # enough to amortize per-epoch setup as in real training


@dataclass
class BenchmarkContext:
    """The settings, inputs and timer that all benchmarks share."""

    settings: BenchSettings
    inputs: BenchmarkInputs
    timer: Timer
    degradations: list[str]
    sizes: list[int]

    @property
    def device(self) -> torch.device:
        return self.timer.device

    @property
    def engines(self) -> list[str]:
        return ["fused", "dali"] if is_installed("nvidia.dali") else ["fused"]

    @cached_property
    def bandwidth(self) -> float:
        with limit_threads(1):
            return self.timer.measure_bandwidth()

    def extend_timeout(self) -> "BenchmarkContext":
        """Return a copy with 12 times the timeout, to resolve small differences between slow workloads."""
        return replace(self, timer=replace(self.timer, timeout=12 * self.timer.timeout))

    def get_batch_size(self, size: int) -> int:
        return self.settings.batch_size or (
            128 if self.device.type == "cuda" else int(np.clip(CPU_BATCH_PIXELS // size**2, 2, 128))
        )

    def measure_rows(
        self, workloads: Mapping[str, Workload], seconds: float | None = None, **columns: Any
    ) -> list[ResultRow]:
        """Time `workloads`, and return a row for each. Ratios are relative to the first."""
        rates = self.timer.compare_workloads(workloads, *([seconds] if seconds else []))
        columns = {"device": self.device.type, "threads": get_thread_count(), "unit": "img/s", **columns}
        return [{**columns, "contender": name, **rate} for name, rate in rates.items()]

    def build_loader_workload(self, name: str, size: int, engine: str = "fused") -> Workload:
        """Return a workload that runs one Loader epoch of full batches."""
        batch_size = self.get_batch_size(size)
        pixels = EPOCH_PIXELS[self.device.type] // (1 if engine == "fused" else 8)
        count = max(pixels // size**2 // batch_size, 1) * batch_size
        data = self.inputs.generate_crops(count, size, size), np.zeros(count, int)
        return build_epoch_workload(
            Loader(data, Augment(name, engine=engine), batch_size, device=self.device, mean=MEAN, std=STD)
        )


def build_epoch_workload(loader: Any) -> Workload:
    return lambda: sum(labels.shape[0] for _, labels in loader)


def _build_workload(implementation: Implementation) -> Workload:
    return lambda: len(implementation.run())


def get_evenly_spaced_levels(name: str, count: int) -> np.ndarray:
    """Return levels that cover the grid evenly, with shape (count,), or (count, steps) for a chain."""
    quantiles = (np.arange(count) + 0.5) / count
    levels = [
        np.array(step.grid)[(quantiles * len(step.grid)).astype(int)] for step in resolve_mixture(name).steps
    ]
    return levels[0] if len(levels) == 1 else np.column_stack(levels)


def _degrade_stepwise(images: Any, name: str, levels: np.ndarray) -> Any:
    for step, step_levels in zip(name.split("+"), levels.T, strict=True):
        images = degrade(images, step, step_levels)
    return images


def _annotate_rows(
    rows: list[ResultRow],
    implementations: dict[str, Implementation],
    bench: BenchmarkContext,
    bytes_per_image: int,
) -> list[ResultRow]:
    """Add each implementation's note, and its fraction of the memory bandwidth."""
    for row in rows:
        implementation = implementations.get(row["contender"], Implementation(list))
        row["note"] = implementation.note
        if implementation.on_cpu and bench.device.type != "cpu":
            row["device"] = "cpu"
        else:
            row["bandwidth"] = row["median"] * bytes_per_image / bench.bandwidth
    return rows


def benchmark_degradations(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time `degrade` on every image of a batch, uint8 to uint8, with levels that cover the grid."""
    for size in bench.sizes:
        images = bench.inputs.generate_crops(bench.get_batch_size(size), size, size)
        device_images: Any = (
            images if bench.device.type == "cpu" else to_channels_last(to_device(images, bench.device))
        )
        for name in bench.degradations:
            levels = get_evenly_spaced_levels(name, len(images))
            with limit_threads(1):
                implementations = {
                    f"dalideg {engine}": Implementation(
                        partial(degrade, device_images, name, levels, engine=engine)
                    )
                    for engine in bench.engines
                }
                if "+" in name:
                    implementations["fused, a step at a time"] = Implementation(
                        partial(_degrade_stepwise, device_images, name, levels)
                    )
                implementations |= build_baselines(AugmentationCase(name, images, levels, None, bench.device))
                rows = bench.measure_rows(
                    {key: _build_workload(implementation) for key, implementation in implementations.items()},
                    degradation=name,
                    size=size,
                    batch=len(images),
                )
            if name in ("jpeg", "blur"):
                reference = torch.from_numpy(
                    np.stack([references.degrade(name, *pair) for pair in zip(images, levels, strict=True)])
                )
                for row in rows:
                    out = torch.as_tensor(implementations[row["contender"]].run()).cpu()
                    out = out if out.shape == reference.shape else out.permute(0, 2, 3, 1)
                    row["max_error"] = int((out.int() - reference).abs().max())
            yield _annotate_rows(rows, implementations, bench, 2 * images[0].size)


def build_augmentation_case(name: str, images: np.ndarray, device: torch.device) -> AugmentationCase:
    """Sample a plan with `Augment`, then degrade exactly half of the batch at evenly spaced levels."""
    augment = Augment(name)
    count = len(images)
    plan = augment.plan(np.arange(count), 0, np.array([images.shape[1:3]]))
    degraded = np.arange(count) % 2 == 0
    plan.rows[:, layout.OUTSIDE] = np.where(degraded, layout.DEGRADED, layout.CLEAN)
    plan.rows[:, layout.INSIDE] = np.where(degraded, layout.CLEAN, layout.ERASED)
    levels = np.repeat(get_evenly_spaced_levels(name, degraded.sum()), 2)[:count]
    plan.rows[:, layout.LEVEL] = [augment.levels.index(level) for level in levels]
    return AugmentationCase(name, images, levels, plan, device)


def _build_augment_workload(name: str, images: np.ndarray, device: torch.device) -> Workload:
    """Return one `Augment` call on a tensor, normalized by torch."""
    augment, batch = Augment(name, seed=0), to_channels_last(to_device(images, device))
    mean, std = (torch.tensor(values, device=device)[:, None, None] for values in (MEAN, STD))
    offset, scale = -mean / std, 1 / (255 * std)
    return lambda: len(torch.addcmul(offset, augment(batch), scale))


def benchmark_augmentation(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time flip, erase-cutblur, crop and normalization. dalideg's `Loader` also shuffles and plans."""
    for size in bench.sizes:
        batch_size = bench.get_batch_size(size)
        # A batch of one is degraded half of the time, so baselines get at least two images.
        images = bench.inputs.generate_crops(max(batch_size, 2), size, size)
        for name in bench.degradations:
            with limit_threads(1):
                baselines = build_baselines(build_augmentation_case(name, images, bench.device))
                workloads = {
                    f"dalideg {engine}": bench.build_loader_workload(name, size, engine)
                    for engine in bench.engines
                }
                if bench.device.type == "cuda":
                    workloads["dalideg Augment"] = _build_augment_workload(name, images, bench.device)
                rows = bench.measure_rows(
                    workloads | {key: _build_workload(baseline) for key, baseline in baselines.items()},
                    degradation=name,
                    size=size,
                    batch=batch_size,
                )
            yield _annotate_rows(rows, baselines, bench, 5 * images[0].size)


def benchmark_interfaces(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time `Augment`, uint8 to uint8, on each input type, at an odd non-square size."""
    size = bench.sizes[len(bench.sizes) // 2]
    images = bench.inputs.generate_crops(bench.get_batch_size(size), size - 3, size + 5)
    channels_last = to_channels_last(to_device(images, bench.device))
    inputs: dict[str, Any] = {
        "NumPy": images,
        "torch channels-last": channels_last,
        "torch contiguous": channels_last.contiguous(),
        "NumPy, one image": images[:1],
    }
    for name in bench.degradations:
        with limit_threads(1):
            augment = Augment(name)
            workloads = {
                f"Augment, {input_type}": _build_workload(Implementation(partial(augment, batch)))
                for input_type, batch in inputs.items()
            }
            rows = bench.measure_rows(workloads, degradation=name, size=size, batch=len(images))
        yield [row | {"device": "cpu"} if "NumPy" in row["contender"] else row for row in rows]


def benchmark_threads(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time the full augmentation on all threads and on one."""
    if bench.device.type != "cpu" or get_thread_count() < 2:
        return

    max_threads = get_thread_count()

    def run_with_threads(count: int, workload: Workload) -> int:
        with limit_threads(count):
            return workload()

    for size in bench.sizes:
        for name in bench.degradations:
            workload = bench.build_loader_workload(name, size)
            rows = bench.measure_rows(
                {
                    f"{max_threads} threads": partial(run_with_threads, max_threads, workload),
                    "one thread": partial(run_with_threads, 1, workload),
                },
                degradation=name,
                size=size,
                batch=bench.get_batch_size(size),
            )
            yield [row | {"threads": count} for row, count in zip(rows, (max_threads, 1), strict=True)]
