"""A directory in which only unchanged files that dalideg wrote are ever replaced."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import Timeout

from dalideg.base.errors import InputError
from dalideg.base.files import FORMAT_VERSION, write_atomically
from dalideg.base.locks import hold_lock, is_foreign_lock_file
from dalideg.base.outputs import check_outside_data
from dalideg.runs.migrations import list_files_without_manifest

MANIFEST_FILE = ".dalideg-files"
LOCK_FILE = ".lock"


def _compute_file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class OutputDirectory:
    """A directory with a manifest of the files that dalideg wrote. Only those, unchanged, are replaced.

    A manifest line has a file's name, its digest and an optional origin tag. It is appended before the
    file is written, so that a kill between the two writes leaves no untracked file.
    """

    def __init__(self, path: str | Path, data_directories: Iterable[Path] = ()) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; out must be a directory")
        check_outside_data(self.path, data_directories)
        self._entries: dict[str, dict[str, str]] = {}  # file name -> digest -> origin tag
        self._manifest_size = -1  # in bytes, when `_entries` was last synchronized

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @contextmanager
    def lock(self, blocking: bool = False) -> Iterator[None]:
        """Hold an exclusive write lock, which is released if the process dies."""
        if is_foreign_lock_file(self / LOCK_FILE):
            raise InputError(f"{self / LOCK_FILE} was not written by dalideg; choose another --out")
        with ExitStack() as stack:
            try:
                stack.enter_context(hold_lock(self / LOCK_FILE, blocking))
            except Timeout:
                raise InputError(
                    f"another process is writing {self.path}; wait, or choose another --out"
                ) from None
            yield

    def get_origin_tag(self, name: str) -> str | None:
        """Return the file's origin tag, or None if it is missing, modified or not written by dalideg."""
        origins = self._read_manifest().get(name)
        if not origins or not (self / name).is_file() or (self / name).is_symlink():
            return None
        return origins.get(_compute_file_digest(self / name))

    def is_owned(self, name: str) -> bool:
        """Return whether dalideg wrote the file and it is unmodified."""
        return self.get_origin_tag(name) is not None

    def check_replaceable(self, *names: str) -> None:
        """Raise InputError if any of `names` exists and is not owned. Call this before long work."""
        for name in names:
            if os.path.lexists(self / name) and not self.is_owned(name):
                reason = "has changed since dalideg wrote it" if name in self._entries else "is not dalideg's"
                raise InputError(
                    f"{self / name} {reason}, so it is not replaced; move it, or choose another --out"
                )

    def write(self, name: str, content: bytes, origin: str = "") -> None:
        """Write `content` atomically, and record it in the manifest with the tag `origin`."""
        self.check_replaceable(name)
        self._append_to_manifest(name, hashlib.sha256(content).hexdigest()[:32], origin)
        write_atomically(self / name, content)

    def remove(self, name: str) -> None:
        """Delete the file if it is owned."""
        if self.is_owned(name):
            (self / name).unlink()

    def quarantine(self, name: str) -> Path:
        """Rename a corrupt file to NAME.damaged, numbered if that exists. Return its new path."""
        candidates = (self / f"{name}.damaged{number or ''}" for number in count())
        return (self / name).rename(next(candidate for candidate in candidates if not candidate.exists()))

    def _read_manifest(self) -> dict[str, dict[str, str]]:
        if not (self / MANIFEST_FILE).exists():
            if self._manifest_size != 0:
                self._entries = {
                    name: {_compute_file_digest(self / name): ""}
                    for name in list_files_without_manifest(self.path)
                }
                self._manifest_size = 0
        elif (self / MANIFEST_FILE).stat().st_size != self._manifest_size:
            content = (self / MANIFEST_FILE).read_bytes()
            self._entries = {}
            self._manifest_size = len(content)
            for line in content.splitlines():
                with suppress(ValueError):  # the header, or a line truncated by a full disk
                    name, digest, origin = json.loads(line)
                    self._entries.setdefault(name, {})[digest] = origin
        return self._entries

    def _append_to_manifest(self, name: str, digest: str, origin: str) -> None:
        versions = self._read_manifest().setdefault(name, {})
        if len(versions) > 1000:  # compact the entries of a frequently saved file
            current_digest = _compute_file_digest(self / name) if (self / name).exists() else None
            self._entries[name] = versions = {
                key: stored_origin for key, stored_origin in versions.items() if key == current_digest
            }
            self._manifest_size = 0
        versions[digest] = origin
        if self._manifest_size:
            with open(self / MANIFEST_FILE, "a") as file:
                file.write("\n" + json.dumps([name, digest, origin]))
        else:
            lines = [
                json.dumps([file_name, *version])
                for file_name, origins in self._entries.items()
                for version in origins.items()
            ]
            write_atomically(
                self / MANIFEST_FILE, "\n".join([f"format_version {FORMAT_VERSION}", *lines]).encode()
            )
        self._manifest_size = (self / MANIFEST_FILE).stat().st_size
