"""Make fsspec requests, retry those that fail temporarily, and verify the version of what they return."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from dalideg.base.errors import InputError, StorageError, import_extra, read_environment_number
from dalideg.base.urls import redact_credentials
from dalideg.data.buffer_sizes import CONCURRENT_REMOTE_TASKS, REMOTE_PART_BYTES
from dalideg.data.remote.concurrency import map_concurrently

logger = logging.getLogger("dalideg")

TIMEOUT_VARIABLE = "DALIDEG_STORAGE_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 300.0
FIRST_CONTACT_TIMEOUT_SECONDS = 10.0  # a mistyped endpoint should fail quickly
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
_WARNING_INTERVAL_SECONDS = 30.0
_S3_PROTOCOLS = ("s3", "s3a")
_HTTP_PROTOCOLS = ("http", "https")
# The keys under which file systems report a value that changes with the content, best first
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "sha"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modify"),
)
_PERMANENT_ERRORS = (PermissionError, IsADirectoryError, NotImplementedError, TypeError, ValueError)

_responsive_protocols: set[str] = set()
_next_warning_time = 0.0


class PermanentStorageError(StorageError):
    """The storage refused a request, so retrying it would not help."""


class ObjectInfo(NamedTuple):
    """An object's state when it was listed. Reading any other version of it is an error."""

    size: int | None  # None for a directory, and in a listing that has no sizes
    version: str = ""  # empty if the file system reports none
    is_directory: bool = False

    @classmethod
    def from_details(cls, details: Mapping[str, Any]) -> "ObjectInfo":
        if details["type"] == "directory" or details.get("mimetype") == "text/html":
            return cls(None, is_directory=True)
        return cls(details.get("size"), next(iter(_list_versions(details)), ""))


def _list_versions(details: Mapping[str, Any]) -> list[str]:
    """Return the version values, best first. A listing may give a time as a number, and `info` not."""
    values = [details[key] for key in _VERSION_KEYS if details.get(key)] or [details.get("created", "")]
    return [str(value.timestamp() if isinstance(value, datetime) else value).strip('"') for value in values]


def _get_protocol(url: str) -> str:
    protocol, separator, _ = url.partition("://")
    return protocol.lower() if separator else "file"


def is_http(url: str) -> bool:
    return _get_protocol(url) in _HTTP_PROTOCOLS


@cache
def _connect(origin: str, process_id: int) -> Any:
    """Return the file system of `origin`, which is a URL without its path."""
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if _get_protocol(origin) in _S3_PROTOCOLS:
        import_extra("s3fs", "s3")
        options["config_kwargs"] = {
            "max_pool_connections": sum(CONCURRENT_REMOTE_TASKS.values()),
            "retries": {"total_max_attempts": 1},  # `_call_with_retries` retries
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
        }
    try:
        file_system = fsspec.url_to_fs(origin, **options)[0]
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot read {origin}: {redact_credentials(str(error))}") from None
    if _get_protocol(origin) in _S3_PROTOCOLS:
        file_system.retries = 1  # the number of attempts
    return file_system


def _get_file_system(url: str) -> Any:
    return _connect("/".join(url.split("/", 3)[:3]) if "://" in url else "/", os.getpid())


def _is_permanent(error: BaseException) -> bool:
    status = getattr(error, "status", None)  # of an HTTP response
    is_client_error = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    is_configuration_error = any(word in type(error).__name__ for word in ("Credential", "Profile", "Param"))
    return is_client_error or is_configuration_error or isinstance(error, _PERMANENT_ERRORS)


def _call_with_retries[T](url: str, request: Callable[[], T], expected: ObjectInfo | None = None) -> T:
    """Call `request` until it succeeds or times out. Raise FileNotFoundError or StorageError.

    After a failure, an object that differs from `expected` is reported as changed.
    """
    global _next_warning_time
    protocol = _get_protocol(url)
    first_failure_time = None
    backoff_seconds = _INITIAL_BACKOFF_SECONDS
    while True:
        try:
            result = request()
            _responsive_protocols.add(protocol)
            return result
        except (InputError, StorageError):
            raise
        except Exception as raised:
            # fsspec's HTTP file system reports every failure as a missing file.
            error = (is_http(url) and isinstance(raised, FileNotFoundError) and raised.__cause__) or raised
        if isinstance(error, FileNotFoundError) or getattr(error, "status", None) == 404:
            if expected:
                raise StorageError(f"{url} was deleted after it was listed; run the command again")
            raise FileNotFoundError(f"there is no object {url}")
        if expected:
            try:
                _check_unchanged(url, expected)
            except StorageError:
                raise
            except Exception:  # the storage is unreachable, which the retries handle
                pass
        now = time.monotonic()
        first_failure_time = first_failure_time or now
        timeout = read_environment_number(TIMEOUT_VARIABLE)
        if timeout is None:
            is_responsive = protocol in _responsive_protocols
            timeout = DEFAULT_TIMEOUT_SECONDS if is_responsive else FIRST_CONTACT_TIMEOUT_SECONDS
        message = redact_credentials(f"{type(error).__name__}: {error}")
        if _is_permanent(error):
            raise PermanentStorageError(f"cannot read {url}: {message}")
        if now - first_failure_time >= timeout:
            raise StorageError(f"cannot read {url} after retrying for {timeout:g} s: {message}")
        if backoff_seconds > 1 and now > _next_warning_time and timeout > FIRST_CONTACT_TIMEOUT_SECONDS:
            _next_warning_time = now + _WARNING_INTERVAL_SECONDS
            logger.warning("Retrying %s for up to %g s: %s", url, timeout, message)
        time.sleep(backoff_seconds)
        backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)


