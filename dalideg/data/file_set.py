"""`FileSet`: read byte ranges of many local files by index."""

import os

import numpy as np

from dalideg.data.parallel_read import read_spans
from dalideg.kernels.gather import ByteBatch

MAX_FILE_BYTES = 1 << 30


class FileSet:
    def __init__(self, root: str, names: list[str]) -> None:
        """Create a set of the files `names`, which are absolute or relative to `root`."""
        self.root = root
        self.names = names

    def get_location(self, index: int) -> str:
        return os.path.join(self.root, self.names[index])

    def get_size(self, index: int) -> int:
        return os.stat(self.get_location(index)).st_size

    def get_stamp(self, index: int) -> object:
        return get_file_stamp(self.get_location(index))

    def prefetch(self, indices: np.ndarray, ranges: np.ndarray | None = None) -> None:
        """Prepare to read whole files, or the (offset, length) rows of `ranges`. Local files need nothing."""

    def read(self, index: int, offset: int, length: int) -> bytes:
        return read_span(self.get_location(index), offset, length)

    def read_batch(self, indices: np.ndarray, offsets: np.ndarray | None, out: ByteBatch) -> np.ndarray:
        """Fill `out` as `read_spans` does, and return its mask."""
        prefix = os.path.join(self.root, "")
        names = [self.names[index] for index in indices.tolist()]
        return read_spans([name if name[0] == "/" else prefix + name for name in names], offsets, out)


def check_sample_length(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise OSError(f"it has {length:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    if length == 0:
        raise OSError("it is empty")


def read_span(path: str, offset: int, length: int) -> bytes:
    check_sample_length(length)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


def get_file_stamp(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
