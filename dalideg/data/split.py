"""A split: a subset of a source's samples, with their labels."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dalideg.base.errors import InputError
from dalideg.base.progress import iterate_with_progress
from dalideg.data.buffer_sizes import DECODE_BATCH_SAMPLES
from dalideg.data.encoded_image import read_image_size
from dalideg.data.source import Source
from dalideg.kernels.ragged import RaggedBatch

QUICK_FINGERPRINT_BYTES = 1 << 28


@dataclass(frozen=True, eq=False)
class Split:
    """Samples of one source. A sample's id is its index in the split."""

    name: str
    source: Source
    rows: np.ndarray  # each sample's index in the source
    labels: np.ndarray
    classes: tuple[str, ...]
    class_directories: tuple[str, ...] = ()  # as spelled on disk, if classes are directories
    has_labels: bool = True
    is_flat_directory: bool = False  # the directory's name may or may not be a class

    @classmethod
    def from_source(
        cls,
        name: str,
        source: Source,
        labels: np.ndarray | None = None,
        classes: tuple[str, ...] = ("image",),
    ) -> "Split":
        """Create a split of all samples of `source`. Without `labels`, it has a single class."""
        class_indices = np.zeros(len(source), np.int64) if labels is None else labels
        return cls(
            name, source, np.arange(len(source)), class_indices, classes, has_labels=labels is not None
        )

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, name: str, ids: np.ndarray) -> "Split":
        return replace(self, name=name, rows=self.rows[ids], labels=self.labels[ids])

    def without_labels(self) -> "Split":
        return replace(self, has_labels=False, is_flat_directory=False)

    def read(self, sample: int) -> bytes | np.ndarray:
        return self.source.read(int(self.rows[sample]))

    def location(self, sample: int) -> str:
        return self.source.location(int(self.rows[sample]))

    def keys(self) -> list[str]:
        return [self.source.key(row) for row in self.rows.tolist()]

    @cached_property
    def array(self) -> np.ndarray | None:
        """Return all images by id, if the source stores them as one array."""
        source_images = self.source.array
        if source_images is None or np.array_equal(self.rows, np.arange(len(source_images))):
            return source_images
        return source_images[self.rows]

    @cached_property
    def pixels(self) -> RaggedBatch | None:
        """Return all images by id, if the source stores them decoded."""
        source_images = self.source.pixels
        if source_images is None and self.source.array is not None:
            source_images = RaggedBatch.from_images(self.source.array)
        return None if source_images is None else source_images[self.rows]

    def check_has_valid_images(self, valid_count: float) -> None:
        if not valid_count:
            raise InputError(f"every image of the {self.name} split is bad: none can be decoded")

    def get_uniform_size(self, max_side: float = np.inf) -> tuple[int, int] | None:
        """Return the size of the images if all have the same one, at most `max_side`; otherwise None."""
        uniform_size = None
        for size in self.sizes():
            if size != (uniform_size or size) or max(size) > max_side:
                return None
            uniform_size = size
        return uniform_size

    def sizes(self) -> Iterator[tuple[int, int]]:
        """Yield each image's height and width. Skip bad files, which the decoder reports."""
        if self.pixels is not None:
            yield from map(tuple, self.pixels.sizes.tolist())
            return
        cached_sizes = self.source.headers[["height", "width"]]
        for row in self._iterate_prefetched(self.rows, "Reading sizes", cached_sizes["height"] == 0):
            if not cached_sizes[row][0]:
                with suppress(OSError):
                    cached_sizes[row] = read_image_size(self.source.read(row))
            if cached_sizes[row][0]:
                yield cached_sizes[row].item()

    def fingerprint(self, quick: bool = False) -> str:
        """Return a hash of every image's stored bytes and class, in order.

        With `quick`, hash every file's name and length, but the contents of only evenly spaced files.
        """
        digest = hashlib.sha256(repr([self.classes[label] for label in self.labels.tolist()]).encode())
        if self.array is not None:
            digest.update(repr(self.array.shape).encode())
            digest.update(self.array.data)
            return digest.hexdigest()[:32]
        step = 1
        if quick:
            lengths = [
                self._get_byte_count(row)
                for row in iterate_with_progress(self.rows.tolist(), "Fingerprinting")
            ]
            digest.update(ascii((list(map(os.path.basename, self.keys())), lengths)).encode())
            step = sum(lengths) // QUICK_FINGERPRINT_BYTES + 1
        for row in self._iterate_prefetched(self.rows[::step], "Fingerprinting"):
            with suppress(OSError):
                digest.update(bytes(self.source.read(row)))
        return digest.hexdigest()[:32]

    def _iterate_prefetched(
        self, rows: np.ndarray, title: str, is_needed: np.ndarray | None = None
    ) -> Iterator[int]:
        """Yield `rows` with progress, and prefetch those that the mask `is_needed` of the source selects."""
        for position, row in enumerate(iterate_with_progress(rows.tolist(), title)):
            if position % DECODE_BATCH_SAMPLES == 0:
                batch = rows[position : position + DECODE_BATCH_SAMPLES]
                self.source.prefetch(batch if is_needed is None else batch[is_needed[batch]])
            yield row

    def get_byte_counts(self, ids: np.ndarray) -> np.ndarray:
        """Return the stored size of each sample, or 0 for an unreadable one."""
        return np.array(list(map(self._get_byte_count, self.rows[ids].tolist())), np.int64)

    def _get_byte_count(self, row: int) -> int:
        try:
            return self.source.byte_count(row)
        except OSError:
            return 0
