"""The `Source` interface, with implementations for arrays and files."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from dalideg.base.urls import is_url
from dalideg.data.file_set import FileSet
from dalideg.data.remote.files import open_file_set
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.ragged import RaggedBatch

# Per-sample metadata that the decoder records. It is all zeros until the first read.
HEADER = np.dtype(
    [
        ("height", np.int32),  # after EXIF orientation
        ("width", np.int32),
        ("orientation", np.uint8),  # the EXIF tag value
        ("decoder", np.uint8),
        ("length", np.int32),  # in bytes
        ("checksum", np.uint64),  # of its bytes
        ("digest", np.uint64),  # of its pixels
    ]
)


class Source(ABC):
    """Random access to the samples of one dataset. Subclasses define `__len__`, `key` and `read`."""

    # All images as uint8 (N, H, W, 3), if the source stores them decoded and at one size
    array: np.ndarray | None = None
    pixels: RaggedBatch | None = None  # all images, if it stores them decoded at various sizes
    jpeg_indexes: ByteBatch | None = None  # each sample's stored JPEG index, which is empty if it has none
    short_side: int | None = None  # the shorter side to which larger images were downscaled
    notes: Mapping[str, Any] = {}  # metadata that is stored with results
    is_repeatable = True  # False if reads are nondeterministic, which disables caching
    is_thread_safe = False  # whether several threads may read at once
    has_custom_targets = False  # whether `target` returns something other than a class
    has_several_targets = False  # whether it returns the rest of an item such as (image, label, index)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def key(self, index: int) -> str:
        """Return a name for the sample that does not change when the data moves."""

    @abstractmethod
    def read(self, index: int) -> bytes | np.ndarray:
        """Return an encoded image, or uint8 (H, W, 3) pixels. Raise OSError for a bad sample."""

    def read_batch(self, indices: np.ndarray, out: ByteBatch) -> np.ndarray:
        """Read encoded images of known lengths into `out`, whose layout is that of `get_aligned_starts`.

        Returns:
            A mask that is False for each unreadable or resized image.
        """
        is_read = np.zeros(len(indices), bool)
        for position, (index, target) in enumerate(zip(indices.tolist(), out, strict=True)):
            with suppress(OSError):
                content = self.read(index)
                if isinstance(content, bytes) and len(content) == len(target):
                    target[:] = np.frombuffer(content, np.uint8)
                    is_read[position] = True
        return is_read

    def prefetch(self, indices: np.ndarray) -> None:  # noqa: B027
        """Prepare for calls of `read` with `indices`, so that a remote source can overlap its requests."""

    def location(self, index: int) -> str:
        """Return the sample's path or position, for error messages."""
        return self.key(index)

    def target(self, index: int) -> Any:
        """Return the sample's target, if `has_custom_targets`."""
        return None

    def byte_count(self, index: int) -> int:
        return len(bytes(self.read(index)))

    def stamp(self, index: int) -> object:
        """Return a value that changes when the sample does, or None to disable the on-disk header cache."""
        return None

    def verify(self) -> None:  # noqa: B027
        """Raise InputError if the source has checksums and its data does not match them."""

    @cached_property
    def headers(self) -> np.ndarray:
        return np.zeros(len(self), HEADER)


class ArraySource(Source):
    array: np.ndarray

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def key(self, index: int) -> str:
        return hashlib.sha256(self.array[index].data).hexdigest()[:16]

    def read(self, index: int) -> np.ndarray:
        return self.array[index]

    def location(self, index: int) -> str:
        return f"image {index}"


class FileSource(Source):
    is_thread_safe = True

    def __init__(self, root: str | os.PathLike[str], names: list[str]) -> None:
        """Create a source of the files `names`, which are URLs, absolute paths, or relative to `root`."""
        self.root = root
        self.names = names

    @cached_property
    def _files(self) -> FileSet:
        return open_file_set(self.root, self.names)

    def __len__(self) -> int:
        return len(self.names)

    def key(self, index: int) -> str:
        return self.names[index]

    def location(self, index: int) -> str:
        name = self.names[index]
        return name if is_url(name) else os.path.join(self.root, name)

    def prefetch(self, indices: np.ndarray) -> None:
        self._files.prefetch(indices)

    def read(self, index: int) -> bytes:
        return self._files.read(index, 0, self._files.get_size(index))

    def read_batch(self, indices: np.ndarray, out: ByteBatch) -> np.ndarray:
        return self._files.read_batch(indices, None, out)

    def byte_count(self, index: int) -> int:
        return self._files.get_size(index)

    def stamp(self, index: int) -> object:
        return self._files.get_stamp(index)
