"""`RemotePath`, which lets the readers use a URL like a local path."""

import io
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PosixPath
from typing import Any, Self

from dalideg.base.errors import InputError
from dalideg.base.plugins import get_absolute_path
from dalideg.base.urls import check_no_credentials, is_url
from dalideg.data.buffer_sizes import REMOTE_PART_BYTES
from dalideg.data.file_set import get_file_stamp
from dalideg.data.remote.objects import Catalog, RangeReader, RemoteObject


class RemotePath(PosixPath):
    """A read-only path whose string is a URL. Paths that derive from it share its catalog.

    It supports the pure path operations, and the methods defined here. `open(path)` and `os.path` functions
    access the local disk, so they do not find it.
    """

    protocol: str
    catalog: Catalog

    @classmethod
    def from_url(cls, url: str) -> Self:
        protocol, _, location = url.partition("://")
        path = cls("/", location.lstrip("/"))
        path.protocol, path.catalog = protocol, Catalog()
        return path

    def with_segments(self, *segments: Any) -> Any:
        if is_url(segments[-1]) and not isinstance(segments[-1], RemotePath):
            return to_path(segments[-1])
        path = type(self)(*segments)
        path.protocol, path.catalog = self.protocol, self.catalog
        return path

    def __str__(self) -> str:
        return f"{self.protocol}://{'/'.join(self.parts[1:])}" if self.root else "/".join(self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return to_path, (str(self),)

    def relative_to(self, other: Any, /, **options: Any) -> Any:  # type: ignore[override]
        return Path(*self.parts).relative_to(Path(*to_path(other).parts), **options)

    def exists(self, **_: Any) -> bool:
        return self.catalog.get_info(str(self)) is not None

    def is_dir(self, **_: Any) -> bool:
        info = self.catalog.get_info(str(self))
        return info is not None and info.is_directory

    def is_file(self, **_: Any) -> bool:
        return self.exists() and not self.is_dir()

    def iterdir(self) -> Any:
        return (self / name for name in self.catalog.list_directory(str(self)))

    def glob(self, pattern: Any, *, case_sensitive: bool | None = None, **_: Any) -> Iterator[Self]:
        first, _separator, rest = str(pattern).partition("/")
        if first == "**":
            yield from self.glob(rest, case_sensitive=case_sensitive) if rest else [self]
            first, rest = "*", str(pattern)
        normalize = str.lower if case_sensitive is False else str
        for child in self.iterdir():
            if fnmatchcase(normalize(child.name), normalize(first)):
                if not rest:
                    yield child
                elif child.is_dir():
                    yield from child.glob(rest, case_sensitive=case_sensitive)

    def get_object(self) -> RemoteObject:
        return self.catalog.get_object(str(self))

    def open_uncached(self, buffer_bytes: int) -> io.BufferedReader:
        """Return a file that requests only the ranges that are read, at least `buffer_bytes` at a time."""
        return io.BufferedReader(RangeReader(self.get_object()), buffer_bytes)

    def open(self, mode: str = "r", buffering: int = -1, *arguments: Any, **options: Any) -> Any:
        """Open the copy in the disk cache, or stream the object if the cache is full."""
        if mode not in ("r", "rt", "rb"):
            raise InputError(f"{self} is read-only; got mode {mode!r}")
        local_path = self.get_object().try_download()
        file = open(local_path, "rb") if local_path else self.open_uncached(REMOTE_PART_BYTES)  # noqa: SIM115
        return file if mode == "rb" else io.TextIOWrapper(file, *arguments, **options)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_text(self, *arguments: Any, **options: Any) -> str:
        with self.open("r", -1, *arguments, **options) as file:
            return file.read()


def resolve_location(name: str) -> str:
    """Return a validated and normalized URL, or else an absolute path."""
    if not is_url(name):
        return get_absolute_path(name)
    check_no_credentials(name)
    if "::" in name:
        raise InputError(f"chained URLs are not supported, and every URL is cached; got {name}")
    protocol, _, location = name.partition("://")
    return get_absolute_path(location) if protocol in ("file", "local") else str(RemotePath.from_url(name))


def to_path(name: str | os.PathLike[str]) -> Path:
    """Return a `RemotePath` for a URL, and a `Path` for anything else."""
    if isinstance(name, Path):
        return name
    return RemotePath.from_url(os.fspath(name)) if is_url(name) else Path(name)


def fetch_local_path(path: Path) -> Path:
    """Return `path`, or for a remote one its copy in the disk cache."""
    return Path(path.get_object().download()) if isinstance(path, RemotePath) else path


def get_path_stamp(path: Path) -> tuple[Any, ...]:
    """Return a value that changes when the file or object does."""
    return path.get_object().stamp if isinstance(path, RemotePath) else get_file_stamp(str(path))
