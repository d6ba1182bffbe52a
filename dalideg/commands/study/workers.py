"""Run each cell of a study in a separate local process, so that one failure does not stop the others."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.base.exit_status import OUT_OF_MEMORY_MESSAGE, run_with_exit_status
from dalideg.base.threads import get_thread_count
from dalideg.commands.study.cell import (
    CellResult,
    get_log_path,
    read_failure_message,
    redirect_output,
    run_cell,
)
from dalideg.commands.study.flags import StudySettings
from dalideg.commands.study.gpu_sharing import SAMPLE_INTERVAL_SECONDS, GpuMonitor
from dalideg.commands.study.grid import StudyCell
from dalideg.runs.run_directory import CONFIG_FILE


@dataclass
class _Job:
    process: Any
    cell: StudyCell
    device: str | None
    start_time: float
    has_shared_device: bool = False


def assign_slots(cells: Sequence[StudyCell], settings: StudySettings) -> Counter[str | None]:
    """Return how many cells run at a time on each device. The device None keeps a cell's setting."""
    names = {cell.training.run.device for cell in cells}
    on_gpus = all(resolve_device(name).type == "cuda" for name in names) and names <= {"auto", "cuda"}
    if settings.gpus_per_run and not on_gpus:
        raise InputError("gpus_per_run needs a GPU, and device auto or cuda in every run")
    devices: list[str | None] = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if on_gpus else [None]
    )
    slot_count = settings.jobs or len(devices)
    if settings.gpus_per_run:
        capacity = len(devices) * int(1 / settings.gpus_per_run)
        slot_count = min(settings.jobs or capacity, capacity)
    return Counter(devices[index % len(devices)] for index in range(min(slot_count, len(cells))))


def _terminate_with_parent() -> None:
    """Send SIGTERM to this worker when its parent exits, so that it saves its state and stops."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _run_worker(
    cell: StudyCell,
    output_directory: Path,
    device: str | None,
    thread_count: int | None,
    environment: dict[str, str],
) -> None:
    os.environ.clear()
    os.environ.update(environment)  # the fork server's may be that of an earlier study
    redirect_output(get_log_path(output_directory, cell))
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    sys.exit(run_with_exit_status(lambda: run_cell(cell, output_directory, device, thread_count)))


def _start_job(cell: StudyCell, output_directory: Path, device: str | None, slot_count: int) -> _Job:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    thread_count = max(get_thread_count() // slot_count, 1) if slot_count > 1 else None
    process = context.Process(
        target=_run_worker, args=(cell, output_directory, device, thread_count, dict(os.environ))
    )
    process.start()
    log_path = get_log_path(output_directory, cell)
    print(f"Started {cell.name}{f' on {device}' if device else ''}; see {log_path}", flush=True)
    return _Job(process, cell, device, time.monotonic())


def run_cells_locally(
    cells: Sequence[StudyCell], output_directory: Path, settings: StudySettings
) -> Generator[CellResult, None, None]:
    """Yield each cell's result as it ends.

    Without `jobs` or `gpus_per_run`, a GPU that its cells underuse gets another. If a cell then runs out of
    memory, it resumes, and every GPU returns to one cell at a time.
    """
    slots = assign_slots(cells, settings)
    is_adaptive = None not in slots and not (settings.jobs or settings.gpus_per_run)
    monitor = GpuMonitor() if is_adaptive else None
    pending = list(cells)
    jobs: list[_Job] = []
    try:
        while pending or jobs:
            while pending and (idle_slots := slots - Counter(job.device for job in jobs)):
                device = idle_slots.most_common(1)[0][0]
                jobs.append(_start_job(pending.pop(0), output_directory, device, slots.total()))
                for job in jobs:
                    job.has_shared_device |= job.device == device and slots[device] > 1
            timeout = SAMPLE_INTERVAL_SECONDS if monitor and pending else None
            sentinels = wait([job.process.sentinel for job in jobs], timeout)
            if monitor and not sentinels:
                process_ids = {
                    str(device): [job.process.pid for job in jobs if job.device == device] for device in slots
                }
                starting = {
                    job.device
                    for job in jobs
                    if not (output_directory / job.cell.name / CONFIG_FILE).exists()
                }
                slots.update(monitor.find_underused_devices(process_ids, starting))
            for job in [job for job in jobs if job.process.sentinel in sentinels]:
                job.process.join()
                jobs.remove(job)
                status = job.process.exitcode
                message = (
                    read_failure_message(get_log_path(output_directory, job.cell), status) if status else None
                )
                if is_adaptive and job.has_shared_device and message == OUT_OF_MEMORY_MESSAGE:
                    print(
                        f"{job.cell.name} ran out of memory on a shared GPU, and will resume alone",
                        flush=True,
                    )
                    monitor, slots = None, Counter(slots.keys())
                    pending.insert(0, job.cell)
                else:
                    yield CellResult(job.cell, message, time.monotonic() - job.start_time)
    finally:
        for job in jobs:
            job.process.terminate()  # it saves its state first
        for job in jobs:
            job.process.join()
