"""Variable-size images packed into one buffer, so that a kernel processes them in one call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch


def allocate_bytes_like(pixels: Any, size: int) -> Any:
    """Allocate `size` uninitialized bytes on the device of `pixels`."""
    return np.empty(size, np.uint8) if isinstance(pixels, np.ndarray) else pixels.new_empty(size)


def concatenate(parts: list[Any]) -> Any:
    """Concatenate NumPy arrays or tensors along their first axis. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)


def get_byte_counts(sizes: np.ndarray) -> np.ndarray:
    """Return the size in bytes of a uint8 RGB image for each (height, width) row of `sizes`."""
    return 3 * sizes[:, 0] * sizes[:, 1]


def get_consecutive_starts(sizes: np.ndarray, channels: int) -> tuple[np.ndarray, int]:
    """Return the offset of each image if they are stored consecutively, and their total length."""
    if len(sizes) == 1:  # NumPy's overhead would exceed the work on a small image
        return np.zeros(1, np.int64), sizes.item(0) * sizes.item(1) * channels
    counts = sizes[:, 0] * sizes[:, 1] * channels
    return counts.cumsum() - counts, int(counts.sum())


@dataclass(frozen=True, eq=False)
class RaggedBatch(Sequence[Any]):
    """A sequence of (H, W, channels) views of one buffer: NumPy arrays on a CPU, or tensors on a GPU."""

    flat: Any
    starts: np.ndarray  # int64 offset of each image in `flat`
    sizes: np.ndarray  # int64 (height, width) of each image
    channels: int = 3  # the intermediate planes of stages have 1 channel, and other dtypes

    @classmethod
    def from_buffer(cls, flat: Any, sizes: np.ndarray) -> "RaggedBatch":
        """Wrap a buffer that holds RGB images of `sizes` consecutively."""
        return cls(flat, get_consecutive_starts(sizes, 3)[0], sizes)

    @classmethod
    def from_images(cls, images: Any) -> "RaggedBatch":
        """Wrap a contiguous (N, H, W, 3) batch without copying, or copy a list of images."""
        if isinstance(images, RaggedBatch):
            return images
        if isinstance(images, np.ndarray | torch.Tensor):
            count, height, width, _ = images.shape
            sizes = np.array([(height, width)]).repeat(count, axis=0)
            return cls(images.reshape(-1), np.arange(count) * (3 * height * width), sizes)
        sizes = np.array([image.shape[:2] for image in images], np.int64).reshape(-1, 2)
        parts = [image.reshape(-1) for image in images] or [np.empty(0, np.uint8)]
        return cls.from_buffer(concatenate(parts), sizes)

    @classmethod
    def concatenate(cls, batches: Sequence["RaggedBatch"]) -> "RaggedBatch":
        """Join `batches` by copying their whole buffers."""
        offsets = np.cumsum([0, *(len(batch.flat) for batch in batches[:-1])])
        starts = np.concatenate(
            [batch.starts + offset for batch, offset in zip(batches, offsets, strict=True)]
        )
        sizes = np.concatenate([batch.sizes for batch in batches])
        return cls(concatenate([batch.flat for batch in batches]), starts, sizes)

    def compact(self) -> "RaggedBatch":
        """Return the images in a buffer that holds just them, in order. Copy them only if necessary."""
        compacted = RaggedBatch.from_buffer(self.flat[: self.nbytes], self.sizes)
        return (
            compacted
            if np.array_equal(compacted.starts, self.starts)
            else RaggedBatch.from_images(list(self))
        )

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, index: int) -> Any: ...

    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "RaggedBatch": ...

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            return RaggedBatch(self.flat, self.starts[index], self.sizes[index], self.channels)
        start = int(self.starts[index])
        height, width = self.sizes[index].tolist()
        return self.flat[start : start + self.channels * height * width].reshape(height, width, self.channels)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    @property
    def nbytes(self) -> int:
        return int(get_byte_counts(self.sizes).sum())

    def as_batch(self) -> tuple[Any, np.ndarray] | None:
        """Return the buffer as (N, H, W, 3) and each image's index in it, or None if that is impossible."""
        height, width = self.sizes.max(axis=0, initial=0).tolist()
        size = 3 * height * width
        is_empty = self.sizes[:, 0] == 0
        is_same_size = (self.sizes == (height, width)).all(axis=1)
        if (
            not size
            or not (is_same_size | is_empty).all()
            or (self.starts % size).any()
            or len(self.flat) % size
        ):
            return None
        return self.flat.reshape(-1, height, width, 3), self.starts // size
