"""Read decoded pixels: an (images, labels) pair, or an .npz file."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.data.dataset import MAX_CLASS_INDEX, Dataset, make_numbered_classes
from dalideg.data.source import ArraySource
from dalideg.data.split import Split
from dalideg.data.split_names import SPLIT_NAMES
from dalideg.engines.pixels import to_nhwc


def from_arrays(
    name: str, splits: Mapping[str, tuple[Any, Any]], classes: Sequence[str] | None = None
) -> Dataset:
    validated = {}
    for split, (images, labels) in splits.items():
        origin = name if split == "all" else f"the {split} split of {name}"
        try:
            validated[split] = _validate_arrays(
                images, labels, len(classes) if classes else MAX_CLASS_INDEX + 1
            )
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
    names = tuple(
        classes or make_numbered_classes(max(int(labels.max()) for _, labels in validated.values()) + 1)
    )
    if len(set(names)) < len(names):
        raise InputError(f"{name} gives two classes the same name")
    return Dataset(
        name,
        {
            split: Split.from_source(split, ArraySource(images), labels, names)
            for split, (images, labels) in validated.items()
        },
    )


def _validate_arrays(images: Any, labels: Any, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    labels = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    if labels.size == 0:
        raise InputError("it is empty")
    pixels = np.asarray(to_nhwc(images.cpu() if isinstance(images, torch.Tensor) else images))
    if labels.shape not in ((len(pixels),), (len(pixels), 1)):
        raise InputError(f"there are {len(pixels)} images, but the labels have shape {labels.shape}")
    if labels.dtype.kind not in "iubf" or (labels % 1 != 0).any():
        raise InputError(f"labels must be integers, not {labels.dtype} such as {labels.flat[0]!s}")
    if labels.min() < 0 or labels.max() >= class_count:
        raise InputError(f"labels must be from 0 to {class_count - 1}; got {labels.min()} to {labels.max()}")
    return pixels, labels.astype(np.int64).ravel()


def read_array_pair(images: Any, labels: Any) -> Dataset:
    return replace(from_arrays("the data", {"all": (images, labels)}), holds_out=False)


def _find_array_names(path: Path, stored: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Return the names of each split's image array and label array."""
    names_by_split: dict[str, tuple[str, str]] = {}
    for word, split in SPLIT_NAMES.items():
        for names in ((f"{word}_x", f"{word}_y"), (f"x_{word}", f"y_{word}")):
            if stored.keys() & set(names) and names_by_split.setdefault(split, names) != names:
                raise InputError(
                    f"{path} has two sets of arrays for {split}: {names_by_split[split][1]} and {names[1]}"
                )
    return names_by_split


def read_npz(path: Path) -> Dataset:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            stored = {key.lower(): key for key in file.files}
            splits = {
                split: (file[stored[images]], file[stored[labels]])
                for split, (images, labels) in _find_array_names(path, stored).items()
            }
            classes = file[stored["classes"]].astype(str).ravel().tolist() if "classes" in stored else None
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} has no array {error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz of plain arrays: {error}") from error
    if not splits:
        raise InputError(
            f"{path} must contain train_x, train_y, test_x and test_y; it has {', '.join(stored)}"
        )
    return from_arrays(str(path), splits, classes)
