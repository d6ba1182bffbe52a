"""A size-limited directory of immutable files, which all processes of a user share."""

import atexit
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import IO

from dalideg.base.errors import StorageError, read_environment_number
from dalideg.base.files import get_cache_directory
from dalideg.base.locks import hold_lock
from dalideg.data.buffer_sizes import DISK_CACHE_FRACTION

logger = logging.getLogger("dalideg")

DIRECTORY_VARIABLE = "DALIDEG_DISK_CACHE"
CAPACITY_VARIABLE = "DALIDEG_DISK_CACHE_GB"
IN_USE_SECONDS = 600.0  # since a file's last use
_RESCAN_INTERVAL_SECONDS = 60.0
_EVICTION_FRACTION = 0.1  # of the capacity; evicting in bulk makes scans rare
_MIN_LOCKED_BYTES = 1 << 20  # writing a smaller file twice is cheaper than waiting for another process


class DiskCache:
    """Evicts the least recently used files, but keeps those in use unless a new file is required.

    An epoch visits the files in random order, so replacing files that are in use would add no hits.
    """

    def __init__(self, directory: Path, capacity_bytes: float | None) -> None:
        """Create a cache. Without `capacity_bytes`, it may use DISK_CACHE_FRACTION of the available space."""
        self.directory = directory
        self._capacity_bytes = capacity_bytes
        self._next_scan_time = 0.0
        self._has_warned = False

    def _get_path(self, key: object) -> str:
        digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
        return f"{self.directory}/{digest[:2]}/{digest[2:]}.data"

    def find(self, key: object) -> str | None:
        """Return the path of the file for `key`, and mark it as in use. Return None on a miss."""
        path = self._get_path(key)
        try:
            os.utime(path)
        except OSError:
            return None
        return path

    def remove(self, key: object) -> None:
        with suppress(OSError):
            os.unlink(self._get_path(key))

    def store(self, key: object, size: int, write: Callable[[IO[bytes]], object]) -> str | None:
        """Return the path of the file for `key`. On a miss, `write` creates it. Return None if full."""
        return self._store(key, size, write, is_required=False)

    def store_metadata(self, key: object, content: bytes) -> None:
        """Store a small file that is expensive to recompute, even if that evicts a file that is in use."""
        self._store(key, len(content), lambda file: file.write(content), is_required=True)

    def require(self, key: object, size: int, write: Callable[[IO[bytes]], object], name: str) -> str:
        """Like `store`, but evict files that are in use. `name` identifies the content in an error."""
        path = self._store(key, size, write, is_required=True)
        if path is None:
            raise StorageError(
                f"{name} needs {size / 1e9:.3g} GB, and does not fit in the disk cache {self.directory}; "
                f"raise {CAPACITY_VARIABLE}, or set {DIRECTORY_VARIABLE} to a larger disk"
            )
        return path

    def _store(
        self, key: object, size: int, write: Callable[[IO[bytes]], object], is_required: bool
    ) -> str | None:
        """Store about `size` bytes. `write` must leave the file's position at the end of the content."""
        if found := self.find(key):
            return found
        if not is_required and time.monotonic() < self._next_scan_time:
            return None
        path = Path(self._get_path(key))
        lock_path = self.directory / "locks" / f"{path.parent.name}{path.name[0]}"
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with hold_lock(lock_path) if size >= _MIN_LOCKED_BYTES else nullcontext():
                return self.find(key) or self._write_file(path, size, write, is_required)
        except OSError as error:  # which callers would take for a bad sample
            raise StorageError(
                f"cannot write to the disk cache {self.directory}: {error}; set {DIRECTORY_VARIABLE}"
            ) from error

    def _write_file(
        self, path: Path, size: int, write: Callable[[IO[bytes]], object], is_required: bool
    ) -> str | None:
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".data", delete_on_close=False) as file:
            if not self._reserve(file, size, is_required):
                return None
            write(file)
            file.truncate()
            os.fsync(file.fileno())
            if file.tell() != size and not self._reserve(file, file.tell(), is_required, size):
                return None
            os.replace(file.name, path)
        return str(path)

    def _reserve(self, file: IO[bytes], size: int, is_required: bool, reserved_bytes: int = 0) -> bool:
        """Resize `file` from `reserved_bytes` to `size`, if the capacity allows it after eviction."""
        counter_path = self.directory / "used_bytes"
        with hold_lock(self.directory / "locks" / "used_bytes"):
            try:
                used_bytes = int(counter_path.read_text()) - reserved_bytes
            except (FileNotFoundError, ValueError):
                used_bytes = sum(status.st_size for _, status in self._scan(file))
            capacity = self._capacity_bytes
            if capacity is None:
                capacity = (shutil.disk_usage(self.directory).free + used_bytes) * DISK_CACHE_FRACTION
            if size > capacity:
                return False
            if used_bytes + size > capacity:
                if not is_required and time.monotonic() < self._next_scan_time:
                    return False
                used_bytes = self._evict(file, capacity - size, capacity * _EVICTION_FRACTION, is_required)
            if has_space := used_bytes + size <= capacity:
                file.truncate(size)
            elif not is_required:
                self._next_scan_time = time.monotonic() + _RESCAN_INTERVAL_SECONDS
                self._warn_full()
            counter_path.write_text(str(used_bytes + size * has_space))
        return has_space

    def _warn_full(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The data exceeds the disk cache, so reading is slower; see %s.", CAPACITY_VARIABLE
            )

    def _scan(self, excluded: IO[bytes]) -> list[tuple[Path, os.stat_result]]:
        """Return the files, least recently used first. They include those that are being written."""
        entries = []
        for path in self.directory.glob("??/*.data"):
            with suppress(FileNotFoundError):
                if str(path) != excluded.name:
                    entries.append((path, path.stat()))
        return sorted(entries, key=lambda entry: entry[1].st_mtime)

    def _evict(self, new_file: IO[bytes], max_bytes: float, extra_bytes: float, is_required: bool) -> int:
        """Evict down to `max_bytes`, and unused files by `extra_bytes` more. Return the remaining bytes."""
        entries = self._scan(new_file)
        used_bytes = sum(status.st_size for _, status in entries)
        for path, status in entries:
            if time.time() - status.st_mtime > IN_USE_SECONDS:
                if used_bytes <= max_bytes - extra_bytes:
                    break
            elif not is_required or used_bytes <= max_bytes:
                break
            elif path.name.startswith(tempfile.gettempprefix()):  # it is being written
                continue
            else:
                self._warn_full()
            path.unlink(missing_ok=True)
            used_bytes -= status.st_size
        return used_bytes


@cache
def _open_disk_cache(parent: Path, capacity_gb: float | None) -> DiskCache:
    with suppress(OSError):
        parent.mkdir(parents=True, exist_ok=True)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        parent = Path(tempfile.mkdtemp(prefix="dalideg-"))
        atexit.register(shutil.rmtree, parent, ignore_errors=True)
    return DiskCache(parent / "disk-cache", None if capacity_gb is None else capacity_gb * 1e9)


def get_disk_cache() -> DiskCache:
    """Return the cache that the environment configures, or a temporary one if that is not writable."""
    parent = Path(os.environ.get(DIRECTORY_VARIABLE) or get_cache_directory()).expanduser().absolute()
    return _open_disk_cache(parent, read_environment_number(CAPACITY_VARIABLE))
