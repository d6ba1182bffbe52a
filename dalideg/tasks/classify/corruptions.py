"""Read the released files of the corruption benchmarks of Hendrycks and Dietterich (2019)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dalideg.base.errors import InputError
from dalideg.data.readers.arrays import from_arrays
from dalideg.data.readers.directories import read_class_directories
from dalideg.data.split import Split
from dalideg.degradations.corruptions import CORRUPTIONS

SEVERITIES = range(1, 6)


@dataclass(frozen=True)
class CorruptionBenchmark:
    has_class_directories: bool
    sets: dict[tuple[str, int], Callable[[], Split]]  # by corruption and severity


def find_benchmark(data: str) -> CorruptionBenchmark | None:
    """Return the benchmark in the directory `data`, or None if it has neither released layout."""
    root = Path(data).expanduser()
    if not root.is_dir():
        return None
    entries = {path.name.lower(): path for path in root.iterdir()}
    if files := {name: entries[f"{name}.npy"] for name in CORRUPTIONS if f"{name}.npy" in entries}:
        labels = entries.get("labels.npy", root / "labels.npy")
        sets = {
            (name, level): partial(_read_array_split, path, labels, level)
            for name, path in files.items()
            for level in SEVERITIES
        }
        return CorruptionBenchmark(False, dict(sets))
    # The archives are often unpacked into separate directories: noise, blur, weather, digital and extra.
    groups = [entries[name] for name in ("noise", "blur", "weather", "digital", "extra") if name in entries]
    entries |= {path.name.lower(): path for group in groups if group.is_dir() for path in group.iterdir()}
    directories = {
        (name, level): entries[name] / str(level)
        for name in CORRUPTIONS
        if name in entries
        for level in SEVERITIES
    }
    split_loaders = {
        key: partial(_read_directory_split, directory)
        for key, directory in directories.items()
        if any(directory.glob("*/"))
    }
    return CorruptionBenchmark(True, dict(split_loaders)) if split_loaders else None


def _read_directory_split(directory: Path) -> Split:
    return read_class_directories(directory).split("all")


def _read_array_split(path: Path, labels_path: Path, severity: int) -> Split:
    """Read one severity from an array that concatenates all five."""
    try:
        images, labels = (
            np.load(array_path, mmap_mode="r", allow_pickle=False) for array_path in (path, labels_path)
        )
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} or {labels_path.name} is not a plain NumPy array: {error}") from error
    if not images.ndim or len(images) % 5 or len(images) != labels.size:
        raise InputError(
            f"{path} has shape {images.shape}; expected five equal severities, {labels.size} images in all"
        )
    rows = slice((severity - 1) * len(images) // 5, severity * len(images) // 5)
    return from_arrays(str(path), {"all": (np.array(images[rows]), labels[rows])}).split()
