"""One version of a remote object, and the catalog that records which versions a dataset has."""

import io
import os
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from dalideg.data.disk_cache import get_disk_cache
from dalideg.data.remote.concurrency import map_concurrently
from dalideg.data.remote.requests import (
    ObjectInfo,
    PermanentStorageError,
    download_object,
    fetch_info,
    fetch_listing,
    fetch_range,
    is_http,
)

_MIN_LISTED_OBJECTS = 16  # from which listing a directory is faster than a request per object


class RemoteObject(NamedTuple):
    url: str
    info: ObjectInfo
    stamp: tuple[Any, ...]  # changes with the content, and is the key in the disk cache

    @property
    def size(self) -> int:
        return self.info.size or 0

    def find_copy(self) -> str | None:
        """Return the path of the object in the disk cache, or None. A truncated copy is discarded."""
        if path := get_disk_cache().find(self.stamp):
            with suppress(OSError):
                if os.path.getsize(path) == self.size:
                    return path
            get_disk_cache().remove(self.stamp)
        return None

    def try_download(self) -> str | None:
        """Return the path of the object in the disk cache, or None if the cache is full."""
        download = partial(download_object, self.url, self.info)
        return self.find_copy() or get_disk_cache().store(self.stamp, self.size, download)

    def download(self) -> str:
        download = partial(download_object, self.url, self.info)
        return self.find_copy() or get_disk_cache().require(self.stamp, self.size, download, self.url)

    def read(self, start: int, stop: int) -> bytes:
        """Request a byte range, without the disk cache."""
        return fetch_range(self.url, self.info, start, min(stop, self.size))


class RangeReader(io.RawIOBase):
    """A seekable file that makes a request for each read."""

    def __init__(self, remote_object: RemoteObject) -> None:
        self._object = remote_object
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._object.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to offset {position} of {self._object.url}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._object.read(self._position, self._position + len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def readall(self) -> bytes:
        return self.read(max(self._object.size - self._position, 0)) or b""


class Catalog:
    """Remembers the first state seen of each URL, so that an index and later reads use the same version."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, ObjectInfo]] = {}
        self._infos: dict[str, ObjectInfo | None] = {}
        self._id = uuid.uuid4().hex

    def list_directory(self, url: str) -> dict[str, ObjectInfo]:
        if url not in self._listings:
            self._listings.setdefault(url, fetch_listing(url))
        return self._listings[url]

    def try_listing(self, url: str) -> None:
        """List a directory to save later requests, unless the credentials allow only reading."""
        if not is_http(url):  # whose index pages may be incomplete
            with suppress(PermanentStorageError):
                self.list_directory(url)

    def get_info(self, url: str) -> ObjectInfo | None:
        if url in self._infos:
            return self._infos[url]
        parent, _, name = url.rpartition("/")
        if parent in self._listings:
            info = self._listings[parent].get(name)
            if info is None or info.is_directory or info.size is not None:
                return info
        try:
            info = fetch_info(url)
        except PermanentStorageError:
            # If listing is allowed only under a prefix, S3 denies a request for a key that does not exist.
            self.try_listing(url)
            if self._listings.get(url):
                info = ObjectInfo(None, is_directory=True)
            else:
                self.try_listing(parent)
                if not self._listings.get(parent):
                    raise
                info = self._listings[parent].get(name)
        return self._infos.setdefault(url, info)

    def load_infos(self, urls: Sequence[str]) -> None:
        """Request the states of `urls` concurrently, by listing the directories that have many of them."""
        counts = Counter(url.rpartition("/")[0] for url in urls)
        directories = {url for url, count in counts.items() if count >= _MIN_LISTED_OBJECTS}
        list(map_concurrently(self.try_listing, directories))
        unlisted = [url for url in urls if is_http(url) or url.rpartition("/")[0] not in self._listings]
        list(map_concurrently(self.get_info, unlisted))

    def get_object(self, url: str) -> RemoteObject:
        info = self.get_info(url)
        if info is None or info.is_directory:
            raise FileNotFoundError(f"there is no object {url}")
        # Without a version, a copy from an earlier process might be outdated.
        return RemoteObject(url, info, (url, info.size, info.version or self._id))
