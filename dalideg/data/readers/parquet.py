"""Read Parquet files in the Hugging Face Hub's layout: an image column and an optional label column."""

import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from dalideg.base.errors import InputError, StorageError, import_extra
from dalideg.base.urls import is_url
from dalideg.data.buffer_sizes import REMOTE_PART_BYTES
from dalideg.data.dataset import Dataset
from dalideg.data.disk_cache import CAPACITY_VARIABLE, get_disk_cache
from dalideg.data.file_set import read_span
from dalideg.data.labels import Records, index_records
from dalideg.data.readers.columns import read_split_column, select_column
from dalideg.data.readers.shards import group_shards_by_split
from dalideg.data.remote import RemotePath, get_path_stamp, resolve_location
from dalideg.data.remote.concurrency import map_concurrently
from dalideg.data.source import FileSource, Source

READ_BATCH_ROWS = 64
_COPY_VERSION = 1  # of the row groups in the disk cache
_FOOTER_LENGTH_BYTES = 8
_MAX_COPY_ATTEMPTS = 3


@contextmanager
def open_parquet(path: Path, request_bytes: int = 1 << 16) -> Iterator[Any]:
    """Open a Parquet file. A remote one is read by requests of at least `request_bytes`."""
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        source = path.open_uncached(request_bytes) if isinstance(path, RemotePath) else path
        with parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


class RowGroup(NamedTuple):
    file_index: int
    index_in_file: int
    row_count: int
    byte_count: int  # uncompressed


class ParquetSource(Source):
    """Parquet rows. For random access, each row group's images are copied to the disk cache on first use.

    A copy has the concatenated images, a JSON footer with their lengths and paths, and the footer's length.
    """

    is_thread_safe = True

    def __init__(self, root: Path, names: list[str], column: str, groups: list[RowGroup]) -> None:
        self._root = root
        self._names = names
        self._stamps = [get_path_stamp(root / name) for name in names]
        self._column = column
        self._groups = groups
        self._starts = np.cumsum([0, *(group.row_count for group in groups)])
        self._spans = np.full((len(self), 2), -1)  # each row's offset and length in its group's copy
        self._paths: dict[int, str] = {}  # of the rows that have a path and no bytes
        self._locks = [threading.Lock() for _ in groups]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _get_group_index(self, index: int) -> int:
        return int(self._starts.searchsorted(index, "right")) - 1

    def key(self, index: int) -> str:
        group = self._get_group_index(index)
        file_index, index_in_file, *_ = self._groups[group]
        return f"{self._names[file_index]}/{index - self._starts[group - index_in_file]}"

    def location(self, index: int) -> str:
        name, _, row = self.key(index).rpartition("/")
        return f"{self._root / name}, row {row}"

    def stamp(self, index: int) -> object:
        return self._stamps[self._groups[self._get_group_index(index)].file_index], self._column

    def prefetch(self, indices: np.ndarray) -> None:
        if isinstance(self._root, RemotePath):
            groups = set(map(self._get_group_index, indices[self._spans[indices, 0] < 0].tolist()))
            list(map_concurrently(self._load_copy, groups, "file"))

    def byte_count(self, index: int) -> int:
        return int(self._spans[index, 1]) if self._spans[index, 1] > 0 else len(self.read(index))

    def read(self, index: int) -> bytes:
        group = self._get_group_index(index)
        for _ in range(_MAX_COPY_ATTEMPTS):
            copy_path = self._load_copy(group)
            if copy_path is not None:
                start, length = self._spans[index].tolist()
                if index in self._paths:
                    return FileSource("", [self._paths[index]]).read(0)
                if not length:
                    raise OSError("the row has no image")
                with suppress(FileNotFoundError):
                    if len(content := read_span(copy_path, start, length)) == length:
                        return content
            get_disk_cache().remove(self._get_copy_key(group))  # it was evicted or truncated
        raise StorageError(f"the disk cache is too small for {self.location(index)}; see {CAPACITY_VARIABLE}")

    def _get_copy_key(self, group: int) -> object:
        file_index, index_in_file, *_ = self._groups[group]
        return "row group", _COPY_VERSION, self._stamps[file_index], self._column, index_in_file

    def _load_copy(self, group: int) -> str | None:
        """Return the path of a row group's copy, and load its footer once. Return None if it is damaged."""
        name = self._names[self._groups[group].file_index]
        first_row, stop_row = self._starts[group : group + 2].tolist()
        with self._locks[group]:
            copy_path = get_disk_cache().require(
                self._get_copy_key(group),
                self._groups[group].byte_count,
                partial(self._write_copy, group),
                f"a row group of {name}",
            )
            if self._spans[first_row, 0] < 0:
                try:
                    lengths, paths = _read_footer(copy_path)
                except (OSError, ValueError):
                    return None
                self._paths |= {first_row + row: self._resolve_path(name, path) for row, path in paths}
                self._spans[first_row:stop_row] = np.column_stack([np.cumsum(lengths) - lengths, lengths])
        return copy_path

    def _write_copy(self, group: int, copy: IO[bytes]) -> None:
        file_index, index_in_file, *_ = self._groups[group]
        path = self._root / self._names[file_index]
        lengths: list[int] = []
        paths = []
        for cell in _iterate_cells(path, index_in_file, self._column, self._groups[group].byte_count):
            if isinstance(cell, dict) and not cell.get("bytes") and cell.get("path"):
                paths.append((len(lengths), cell["path"]))
            lengths.append(copy.write((cell.get("bytes") if isinstance(cell, dict) else cell) or b""))
        if get_path_stamp(path) != self._stamps[file_index]:
            raise StorageError(f"{path} changed after it was indexed; run the command again")
        footer = json.dumps([lengths, paths]).encode()
        copy.write(footer + len(footer).to_bytes(_FOOTER_LENGTH_BYTES))

    def _resolve_path(self, parquet_name: str, image_path: str) -> str:
        """Look beside the Parquet file, and then in the data's root."""
        if is_url(image_path):
            return resolve_location(image_path)
        sibling = (self._root / parquet_name).parent / image_path
        return str(sibling if sibling.exists() else self._root / image_path)


