"""Mirror a run directory to experiment trackers. Each has a module here and an entry in `_CLASS_NAMES`."""

import logging
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from dalideg.base.errors import InputError, check_name, import_extra
from dalideg.base.files import encode_json, get_cache_directory, read_json, write_atomically
from dalideg.base.signals import Terminated
from dalideg.runs import run_directory as runs
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.settings import TrainSettings
from dalideg.runs.sweeps import CURVE_FILE, GRID_FILE, PLOT_FILE, REPORT_PAGE_FILE
from dalideg.training.trackers.background import BackgroundSender
from dalideg.training.trackers.tracker import Rows, Status, Tracker

logger = logging.getLogger("dalideg")

TRACKER_FILE = "tracker.json"
# A scheduler follows its signal with SIGKILL, so a stopped run waits only briefly.
CLOSE_TIMEOUT_SECONDS: dict[Status, float] = {"finished": 60.0, "failed": 10.0, "killed": 5.0}
_CLASS_NAMES = {"tensorboard": "TensorBoardTracker", "mlflow": "MlflowTracker", "wandb": "WandbTracker"}
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # BackgroundSender retries
    "WANDB_ERROR_REPORTING": "false",
}


def list_tracker_names(settings: TrainSettings) -> list[str]:
    return list(dict.fromkeys([*(settings.run.logger or ()), *["tensorboard"] * settings.run.tensorboard]))


def check_trackers(names: Sequence[str]) -> None:
    """Raise InputError unless each tracker in `names` is installed and has a destination."""
    for name in names:
        check_name("logger", name, _CLASS_NAMES)
        if not find_spec(name):
            import_extra(name, name)
    if "mlflow" in names and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError("--logger mlflow needs MLFLOW_TRACKING_URI, such as http://localhost:5000")


def _read_run_id(directory: Path) -> str:
    run_id = str(read_json(directory / TRACKER_FILE, "run_id")["run_id"])
    if not run_id.isalnum():
        raise InputError(f"{directory / TRACKER_FILE} is damaged: run_id must be alphanumeric")
    return run_id


def _get_usage_record_path(run_id: str, name: str) -> Path:
    return get_cache_directory() / "tracked" / f"{run_id}-{name}"


def list_used_trackers(directory: Path) -> list[str]:
    """Return the trackers to which this user has logged `directory`, and that are still configured.

    The records are in the cache directory, so that another user's run cannot cause an upload.
    """
    if not (directory / TRACKER_FILE).exists():
        return []
    run_id = _read_run_id(directory)
    names = []
    for name in _CLASS_NAMES:
        if _get_usage_record_path(run_id, name).exists():
            try:
                check_trackers([name])
                names.append(name)
            except InputError as error:
                logger.warning("The results are not logged to %s: %s.", name, error)
    return names


class TrackerGroup:
    """Forwards each call to the trackers `names` of one directory."""

    def __init__(self, directory: OutputDirectory, names: Sequence[str]) -> None:
        self._directory = directory
        self._local_trackers: list[Tracker] = []
        self._senders: dict[str, BackgroundSender] = {}
        if names and not (directory / TRACKER_FILE).exists():
            directory.write(TRACKER_FILE, encode_json({"run_id": uuid.uuid4().hex}))
        for name in names:
            os.environ.update(_DEFAULT_ENVIRONMENT | dict(os.environ))
            tracker_class = getattr(import_module(f"{__name__}.{name}_tracker"), _CLASS_NAMES[name])
            tracker = tracker_class(directory, _read_run_id(directory.path))
            with suppress(OSError):  # without a writable cache, eval needs --logger
                write_atomically(_get_usage_record_path(tracker.run_id, name), b"")
            if tracker.is_remote:
                self._senders[name] = BackgroundSender(name, tracker)
            else:
                self._local_trackers.append(tracker)

    def submit(self, method: str, argument: Any) -> None:
        for tracker in self._local_trackers:
            getattr(tracker, method)(argument)
        for sender in self._senders.values():
            sender.submit(method, argument)

    def log_epochs(self, rows: Rows) -> None:
        self.submit("log_epochs", list(rows))

    def close(self, status: Status) -> None:
        self.submit("close", status)
        for name, sender in self._senders.items():
            if not sender.wait_until_sent(CLOSE_TIMEOUT_SECONDS[status]):
                logger.warning(
                    "%s did not receive all of %s. Resuming or evaluating it sends the rest.",
                    name,
                    self._directory.path,
                )


@contextmanager
def open_trackers(
    directory: OutputDirectory, names: Sequence[str], settings: Mapping[str, Any]
) -> Iterator[TrackerGroup]:
    """Start or continue the directory's run in each tracker of `names`, and log `settings`."""
    trackers = TrackerGroup(directory, names)
    status: Status = "failed"
    try:
        trackers.submit("log_settings", settings)
        yield trackers
        status = "finished"
    except Terminated:
        status = "killed"
        raise
    finally:
        trackers.close(status)


def log_results(
    directory: Path, names: Sequence[str], settings: Mapping[str, Any], report_directory: Path | None = None
) -> None:
    """Log the epochs, curves and report that `directory` has to the trackers `names`.

    Args:
        directory: A run, a sweep or a study.
        names: The trackers.
        settings: The flat settings to log, unless `directory` is a run, which has its own.
        report_directory: The directory of report.html. Default: `directory`.
    """
    if not names:
        return
    if is_run := (directory / runs.CONFIG_FILE).exists():
        settings = runs.get_stored_settings(runs.read_settings(directory))
    with open_trackers(OutputDirectory(directory), names, settings) as trackers:
        if is_run and (directory / runs.LOG_FILE).exists():
            log = pd.read_csv(directory / runs.LOG_FILE)
            trackers.log_epochs([row.dropna().to_dict() for _, row in log.iterrows()])  # type: ignore[misc]
        if (directory / CURVE_FILE).exists():
            trackers.submit("log_curves", pd.read_csv(directory / CURVE_FILE))
        paths = [directory / name for name in (CURVE_FILE, GRID_FILE, PLOT_FILE)]
        paths.append((report_directory or directory) / REPORT_PAGE_FILE)
        trackers.submit("log_files", list(filter(Path.exists, paths)))
