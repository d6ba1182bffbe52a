"""List the image files in a directory tree."""

import io
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from dalideg.base.progress import iterate_with_progress
from dalideg.data.encoded_image import DecodeError, get_image_extensions, open_image
from dalideg.data.remote import RemotePath
from dalideg.data.remote.concurrency import map_concurrently

logger = logging.getLogger("dalideg")

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
# Probing a remote file takes a request, so files with these extensions are taken not to be images.
_DATA_EXTENSIONS = (".cls", ".csv", ".json", ".jsonl", ".npy", ".npz", ".parquet", ".tar", ".txt", ".xml")
_PROBE_BYTES = 1 << 18


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _walk_files(root: str) -> Iterator[str]:
    """Yield the relative path of every file. Follow symlinks, and visit each directory once."""
    visited: dict[tuple[int, int], str] = {}
    # Visit real directories before symlinks, so that images are listed under their real paths.
    directories = [""]
    links: list[str] = []
    while directories or links:
        directory = (directories or links).pop()
        status = os.stat(os.path.join(root, directory))
        first_path = visited.setdefault((status.st_dev, status.st_ino), directory)
        if first_path != directory:
            logger.warning(
                "Left out %s, which is the same directory as %s.",
                *(os.path.join(root, path) for path in (directory, first_path)),
            )
            continue
        with os.scandir(os.path.join(root, directory)) as entries:
            subdirectories = []
            for entry in entries:
                if is_system_file(entry.name):
                    continue
                if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                    subdirectories.append((directory + entry.name + "/", entry.is_symlink()))
                else:
                    yield directory + entry.name
        for name, is_link in sorted(subdirectories, reverse=True):
            (links if is_link else directories).append(name)


def _has_image_header(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            open_image(file)
    except DecodeError:
        return False
    return True


def _walk_remote_files(root: RemotePath) -> Iterator[str]:
    """Yield the relative path of every object. The directories of each depth are listed concurrently."""
    directories = [""]
    while directories:
        parents, directories = directories, []
        listings = map_concurrently(root.catalog.list_directory, [str(root / name) for name in parents])
        for parent, entries in zip(parents, listings, strict=True):
            for name, info in entries.items():
                if is_system_file(name):
                    continue
                if info.is_directory:
                    directories.append(f"{parent}{name}/")
                else:
                    yield parent + name


def _has_remote_image_header(path: RemotePath) -> bool:
    try:
        open_image(io.BytesIO(path.get_object().read(0, _PROBE_BYTES)))
    except (DecodeError, FileNotFoundError):
        return False
    return True


def list_images(root: Path) -> tuple[list[str], list[str]]:
    """Return the images under `root`, identified by extension or header, and the other files."""
    extensions = get_image_extensions()
    images: list[str] = []
    others: list[str] = []
    names = _walk_remote_files(root) if isinstance(root, RemotePath) else _walk_files(str(root))
    for name in iterate_with_progress(names, "Indexing"):
        is_image = name[name.rfind(".") :].lower() in extensions or (
            not isinstance(root, RemotePath) and _has_image_header(os.path.join(root, name))
        )
        (images if is_image else others).append(name)
    if isinstance(root, RemotePath):
        probed = [name for name in others if not name.lower().endswith(_DATA_EXTENSIONS)]
        results = map_concurrently(_has_remote_image_header, [root / name for name in probed])
        found = {name for name, is_image in zip(probed, results, strict=True) if is_image}
        return images + sorted(found), [name for name in others if name not in found]
    return images, others


def group_by_top_directory(names: Iterable[str]) -> dict[str, list[str]]:
    """Group paths by their first component, which is removed. Top-level files have the key ""."""
    groups: dict[str, list[str]] = {}
    for name in names:
        top, slash, rest = name.partition("/")
        groups.setdefault(top if slash else "", []).append(rest if slash else name)
    return groups
