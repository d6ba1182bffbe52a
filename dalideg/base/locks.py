"""Inter-process file locks that a killed process releases, also on file systems without flock."""

import errno
import fcntl
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import filelock

LEASE_SECONDS = 30.0
_POLL_INTERVAL_SECONDS = 0.005
_LEASE_POLL_INTERVAL_SECONDS = 0.1
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# Empty for flock; otherwise filelock's record of a lease, or of a PID and a host
_LOCK_CONTENT = re.compile(rb"|filelock/\d+\n.*|\d+\n\S+\n(\S+\n)?", re.DOTALL)


@cache
def _supports_flock(directory: Path) -> bool:
    with tempfile.TemporaryFile(dir=directory, prefix=".") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _UNSUPPORTED_ERRNOS
    return True


def is_foreign_lock_file(path: Path) -> bool:
    """Return whether `path` has content that `hold_lock` did not write, and would destroy."""
    try:
        with open(path, "rb") as file:
            return not _LOCK_CONTENT.fullmatch(file.read(1024))
    except (FileNotFoundError, IsADirectoryError):
        return False


def _exit_if_taken_over(compromise: Any) -> None:
    """Exit without saving if another process acquired the lease while this one was suspended."""
    if compromise.reason == "owner-changed":
        print(f"error: another process acquired {compromise.lock_file}", file=sys.stderr, flush=True)
        os._exit(2)


@contextmanager
def hold_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `path`. Without `blocking`, raise filelock.Timeout if it is held.

    Without flock, the lock is a lease that its holder renews. The lease of a dead process is acquired
    immediately on the same host, and after LEASE_SECONDS on another.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock: filelock.BaseFileLock
    if _supports_flock(path.parent.absolute()):
        lock = filelock.FileLock(path)
        lock.acquire(timeout=-1 if blocking else 0, poll_interval=_POLL_INTERVAL_SECONDS)
    else:
        lock = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS, on_compromise=_exit_if_taken_over)
        lock.acquire(
            timeout=-1 if blocking else 1.5 * LEASE_SECONDS, poll_interval=_LEASE_POLL_INTERVAL_SECONDS
        )
    try:
        yield
    finally:
        lock.release()
