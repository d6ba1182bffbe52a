"""Time implementations in interleaved rounds, so that machine load affects all of them equally."""

import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing import forkserver

import numpy as np
import torch
from scipy import stats

Workload = Callable[[], int]  # returns the number of images that it processed
MIN_TIMING_SECONDS = 0.03
RATIO_TOLERANCE = 0.03  # the relative half-width of the intervals at which a comparison stops


@dataclass(frozen=True)
class Timer:
    device: torch.device
    repeats: int
    timeout: float  # seconds

    def compare_workloads(
        self, workloads: Mapping[str, Workload], seconds: float = MIN_TIMING_SECONDS
    ) -> dict[str, dict[str, float]]:
        """Return each workload's images per second, and the first workload's paired speedup over it."""
        for workload in workloads.values():
            self._measure_rate(workload, 0)
        rates: dict[str, list[float]] = {name: [] for name in workloads}
        reference_rates = next(iter(rates.values()))
        rng = random.Random(0)  # a fixed order would let a periodic disturbance bias one workload
        deadline = time.monotonic() + self.timeout
        while True:
            for name in rng.sample(list(workloads), len(workloads)):
                rates[name].append(self._measure_rate(workloads[name], seconds))
            results = {
                name: summarize_samples(samples) | compute_paired_ratio(reference_rates, samples)
                for name, samples in rates.items()
            }
            has_converged = all(
                result["ratio_high"] <= result["ratio"] * (1 + RATIO_TOLERANCE) for result in results.values()
            )
            if len(reference_rates) >= self.repeats and (has_converged or time.monotonic() > deadline):
                return results

    def _measure_rate(self, workload: Workload, seconds: float) -> float:
        self._synchronize()
        start_time = time.perf_counter()
        image_count = workload()
        while time.perf_counter() - start_time < seconds:
            image_count += workload()
        self._synchronize()
        return image_count / (time.perf_counter() - start_time)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def measure_bandwidth(self) -> float:
        """Return the bytes read and written per second by a copy that is larger than any cache."""
        source = torch.ones(
            1 << (30 if self.device.type == "cuda" else 28), dtype=torch.uint8, device=self.device
        )
        target = torch.ones_like(source)
        return self.compare_workloads({"copy": lambda: 2 * len(target.copy_(source))})["copy"]["median"]


def summarize_samples(values: list[float]) -> dict[str, float]:
    return {"median": float(np.median(values)), "low": float(min(values)), "high": float(max(values))}


def compute_paired_ratio(first: list[float], second: list[float]) -> dict[str, float]:
    """Return the geometric mean of `first / second`, with its 95% confidence interval."""
    logs = np.log(np.divide(first, second))
    half_width = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) if len(logs) > 1 else np.nan
    low, ratio, high = np.exp(logs.mean() + np.array([-half_width, 0, half_width])).tolist()
    return {"ratio": ratio, "ratio_low": low, "ratio_high": high}


def _set_affinity(cpu_ids: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpu_ids)


def pin_worker(cpu_ids: set[int], worker_index: int) -> None:
    """Give a DataLoader worker its parent's cores, since it inherits those of the fork server."""
    _set_affinity(cpu_ids)


@contextmanager
def limit_cores(count: int) -> Iterator[None]:
    """Pin every thread to `count` cores, so that background work counts toward the timing."""
    forkserver.ensure_running()  # started later, it would pin the workers of every later benchmark
    allowed = os.sched_getaffinity(0)
    _set_affinity(set(sorted(allowed)[:count]))
    try:
        with limit_threads(count):
            yield
    finally:
        _set_affinity(allowed)


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit torch (and therefore dalideg and its DALI graphs) and OpenCV to `count` threads."""
    setters = [(torch.set_num_threads, torch.get_num_threads())]
    if find_spec("cv2"):
        import cv2

        setters.append((cv2.setNumThreads, cv2.getNumThreads()))
    for setter, _ in setters:
        setter(count)
    try:
        yield
    finally:
        for setter, previous_count in setters:
            setter(previous_count)
