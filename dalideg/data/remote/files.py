"""Read byte ranges of many remote objects: from the disk cache if they fit, else by concurrent requests."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dalideg.base.urls import is_url
from dalideg.data.buffer_sizes import REMOTE_PART_BYTES, REMOTE_PREFETCH_BYTES
from dalideg.data.file_set import FileSet, check_sample_length, read_span
from dalideg.data.parallel_read import read_spans
from dalideg.data.remote.concurrency import map_concurrently
from dalideg.data.remote.objects import Catalog, RemoteObject
from dalideg.data.remote.paths import RemotePath
from dalideg.kernels.gather import ByteBatch

Span = tuple[int, int, int]  # a file's index, a byte offset and a length

_LOOKUP_INTERVAL_SECONDS = 30.0  # a lookup in the disk cache marks the file as in use
_MAX_GAP_BYTES = 1 << 16  # between spans that one request covers


def _group_adjacent_spans(spans: Sequence[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = []
    for index, offset, length in sorted(spans):
        if groups:
            (last_index, last_offset, last_length), start = groups[-1][-1], groups[-1][0][1]
            is_adjacent = index == last_index and offset - last_offset - last_length <= _MAX_GAP_BYTES
        if not (groups and is_adjacent and offset + length - start <= REMOTE_PART_BYTES):
            groups.append([])
        groups[-1].append((index, offset, length))
    return groups


class RemoteFileSet(FileSet):
    def __init__(self, root: str | RemotePath, names: list[str]) -> None:
        super().__init__(str(root), names)
        self._catalog = root.catalog if isinstance(root, RemotePath) else Catalog()
        self._catalog.load_infos([self.get_location(index) for index in range(len(names))])
        self._local_paths: dict[int, str | None] = {}  # None if the disk cache was full
        self._lookup_time = time.monotonic()
        self._prefetched: dict[Span, bytes] = {}

    def get_location(self, index: int) -> str:
        name = self.names[index]
        if is_url(name):
            return name
        if name.startswith("/") and is_url(self.root):  # a path of the machine that wrote the table
            return name
        if "../" in name and is_url(self.root):
            protocol, _, location = super().get_location(index).partition("://")
            return f"{protocol}://{os.path.normpath(location)}"
        return super().get_location(index)

    def _get_object(self, index: int) -> RemoteObject:
        return self._catalog.get_object(self.get_location(index))

    def get_size(self, index: int) -> int:
        return self._get_object(index).size

    def get_stamp(self, index: int) -> object:
        return self._get_object(index).stamp

    def _try_download(self, index: int) -> str | None:
        try:
            return self._get_object(index).try_download()
        except FileNotFoundError:  # `read` reports it
            return None

    def _get_local_paths(self, indices: Sequence[int]) -> list[str | None]:
        """Return each file's path in the disk cache, after downloading those that fit."""
        if time.monotonic() - self._lookup_time > _LOOKUP_INTERVAL_SECONDS:
            self._local_paths, self._lookup_time = {}, time.monotonic()
        paths = self._local_paths
        missing = []
        for index in set(indices) - paths.keys():
            with suppress(FileNotFoundError):
                if path := self._get_object(index).find_copy():
                    paths[index] = path
                    continue
            missing.append(index)
        paths.update(zip(missing, map_concurrently(self._try_download, missing), strict=True))
        return [paths[index] for index in indices]

    def _fetch_spans(self, spans: Sequence[Span]) -> dict[Span, bytes]:
        """Request `spans` concurrently. Omit those of missing files."""

        def fetch_group(group: list[Span]) -> dict[Span, bytes]:
            index, start, _ = group[0]
            try:
                content = self._get_object(index).read(start, max(span[1] + span[2] for span in group))
            except FileNotFoundError:
                return {}
            return {span: content[span[1] - start : span[1] - start + span[2]] for span in group}

        results = map_concurrently(fetch_group, _group_adjacent_spans(spans))
        return {span: content for result in results for span, content in result.items()}

    def prefetch(self, indices: np.ndarray, ranges: np.ndarray | None = None) -> None:
        spans: list[Span] = []
        for position, path in enumerate(self._get_local_paths(indices.tolist())):
            if path is None:
                index = int(indices[position])
                with suppress(FileNotFoundError):
                    offset, length = (
                        (0, self.get_size(index)) if ranges is None else ranges[position].tolist()
                    )
                    spans.append((index, offset, length))
        spans = spans[: np.searchsorted(np.cumsum([span[2] for span in spans]), REMOTE_PREFETCH_BYTES)]
        kept = {span: content for span in spans if (content := self._prefetched.get(span)) is not None}
        self._prefetched = kept | self._fetch_spans([span for span in spans if span not in kept])

    def read(self, index: int, offset: int, length: int) -> bytes:
        check_sample_length(length)
        if (content := self._prefetched.pop((index, offset, length), None)) is not None:
            return content
        if path := self._get_local_paths([index])[0]:
            with suppress(OSError):
                if len(content := read_span(path, offset, length)) == length:
                    return content
            self._lookup_time = -np.inf  # the copy was evicted or truncated
        return self._get_object(index).read(offset, offset + length)

    def read_batch(self, indices: np.ndarray, offsets: np.ndarray | None, out: ByteBatch) -> np.ndarray:
        is_read = read_spans([path or "" for path in self._get_local_paths(indices.tolist())], offsets, out)
        if is_read.all():
            return is_read
        spans: dict[int, Span] = {}
        for position in np.flatnonzero(~is_read).tolist():
            index, length = int(indices[position]), int(out.lengths[position])
            with suppress(FileNotFoundError):
                if offsets is not None or self.get_size(index) == length:
                    spans[position] = index, 0 if offsets is None else int(offsets[position]), length
        contents = self._fetch_spans(list(spans.values()))
        for position, span in spans.items():
            if len(contents.get(span, b"")) == span[2] > 0:
                out.flat[out.starts[position] :][: span[2]] = np.frombuffer(contents[span], np.uint8)
                is_read[position] = True
        return is_read


def open_file_set(root: str | os.PathLike[str], names: list[str]) -> FileSet:
    """Return the files `names`, which are URLs, absolute paths, or relative to `root`."""
    if is_url(root) or any("://" in name and is_url(name) for name in names):
        return RemoteFileSet(root if isinstance(root, RemotePath) else os.fspath(root), names)
    return FileSet(os.fspath(root), names)
