"""An anonymous temporary file for data that is expensive to recompute and too large for memory."""

import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from dalideg.base.files import get_cache_directory


class SpillFile:
    def __init__(self, disk_fraction: float) -> None:
        """Create the file in the cache directory (/tmp is often RAM), limited to a fraction of free space."""
        with suppress(OSError):
            get_cache_directory().mkdir(parents=True, exist_ok=True)
        self.directory = (
            str(get_cache_directory()) if os.access(get_cache_directory(), os.W_OK) else tempfile.gettempdir()
        )
        self._file = tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._capacity_bytes = shutil.disk_usage(self.directory).free * disk_fraction
        self._lock = threading.Lock()

    def append(self, content: Any) -> int | None:
        """Append `content`. Return its byte offset, or None if the disk quota is exceeded."""
        size = memoryview(content).nbytes
        with self._lock, suppress(OSError):
            offset = os.fstat(self._file.fileno()).st_size
            if (
                offset + size <= self._capacity_bytes
                and os.pwrite(self._file.fileno(), content, offset) == size
            ):
                return offset
        return None

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)

    def map_array(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return a memory map of one array. It is unmapped when released, which bounds resident memory."""
        return np.memmap(self._file, dtype, "r", offset, shape)
