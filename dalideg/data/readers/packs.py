"""Read packs: directories with all images in one memory-mapped .npy file, as raw pixels or as files."""

import hashlib
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dalideg.base.data_options import split_options
from dalideg.base.errors import InputError, check_name
from dalideg.base.files import (
    get_cache_directory,
    read_arrays,
    read_json,
    write_atomically,
)
from dalideg.base.progress import track_progress
from dalideg.data.buffer_sizes import DECODE_BATCH_SAMPLES
from dalideg.data.dataset import Dataset
from dalideg.data.digests import compute_digests, compute_stamps, get_pixel_digests
from dalideg.data.file_set import MAX_FILE_BYTES
from dalideg.data.remote import fetch_local_path, get_path_stamp
from dalideg.data.source import Source
from dalideg.data.split import Split
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.ragged import RaggedBatch

METADATA_FILE = "dalideg-pack.json"
INDEX_FILE = "index.npz"
DATA_FILES = {"raw": "pixels.npy", "jpeg": "files.npy"}  # by encoding
_COLUMNS = ("splits", "keys", "labels", "sizes", "digests", "stamps")  # a row for each sample, bad ones too


def _get_verified_marker(data_path: Path) -> Path:
    """Return the cache file whose existence says that `data_path` is unchanged since it was verified."""
    digest = hashlib.sha256(ascii(get_path_stamp(data_path)).encode())
    return get_cache_directory() / "verified" / digest.hexdigest()[:32]


def record_verified(data_path: Path) -> None:
    with suppress(OSError):  # without a cache, every opening verifies
        write_atomically(_get_verified_marker(data_path), b"")


