"""Train and sweep one cell of a study in the current process."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dalideg.base.errors import InputError
from dalideg.base.locks import hold_lock
from dalideg.base.plugins import load_plugins
from dalideg.base.settings import replace_settings
from dalideg.commands.eval.command import run as evaluate
from dalideg.commands.study.completion import is_finished, mark_finished
from dalideg.commands.study.grid import StudyCell
from dalideg.data.remote.requests import DEFAULT_TIMEOUT_SECONDS, TIMEOUT_VARIABLE
from dalideg.runs import run_directory as runs
from dalideg.runs.settings import TrainSettings
from dalideg.tasks import find_task
from dalideg.tasks.hold_out import select_hold_out
from dalideg.tasks.train import resolve_paths, run_training

LOG_DIRECTORY = "logs"


class CellResult(NamedTuple):
    cell: StudyCell
    error_message: str | None
    seconds: float


def get_log_path(output_directory: Path, cell: StudyCell) -> Path:
    return output_directory / LOG_DIRECTORY / f"{cell.name}.log"


def redirect_output(log_path: Path) -> None:
    """Append this process's stdout and stderr to `log_path`."""
    with open(log_path, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


def read_failure_message(log_path: Path, status: int) -> str:
    """Return the terminating signal, or else the last non-empty line of the worker's log."""
    if status < 0:
        return f"killed by signal {-status}"
    lines = log_path.read_text(errors="replace").split("\n") if log_path.exists() else []
    return next((line for line in reversed(lines) if line.strip()), f"status {status}").removeprefix(
        "error: "
    )


def _train_unless_finished(settings: TrainSettings, directory: Path) -> None:
    """Train or resume. For a finished run without trainer state, verify its settings and data instead."""
    if (directory / runs.CONFIG_FILE).exists():
        stored = runs.read_settings(directory)
        settings = replace_settings(settings, hold_out_copies=stored.data.hold_out_copies)
    if (directory / runs.STATE_FILE).exists() or not (directory / runs.WEIGHTS_FILE).exists():
        run_training(settings)
        return
    task = find_task(settings.run.task)(resolve_paths(settings))
    fingerprints = task.compute_fingerprints(task.build_datasets(partial(select_hold_out, task, directory)))
    same_data = runs.read_weights(directory)[0].training_data == fingerprints["train data"]
    if (
        not same_data
        or replace_settings(task.settings, data=stored.data.name).get_experiment_settings()
        != stored.get_experiment_settings()
    ):
        raise InputError(
            f"{directory} holds a run with other settings or data. A new run needs another --out"
        )


def run_cell(
    cell: StudyCell, output_directory: Path, device: str | None = None, thread_count: int | None = None
) -> None:
    """Train or resume `cell`, and sweep it. Wait for a process that is still running it, and never repeat it.

    Args:
        cell: The cell.
        output_directory: The study's directory.
        device: Overrides the cell's device.
        thread_count: Overrides torch's number of threads.
    """
    if thread_count:
        torch.set_num_threads(thread_count)
    os.environ.setdefault(TIMEOUT_VARIABLE, str(DEFAULT_TIMEOUT_SECONDS))  # it may start during an outage
    device_override: dict[str, Any] = {"device": device} if device else {}
    directory = output_directory / cell.name
    load_plugins(cell.training.degradation.plugin)
    with hold_lock(output_directory / LOG_DIRECTORY / f".{cell.name}.lock"):
        if is_finished(cell, directory, {}):
            print(f"{cell.name} has already finished.", flush=True)
            return
        _train_unless_finished(
            replace_settings(cell.training, out=str(directory), resume=True, **device_override), directory
        )
        for sweep in cell.sweeps:
            root = sweep.sweep.samples.data_root or cell.training.data.data_root
            evaluate(replace_settings(sweep, run=str(directory), data_root=root, **device_override))
        mark_finished(cell, directory)
