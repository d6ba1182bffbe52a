"""Choose and check output paths."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile

from dalideg.base.errors import InputError
from dalideg.base.urls import is_url, redact_credentials


def get_runs_directory() -> Path:
    """Return the parent of every default output directory."""
    return Path(os.environ.get("DALIDEG_RUNS") or "runs")


def find_unused_run_directory(name: str) -> Path:
    """Return the first of runs/NAME, runs/NAME-2, runs/NAME-3, ... that does not exist."""
    directories = (
        get_runs_directory() / (name if number == 1 else f"{name}-{number}") for number in count(1)
    )
    return next(directory for directory in directories if not directory.exists())


def check_writable(output_path: str | os.PathLike[str]) -> None:
    """Raise InputError unless a file can be created at or under `output_path`. Nothing is left on disk."""
    if is_url(output_path):
        raise InputError(f"out must be a local path; got the URL {redact_credentials(str(output_path))}")
    path = Path(output_path).expanduser().absolute()
    directory = path if os.path.isdir(path) else next(filter(os.path.lexists, path.parents))
    try:
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {directory} is not writable ({error.strerror}); choose another --out"
        ) from error


def check_outside_data(output_path: Path, data_directories: Iterable[Path]) -> None:
    """Raise InputError if `output_path` is inside one of `data_directories`."""
    for directory in data_directories:
        if output_path.resolve().is_relative_to(directory.resolve()):
            raise InputError(
                f"{output_path} is inside the data {directory}, where its files would become samples; "
                "choose another --out"
            )


def check_new_file(output_path: Path, data_directories: Iterable[Path]) -> None:
    """Raise InputError if `output_path` exists or is inside one of `data_directories`."""
    check_outside_data(output_path, data_directories)
    if os.path.lexists(output_path):
        raise InputError(f"{output_path} already exists; choose another --out")