def _check_unchanged(url: str, expected: ObjectInfo) -> None:
    details = _get_file_system(url).info(url)
    if details["size"] != expected.size or (
        expected.version and expected.version not in _list_versions(details)
    ):
        sizes = f", from {expected.size} to {details['size']} bytes" * (details["size"] != expected.size)
        raise StorageError(f"{url} changed after it was listed{sizes}; run the command again")


def fetch_info(url: str) -> ObjectInfo | None:
    """Return the state of the object or directory at `url`, or None if there is none."""
    with suppress(FileNotFoundError):
        info = ObjectInfo.from_details(_call_with_retries(url, lambda: _get_file_system(url).info(url)))
        if info.size is None and not info.is_directory:
            raise StorageError(f"cannot read {url}: its server does not report its size")
        return info
    return None


def fetch_listing(url: str) -> dict[str, ObjectInfo]:
    """Return a directory's entries by name. The file system requests all pages of the listing."""
    file_system = _get_file_system(url)
    own_path = file_system._strip_protocol(url).rstrip("/")
    entries: dict[str, ObjectInfo] = {}
    with suppress(FileNotFoundError):
        for details in _call_with_retries(url, lambda: file_system.ls(url, detail=True)):
            path = details["name"].rstrip("/")
            name = path.rpartition("/")[2]
            if path == own_path or (is_http(url) and "?" in name):  # a directory marker, or a sort link
                continue
            name = unquote(name) if is_http(url) else name
            if name not in entries or not entries[name].is_directory:  # a marker may have a directory's name
                entries[name] = ObjectInfo.from_details(details)
    return entries


async def _get_s3_range(file_system: Any, url: str, start: int, stop: int) -> tuple[bytes, str]:
    """Return a byte range and its ETag, which saves the request for the version."""
    bucket, key, _ = file_system.split_path(url)
    response = await file_system._call_s3(
        "get_object", file_system.req_kw, Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}"
    )
    async with response["Body"]:
        return await response["Body"].read(), response.get("ETag", "").strip('"')


def fetch_range(url: str, expected: ObjectInfo, start: int, stop: int) -> bytes:
    """Return the bytes from `start` to `stop` of the `expected` version of an object."""

    def request_range() -> bytes:
        from fsspec.asyn import sync

        file_system = _get_file_system(url)
        if _get_protocol(url) in _S3_PROTOCOLS:
            content, version = sync(file_system.loop, _get_s3_range, file_system, url, start, stop)
        else:
            content, version = file_system.cat_file(url, start=start, end=stop), ""
        if not version or version != expected.version:
            _check_unchanged(url, expected)
        if len(content) == expected.size:  # the server may have ignored the range
            content = content[start:stop]
        if len(content) != stop - start:
            raise OSError(f"received {len(content):,} of {stop - start:,} bytes")
        return content

    return _call_with_retries(url, request_range, expected) if start < stop else b""


def download_object(url: str, expected: ObjectInfo, file: IO[bytes]) -> None:
    """Write the `expected` version of an object to `file`. S3 objects are requested in parallel parts."""
    size = expected.size or 0

    def download_part(start: int) -> None:
        content = fetch_range(url, expected, start, min(start + REMOTE_PART_BYTES, size))
        with open(file.name, "r+b") as target:
            target.seek(start)
            target.write(content)

    def request_file() -> None:
        _get_file_system(url).get_file(url, file.name)
        _check_unchanged(url, expected)
        if os.path.getsize(file.name) != size:
            raise OSError(f"received {os.path.getsize(file.name):,} of {size:,} bytes")

    if _get_protocol(url) in _S3_PROTOCOLS:
        list(map_concurrently(download_part, range(0, size, REMOTE_PART_BYTES), "part"))
    else:
        _call_with_retries(url, request_file, expected)
    file.seek(size)
