"""Detect the GPUs on which one more concurrent job would raise a study's throughput.

Processes take turns on a GPU, so another job helps only while the GPU waits for the host.
"""

import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import torch

from dalideg.base.threads import get_cpu_count

SAMPLE_INTERVAL_SECONDS = 1.0
WINDOW_SAMPLES = 5
MAX_JOBS_PER_GPU = 4
MAX_UTILIZATION = 0.7  # the fraction of time in which a kernel runs
MAX_MEMORY_FRACTION = 0.8  # with one more job like the current ones


class GpuSample(NamedTuple):
    utilization: float
    memory_fraction: float


def query_gpus() -> dict[str, GpuSample]:
    """Return a sample of each visible GPU that several processes can use, and that reports its load."""
    fields = "uuid,compute_mode,utilization.gpu,memory.used,memory.total"
    try:
        output = subprocess.check_output(
            ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"], text=True, timeout=10
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    devices_by_uuid = {
        f"GPU-{torch.cuda.get_device_properties(index).uuid}": f"cuda:{index}"
        for index in range(torch.cuda.device_count())
    }
    samples = {}
    for line in output.splitlines():
        with suppress(ValueError):  # under MIG, values are [N/A]
            uuid, compute_mode, utilization, used, total = line.split(", ")
            if uuid in devices_by_uuid and compute_mode == "Default":
                samples[devices_by_uuid[uuid]] = GpuSample(int(utilization) / 100, int(used) / int(total))
    return samples


class GpuMonitor:
    def __init__(self) -> None:
        self._windows: dict[tuple[int, ...], list[GpuSample]] = {}  # by the process ids on a device
        self._processes: dict[int, Any] = {}

    def _measure_cores_per_job(self, process_ids: Sequence[int]) -> float:
        """Return the mean CPU load of the processes since the previous call, which is at least 1."""
        import psutil

        load = 0.0
        for process_id in process_ids:
            with suppress(psutil.Error):
                if process_id not in self._processes:
                    self._processes[process_id] = psutil.Process(process_id)
                load += self._processes[process_id].cpu_percent() / 100
        return max(load / len(process_ids), 1)

    def find_underused_devices(
        self, process_ids: Mapping[str, Sequence[int]], starting_devices: Collection[str | None]
    ) -> list[str]:
        """Take a sample, and return the devices that have the time, memory and CPUs for one more job.

        Args:
            process_ids: The jobs on each device.
            starting_devices: The devices with a job that is not training yet, whose load is uninformative.
        """
        all_ids = [process_id for ids in process_ids.values() for process_id in ids]
        spare_job_count = int(get_cpu_count() / self._measure_cores_per_job(all_ids)) - len(all_ids)
        previous_windows, self._windows = self._windows, {}
        underused = []
        for device, sample in query_gpus().items():
            ids = tuple(process_ids.get(device, ()))
            if not 0 < len(ids) < MAX_JOBS_PER_GPU or device in starting_devices:
                continue
            window = self._windows[ids] = [*previous_windows.get(ids, ()), sample][-WINDOW_SAMPLES:]
            utilizations, memory_fractions = zip(*window, strict=True)
            if (
                len(window) == WINDOW_SAMPLES
                and fmean(utilizations) < MAX_UTILIZATION
                and max(memory_fractions) * (len(ids) + 1) / len(ids) < MAX_MEMORY_FRACTION
            ):
                underused.append(device)
        return underused[: max(spare_job_count, 0)]
