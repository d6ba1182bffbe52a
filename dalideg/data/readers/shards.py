"""Read WebDataset shards: tar files in which `KEY.jpg` is a sample and `KEY.cls` is its class.

Members are read by byte offset, so samples can be shuffled globally.
"""

import json
import os
import re
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dalideg.base.errors import InputError
from dalideg.base.progress import iterate_with_progress
from dalideg.data.dataset import Dataset
from dalideg.data.disk_cache import get_disk_cache
from dalideg.data.encoded_image import get_image_extensions
from dalideg.data.labels import Records, index_records
from dalideg.data.listing import is_system_file
from dalideg.data.readers.columns import COLUMN_NAMES
from dalideg.data.remote import RemotePath
from dalideg.data.remote.concurrency import map_concurrently
from dalideg.data.remote.files import open_file_set
from dalideg.data.source import FileSource
from dalideg.data.split_names import SPLIT_NAMES, find_split_words
from dalideg.kernels.gather import ByteBatch

_MAX_LABEL_BYTES = 1 << 20
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_INDEX_VERSION = 1  # of the sample lists in the disk cache

Sample = tuple[str, int, int, Any, Any]  # the image member's name, offset and length; label; `split` field


class ShardSource(FileSource):
    def __init__(self, root: Path, names: list[str], shards: list[str], spans: np.ndarray) -> None:
        """Create a source from `spans`: each member's shard index, byte offset and length."""
        super().__init__(root, names)
        self._files = open_file_set(root, shards)
        self._spans = spans

    def prefetch(self, indices: np.ndarray) -> None:
        self._files.prefetch(self._spans[indices, 0], self._spans[indices, 1:])

    def read(self, index: int) -> bytes:
        return self._files.read(*self._spans[index].tolist())

    def read_batch(self, indices: np.ndarray, out: ByteBatch) -> np.ndarray:
        shards, offsets, _ = self._spans[indices].T
        return self._files.read_batch(shards, offsets, out)

    def byte_count(self, index: int) -> int:
        return int(self._spans[index, 2])

    def stamp(self, index: int) -> object:
        return self._files.get_stamp(self._spans[index, 0])


def is_shard_pattern(path: Path) -> bool:
    return path.suffix.lower() == ".tar" and (path.exists() or "{" in path.name)


def _get_shard_split(shard: str) -> str:
    splits = {SPLIT_NAMES[word] for word in find_split_words(shard)}
    if len(splits) > 1:
        raise InputError(f"the shard {shard} names two splits: {' and '.join(sorted(splits))}")
    return min(splits, default="all")


def read_shard_pattern(pattern: Path) -> Dataset:
    """Read one tar file, or a brace range such as `train-{000..127}.tar`."""
    names = [pattern.name]
    if match := _RANGE.search(pattern.name):
        names = []
        if isinstance(pattern, RemotePath):  # one listing replaces a request for each shard
            pattern.catalog.try_listing(str(pattern.parent))
        for index in range(int(match[1]), int(match[2]) + 1):
            names.append(_RANGE.sub(str(index).zfill(len(match[1])), pattern.name, count=1))
            if not (pattern.parent / names[-1]).is_file():
                break  # reading it gives the error
    return read_shards(str(pattern), pattern.parent, names)


def group_shards_by_split(root: Path, shards: list[str]) -> dict[str, list[str]]:
    group_by_split: dict[str, list[str]] = {}
    for shard in sorted(shards):
        group_by_split.setdefault(_get_shard_split(shard), []).append(shard)
    if "all" in group_by_split and len(group_by_split) > 1:
        raise InputError(f"{root / group_by_split['all'][0]} names no split in its path, but other shards do")
    return group_by_split


def read_shards(name: str, root: Path, shards: list[str]) -> Dataset:
    splits = {}
    for split, group in group_shards_by_split(root, shards).items():
        names = []
        members = []
        labels = []
        split_values = []
        paths = [root / shard for shard in group]
        sample_lists = (
            map_concurrently(_read_remote_samples, paths, "file")
            if isinstance(root, RemotePath)
            else map(_read_samples, paths)
        )
        for index, shard in enumerate(iterate_with_progress(group, "Indexing")):
            for member_name, offset, length, label, split_value in next(sample_lists):
                names.append(f"{shard}/{member_name}")
                members.append((index, offset, length))
                labels.append(label)
                split_values.append(split_value)
        source = ShardSource(root, names, group, np.array(members, np.int64))
        splits[split] = Records(source, labels, split_values if any(split_values) else None)
    return index_records(name, splits or {"all": Records(FileSource(root, []), [])}, sort_by_key=True)


def _read_remote_samples(path: Any) -> list[Sample]:
    """Return a remote shard's samples. The list is cached, since building it reads the whole shard."""
    key = ("shard index", _INDEX_VERSION, path.get_object().stamp, sorted(get_image_extensions()))
    if index_path := get_disk_cache().find(key):
        with suppress(OSError, ValueError):
            return json.loads(Path(index_path).read_bytes())
        get_disk_cache().remove(key)
    samples = _read_samples(path)
    content = json.dumps(samples).encode()
    get_disk_cache().store_metadata(key, content)
    return samples


def _read_samples(path: Path) -> list[Sample]:
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, Any] = {}
    split_values: dict[str, Any] = {}
    extensions = get_image_extensions()
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                parts = [part for part in member.name.split("/") if part != "."]
                if member.isdir() or any(map(is_system_file, parts)):
                    continue
                key = "/".join([*parts[:-1], parts[-1].partition(".")[0]])
                extension = os.path.splitext(member.name)[1].lower()
                if extension in extensions:
                    if not member.isfile() or images.setdefault(key, member) is not member:
                        raise InputError(f"{path}: sample {key} must have one image, stored as a plain file")
                elif extension in (".cls", ".json"):
                    fields = _read_fields(archive, member)
                    label = fields.get("label")
                    if None not in (label, labels.get(key)) and _do_labels_conflict(
                        str(labels[key]), str(label)
                    ):
                        raise InputError(f"{path}: sample {key} has two labels, {labels[key]} and {label}")
                    if "label" in fields and (extension == ".cls" or key not in labels):
                        labels[key] = label
                    if "split" in fields:
                        split_values[key] = fields["split"]
            # tarfile accepts a file that is truncated at a member boundary.
            if file.seek(0, os.SEEK_END) < archive.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it is truncated")
    except (tarfile.TarError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a complete, uncompressed WebDataset tar file: {error}") from error
    if labels and (unmatched := sorted(images.keys() ^ labels.keys())):
        missing_member = "a .cls, or a .json with a label" if unmatched[0] in images else "an image"
        raise InputError(f"{path}: sample {unmatched[0]} lacks {missing_member}")
    return [
        (member.name, member.offset_data, member.size, labels.get(key), split_values.get(key))
        for key, member in images.items()
    ]


def _do_labels_conflict(first: str, second: str) -> bool:
    """Return whether two labels differ. A class index and a class name do not conflict."""
    return first != second and first.isdecimal() == second.isdecimal()


def _read_fields(archive: tarfile.TarFile, member: tarfile.TarInfo) -> dict[str, Any]:
    file = archive.extractfile(member)
    text = file.read(_MAX_LABEL_BYTES).decode("utf-8-sig").strip() if file else ""
    if member.name.lower().endswith(".cls"):
        return {"label": text} if text else {}
    fields = json.loads(text)
    if not isinstance(fields, dict):
        return {}
    label_keys = [key for key in COLUMN_NAMES["label"] if key in fields]
    return fields | {"label": fields[label_keys[0]]} if label_keys else fields