class PackSource(Source):
    def __init__(self, path: Path, index: dict[str, np.ndarray], short_side: int | None) -> None:
        self.short_side = short_side
        self.notes = {"pack": {"short_side": short_side}}
        self._path = path
        self._keys = index["keys"].tolist()
        self.headers["digest"] = index["digests"]  # of the originals, for leak detection across formats
        # A pack without checksums uses the original's digest for images at native size. 0 is unknown.
        is_original = _get_column(path, index, "sizes").min(axis=1) != short_side
        self._checksums = index.get("checksums", index["digests"] * is_original) * index["sizes"].all(axis=1)

    @abstractmethod
    def _get_stored_arrays(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        """Return the arrays that the checksums of `rows` cover."""

    def verify(self) -> None:
        rows = np.flatnonzero(self._checksums)
        with track_progress("Verifying the pack", len(rows)) as advance:
            for start in range(0, len(rows), DECODE_BATCH_SAMPLES):
                batch_rows = rows[start : start + DECODE_BATCH_SAMPLES]
                checksums = compute_digests(self._get_stored_arrays(batch_rows))
                damaged = batch_rows[checksums != self._checksums[batch_rows]]
                if len(damaged):
                    raise InputError(
                        f"{self._path} is damaged: the pixels of {self._keys[damaged[0]]} do not match "
                        "their checksum; pack the data again"
                    )
                advance(len(batch_rows))
        record_verified(self._path)

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> str:
        return self._keys[index]


class RawPackSource(PackSource):
    pixels: RaggedBatch

    def __init__(self, path: Path, index: dict[str, np.ndarray], short_side: int | None) -> None:
        super().__init__(path, index, short_side)
        byte_count = 3 * sum(index["sizes"].prod(axis=1).tolist())
        self.pixels = RaggedBatch.from_buffer(_map_bytes(path, byte_count), index["sizes"])

    def _get_stored_arrays(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return self.pixels[rows]

    def read(self, index: int) -> np.ndarray:
        return self.pixels[index]

    def byte_count(self, index: int) -> int:
        return self.pixels[index].nbytes


class JpegPackSource(PackSource):
    """Unchanged image files, each followed by its JPEG index, which is empty for other formats."""

    is_thread_safe = True

    def __init__(self, path: Path, index: dict[str, np.ndarray], short_side: int | None) -> None:
        super().__init__(path, index, short_side)
        lengths = _get_column(path, index, "lengths").ravel()
        items = ByteBatch(_map_bytes(path, int(lengths.sum())), np.cumsum(lengths) - lengths, lengths)
        self._files, self.jpeg_indexes = items[0::2], items[1::2]
        self._records = ByteBatch(items.flat, self._files.starts, index["lengths"].sum(axis=1))
        self.headers["height"], self.headers["width"] = index["sizes"].T

    def _get_stored_arrays(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._records[rows])

    def read(self, index: int) -> bytes:
        return self._files.flat[self._files.starts[index] :][: self._files.lengths[index]].tobytes()

    def read_batch(self, indices: np.ndarray, out: ByteBatch) -> np.ndarray:
        has_length = self._files.lengths[indices] == out.lengths
        self._files[indices[has_length]].copy_to(out[has_length])
        return has_length

    def byte_count(self, index: int) -> int:
        return int(self._files.lengths[index])


def is_pack(path: Path) -> bool:
    return path.is_dir() and (path / METADATA_FILE).is_file()


def _get_column(path: Path, index: dict[str, np.ndarray], name: str) -> np.ndarray:
    """Return a column of pairs, after checking it, since the kernels trust its values."""
    column = index.get(name, np.empty(0))
    is_valid = column.dtype == np.int64 and column.shape == (len(index["keys"]), 2)
    if not (is_valid and 0 <= column.min() <= column.max() <= MAX_FILE_BYTES):
        raise InputError(f"{path.with_name(INDEX_FILE)} is damaged: its {name} are not those of images")
    return column


def _map_bytes(path: Path, byte_count: int) -> np.ndarray:
    try:
        flat = np.load(fetch_local_path(path), mmap_mode="r", allow_pickle=False).view(np.ndarray)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if flat.dtype != np.uint8 or flat.shape != (byte_count,):
        raise InputError(f"{path} is damaged: it does not contain the images that {INDEX_FILE} lists")
    return flat


def read_pack(path: Path, open_source: Callable[[str], Dataset]) -> Dataset:
    metadata = read_json(
        path / METADATA_FILE, "source", "short_side", "classes", "class_folders", "mirrorable", "labels"
    )
    index = read_arrays(path / INDEX_FILE, *_COLUMNS)
    encoding = metadata.get("encoding", "raw")
    check_name(f"the encoding in {path / METADATA_FILE}", encoding, DATA_FILES)
    data_path = path / DATA_FILES[encoding]
    source = (RawPackSource if encoding == "raw" else JpegPackSource)(
        data_path, index, metadata["short_side"]
    )
    if not os.path.exists(_get_verified_marker(data_path)):
        source.verify()
    classes = tuple(metadata["classes"])
    if os.path.isabs(metadata["source"].removeprefix("classes:")):
        _check_unchanged(path, metadata["source"], index, classes, open_source)

    is_valid = index["sizes"].all(axis=1)
    splits = {}
    for name in dict.fromkeys(index["splits"].tolist()):
        rows = np.flatnonzero((index["splits"] == name) & is_valid)
        splits[name] = Split(
            name, source, rows, index["labels"][rows], classes, tuple(metadata["class_folders"])
        )
    held_out_mask = index["held_out"][is_valid] if "held_out" in index else None
    return Dataset(
        str(path), splits, metadata["mirrorable"], stored_held_out_mask=held_out_mask
    ).replace_split_fields(
        has_labels=metadata["labels"]["has_labels"], is_flat_directory=metadata["labels"]["is_flat_folder"]
    )


def _check_unchanged(
    path: Path,
    source_name: str,
    index: dict[str, np.ndarray],
    classes: tuple[str, ...],
    open_source: Callable[[str], Dataset],
) -> None:
    """Raise InputError if the source exists and has changed. Decode only files with new stamps."""
    file = split_options(source_name)[0].removeprefix("classes:")
    if not any(
        map(os.path.exists, (file, file.rpartition(":")[0], ("{" in file and os.path.dirname(file)) or ""))
    ):
        return
    dataset = open_source(source_name)
    is_same = dataset.classes == classes and dataset.splits.keys() == set(index["splits"].tolist())
    for name, split in dataset.splits.items():
        stored = {column: index[column][index["splits"] == name] for column in _COLUMNS}
        is_same = (
            is_same
            and split.keys() == stored["keys"].tolist()
            and np.array_equal(split.labels, stored["labels"])
        )
        if is_same:
            stamps = compute_stamps(split)
            stale_ids = np.flatnonzero((stamps != stored["stamps"]) | (stamps == 0))
            is_same = np.array_equal(
                get_pixel_digests(split.take(name, stale_ids)), stored["digests"][stale_ids]
            )
    if not is_same:
        raise InputError(f"{source_name} has changed since it was packed into {path}; pack it again")
