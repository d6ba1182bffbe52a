"""Resolve `--data` and index it. Each format has a module in this package and an entry in `READERS`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dalideg.base.data_options import PATH_OPTIONS, join_options, split_options
from dalideg.base.errors import InputError, format_suggestion
from dalideg.base.urls import is_url
from dalideg.data.dataset import Dataset
from dalideg.data.intensity_window import apply_intensity_window
from dalideg.data.readers.arrays import read_array_pair, read_npz
from dalideg.data.readers.datasets import is_map_style, read_dataset_objects
from dalideg.data.readers.directories import read_class_directories, read_directory
from dalideg.data.readers.downloads import load_cifar, load_tiny_imagenet, resolve_data_root
from dalideg.data.readers.manifest import is_manifest, read_manifest
from dalideg.data.readers.packs import is_pack, read_pack
from dalideg.data.readers.parquet import has_image_column, read_parquet
from dalideg.data.readers.shards import is_shard_pattern, read_shard_pattern
from dalideg.data.remote import resolve_location, to_path

DATA_NAMES = ("digits", "cifar10", "cifar100", "tiny-imagenet")
_DIGITS = re.compile(r"digits(?::(\d{1,9}))?")
_LAYOUT_PREFIX = re.compile(r"(classes|clean):(.+)", re.DOTALL)


class Reader(NamedTuple):
    description: str
    matches: Callable[[Path], bool]
    read: Callable[[Path], Dataset]


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and path.is_file()


READERS = [
    Reader("a pack", is_pack, lambda path: read_pack(path, open_data)),
    Reader("a directory", lambda path: path.is_dir(), read_directory),
    Reader("a .csv manifest", is_manifest, read_manifest),
    Reader("a .parquet file", _is_parquet, lambda path: _read_with_options(path, {})),
    Reader("an .npz file", lambda path: path.suffix.lower() == ".npz" and path.exists(), read_npz),
    Reader("an uncompressed .tar shard", is_shard_pattern, read_shard_pattern),
]


def register_reader(
    description: str, matches: Callable[[Path], bool], read: Callable[[Path], Dataset]
) -> None:
    """Register a data format, which takes precedence over those already registered.

    Args:
        description: The format's name in error messages. A reader with the same description is replaced.
        matches: Returns whether a path has this format.
        read: Indexes a path, typically by calling `from_named_samples`.
    """
    READERS[:] = [
        Reader(description, matches, read),
        *(reader for reader in READERS if reader.description != description),
    ]


def split_layout_prefix(data: str | os.PathLike[str]) -> tuple[str, str]:
    """Split `classes:PATH` or `clean:PATH` into prefix and path. The prefix is "" if absent."""
    match = _LAYOUT_PREFIX.fullmatch(os.fspath(data))
    return (match[1], match[2]) if match and not os.path.exists(data) else ("", os.fspath(data))


def resolve_data_name(data: str | os.PathLike[str]) -> str:
    """Return `data` with absolute paths and normalized URLs. A built-in dataset's name is unchanged."""
    if isinstance(data, str) and (data in DATA_NAMES or _DIGITS.fullmatch(data)):
        return data
    name, options = split_options(data)
    prefix, path = split_layout_prefix(name)
    options |= {key: resolve_location(options[key]) for key in PATH_OPTIONS if key in options}
    return join_options((prefix and f"{prefix}:") + resolve_location(path), options)


def get_pattern_root(path: Path) -> Path:
    """Return the longest prefix of `path` that has no wildcard."""
    return next(part for part in (path, *path.parents) if part.exists() or "*" not in str(part))


def list_data_directories(data: Any, data_root: str | os.PathLike[str] | None = None) -> list[Path]:
    """Return the local directories in which a new image file would become a sample of `data`."""
    if not isinstance(data, str | os.PathLike):
        return []
    name, options = split_options(resolve_data_name(data))
    if data in DATA_NAMES:
        directories = [
            resolve_data_root(data_root) / ("tiny-imagenet-200" if data == "tiny-imagenet" else data)
        ]
    else:
        location = split_layout_prefix(name)[1]
        directories = [] if is_url(location) else [get_pattern_root(Path(location))]
    if "inputs" in options and not is_url(options["inputs"]):
        directories.append(Path(options["inputs"]))
    return list(filter(Path.is_dir, directories))


def open_data(data: Any, data_root: str | os.PathLike[str] | None = None) -> Dataset:
    """Index a built-in name, a path that one of `READERS` matches, a Dataset or an (images, labels) pair."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple | dict):
        return read_array_pair(*data)
    if is_map_style(data) and not isinstance(data, np.ndarray | torch.Tensor):
        return read_dataset_objects(data)
    if not isinstance(data, str | os.PathLike) or data == "":
        raise InputError(
            f"data must be a name, a path, a Dataset or an (images, labels) pair, not {data!r:.60}"
        )
    if isinstance(data, str) and (match := _DIGITS.fullmatch(data)):
        from dalideg.data.readers.digits import generate_digits

        return generate_digits(int(match[1] or 32))
    if isinstance(data, str) and data in DATA_NAMES:
        return (load_tiny_imagenet if data == "tiny-imagenet" else load_cifar)(
            data, resolve_data_root(data_root)
        )
    name, options = split_options(resolve_data_name(data))
    if window := options.pop("intensity_window", None):
        return apply_intensity_window(open_data(join_options(name, options)), window)
    prefix, name = split_layout_prefix(name)
    path = to_path(name)
    if options:
        return _read_with_options(path, options)
    if prefix == "clean":
        raise InputError(f"clean: names a restorer's images; for classification, pass {path} without it")
    if prefix == "classes":
        return read_class_directories(path)
    for reader in READERS:
        if reader.matches(path):
            return reader.read(path)
    if not path.exists():
        raise InputError(f"there is no file or directory {path}{format_suggestion(path.name, DATA_NAMES)}")
    raise InputError(f"{path} is none of these: {', '.join(reader.description for reader in READERS)}")


def _read_with_options(path: Path, options: dict[str, str]) -> Dataset:
    if "inputs" in options:
        raise InputError("--inputs is for --task restore")
    if "labels" in options:
        if not path.is_dir():
            raise InputError(f"with --labels, --data must be the image directory; {path} is not a directory")
        return read_manifest(to_path(options["labels"]), options, path)
    if _is_parquet(path) and has_image_column(path):
        return read_parquet(str(path), path.parent, [path.name], options)
    return read_directory(path, options) if path.is_dir() else read_manifest(path, options)
