"""Copy scattered byte ranges or image regions into one host buffer, in parallel and without the GIL."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dalideg.base.threads import get_thread_count, parallel_for
from dalideg.kernels.native import as_read_only, cast_pointer, copy_bytes, get_pointer, kernel
from dalideg.kernels.ragged import RaggedBatch, get_byte_counts

ALIGNMENT = 16
MIN_BYTES_PER_TASK = 1 << 21


def allocate_host_bytes(byte_count: int, device: torch.device) -> torch.Tensor:
    """Allocate a staging buffer for `device`. torch reuses a pinned one once its upload has finished."""
    return torch.empty(byte_count, dtype=torch.uint8, pin_memory=device.type == "cuda")


def get_aligned_starts(lengths: np.ndarray) -> tuple[np.ndarray, int]:
    """Lay out items of `lengths` bytes, each followed by a spare byte. Return their offsets and the total."""
    capacities = (lengths.astype(np.int64) // ALIGNMENT + 1) * ALIGNMENT
    return np.cumsum(capacities) - capacities, int(capacities.sum())


@dataclass(frozen=True, eq=False)
class ByteBatch:
    """Byte strings of any lengths in one uint8 array."""

    flat: np.ndarray
    starts: np.ndarray  # int64
    lengths: np.ndarray  # int64

    @classmethod
    def allocate(cls, lengths: np.ndarray) -> "ByteBatch":
        """Allocate uninitialized items in the layout of `get_aligned_starts`."""
        starts, byte_count = get_aligned_starts(lengths)
        return cls(np.empty(byte_count, np.uint8), starts, lengths.astype(np.int64))

    @classmethod
    def from_items(cls, items: Sequence[Any]) -> "ByteBatch":
        """Copy bytes objects or uint8 arrays into a new batch."""
        batch = cls.allocate(np.array([len(item) for item in items], np.int64))
        for target, item in zip(batch, items, strict=True):
            target[:] = np.frombuffer(item, np.uint8)
        return batch

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: slice | np.ndarray) -> "ByteBatch":
        return ByteBatch(self.flat, self.starts[indices], self.lengths[indices])

    def __iter__(self) -> Iterator[np.ndarray]:
        stops = self.starts + self.lengths
        return map(self.flat.__getitem__, map(slice, self.starts.tolist(), stops.tolist()))

    def copy_to(self, out: "ByteBatch") -> None:
        """Copy each item to the item of `out` with the same index and length."""
        ones = np.ones(len(self), np.int64)
        _copy_in_parallel(self.flat, out.flat, [self.starts, ones, out.starts, ones, self.lengths])

    def compute_checksums(self) -> np.ndarray:
        """Sum each item's 64-bit words, which detects a replaced file at memory speed."""
        checksums = np.empty(len(self), np.uint64)
        flat = as_read_only(self.flat)
        spans = np.column_stack([self.starts, self.lengths])
        parallel_for(
            lambda part: _sum_words(flat, spans[part], checksums[part]),
            len(self),
            _count_tasks(self.lengths),
        )
        return checksums


def compute_checksum(content: bytes) -> int:
    """Return the result of `ByteBatch.compute_checksums` for one item."""
    batch = ByteBatch(np.frombuffer(content, np.uint8), np.zeros(1, np.int64), np.array([len(content)]))
    return int(batch.compute_checksums()[0])


def upload_regions(images: RaggedBatch, regions: np.ndarray | None, device: torch.device) -> RaggedBatch:
    """Copy a (top, left, bottom, right) region of each host image to `device`. None copies whole images."""
    corners = np.zeros_like(images.sizes) if regions is None else regions[:, :2]
    sizes = images.sizes if regions is None else regions[:, 2:] - corners
    staged = allocate_host_bytes(int(get_byte_counts(sizes).sum()), device)
    out = RaggedBatch.from_buffer(staged.numpy(), sizes)
    pitches = 3 * images.sizes[:, 1]
    starts = images.starts + corners[:, 0] * pitches + 3 * corners[:, 1]
    _copy_in_parallel(images.flat, out.flat, [starts, pitches, out.starts, sizes[:, 0], 3 * sizes[:, 1]])
    return RaggedBatch(staged.to(device, non_blocking=True), out.starts, sizes)


def _count_tasks(byte_counts: np.ndarray) -> int:
    return min(int(byte_counts.sum()) // MIN_BYTES_PER_TASK, get_thread_count())


def _copy_in_parallel(source: np.ndarray, out: np.ndarray, columns: list[np.ndarray]) -> None:
    copies = np.column_stack(columns)
    source = as_read_only(source)
    parallel_for(
        lambda part: _copy_rows(source, out, copies[part]), len(copies), _count_tasks(columns[3] * columns[4])
    )


@kernel
def _copy_rows(source: np.ndarray, out: np.ndarray, copies: np.ndarray) -> None:
    for source_start, source_pitch, out_start, row_count, row_bytes in copies:
        for row in range(row_count):
            copy_bytes(
                get_pointer(out, out_start + row * row_bytes),
                get_pointer(source, source_start + row * source_pitch),
                row_bytes,
            )


@kernel
def _sum_words(flat: np.ndarray, spans: np.ndarray, checksums: np.ndarray) -> None:
    for index, (start, length) in enumerate(spans):
        words = cast_pointer(get_pointer(flat, start), np.uint64)
        total = np.uint64(0)
        for word in range(length >> 3):
            total += words[word]
        checksums[index] = total ^ np.uint64(length)