def _iterate_cells(path: Path, row_group: int, column: str, byte_count: int) -> Iterator[Any]:
    with open_parquet(path, min(byte_count + 1, REMOTE_PART_BYTES)) as file:
        for batch in file.iter_batches(READ_BATCH_ROWS, [row_group], [column], use_threads=False):
            yield from batch.column(0).to_pylist()


def _read_footer(copy_path: str) -> tuple[np.ndarray, list[tuple[int, str]]]:
    """Return the lengths of a copy's images, and the (row, path) of those that are not embedded."""
    with open(copy_path, "rb") as file:
        footer_end = file.seek(-_FOOTER_LENGTH_BYTES, os.SEEK_END)
        footer_length = int.from_bytes(file.read())
        file.seek(max(footer_end - footer_length, 0))
        lengths, paths = json.loads(file.read()[:-_FOOTER_LENGTH_BYTES])
    return np.array(lengths, np.int64), paths


def _list_image_columns(schema: Any) -> list[str]:
    """Return the columns of encoded bytes, and those of the Hub's {bytes, path} structs."""
    return [
        field.name
        for field in schema
        if str(field.type).startswith(("binary", "large_binary", "fixed_size_binary"))
        or (str(field.type).startswith("struct") and {"bytes", "path"} & {child.name for child in field.type})
    ]


def has_image_column(path: Path) -> bool:
    with open_parquet(path) as file:
        return bool(_list_image_columns(file.schema_arrow))


def _read_class_names(schema: Any, column: str) -> Sequence[str] | None:
    info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    return info.get("features", {}).get(column, {}).get("names")


class _FileIndex(NamedTuple):
    image_column: str
    group_sizes: list[tuple[int, int]]  # each row group's rows and bytes
    labels: list[Any]
    split_values: list[Any] | None
    class_names: Sequence[str] | None


def _index_file(path: Path, options: Mapping[str, str]) -> _FileIndex:
    with open_parquet(path) as file:

        def read_column(name: str) -> list[Any]:
            return file.read([name], use_threads=False).column(0).to_pylist()

        schema = file.schema_arrow
        images = _list_image_columns(schema)
        column = select_column(path, "path_column", images, images, options)
        label = select_column(path, "label_column", schema.names, None, options)
        if column is None:
            raise InputError(f"{path} has no column of encoded images; it has {', '.join(schema.names)}")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return _FileIndex(
            column,
            [(group.num_rows, group.total_byte_size) for group in groups],
            read_column(label) if label else [None] * file.metadata.num_rows,
            read_split_column(schema.names, read_column),
            _read_class_names(schema, label or ""),
        )


def read_parquet(name: str, root: Path, files: list[str], options: Mapping[str, str]) -> Dataset:
    splits = {}
    class_lists = []
    for split, names in group_shards_by_split(root, files).items():
        if len({Path(file_name).parent for file_name in names}) > 1:
            raise InputError(
                f"{root} has the {split} split in several directories: {names[0]}, {names[-1]}; name one"
            )
        indexes = list(map_concurrently(lambda name: _index_file(root / name, options), names, "file"))
        if len({index.split_values is None for index in indexes}) > 1:
            raise InputError(f"only some of the Parquet files of {name} have a split column")
        groups = [
            RowGroup(file_index, index_in_file, *sizes)
            for file_index, index in enumerate(indexes)
            for index_in_file, sizes in enumerate(index.group_sizes)
        ]
        splits[split] = Records(
            ParquetSource(root, names, indexes[-1].image_column, groups),
            [label for index in indexes for label in index.labels],
            [value for index in indexes for value in index.split_values or ()] or None,
        )
        class_lists += [index.class_names for index in indexes]
    known = [names for names in class_lists if names]
    if any(names != known[0] for names in known):
        raise InputError(f"the Parquet files of {name} list different classes")
    return index_records(name, splits, known[0] if known else None)
