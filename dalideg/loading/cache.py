"""Cache decoded images: in batches on a device (`ImageCache`), or per sample on the host (`SampleCache`)."""

import logging
from collections.abc import Callable, Generator, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dalideg.base.data_options import DECODERS
from dalideg.base.devices import get_total_memory
from dalideg.base.errors import check_name, check_range
from dalideg.base.progress import track_progress
from dalideg.base.spill import SpillFile
from dalideg.base.threads import get_thread_count, parallel_map
from dalideg.data.buffer_sizes import (
    CACHE_SPILL_DISK_FRACTION,
    DECODE_BATCH_SAMPLES,
    DEFAULT_GPU_CACHE_FRACTION,
    MAX_GPU_CACHE_FRACTION,
    MIN_DEFAULT_CACHE_GB,
)
from dalideg.data.decoder import (
    BadFiles,
    DecodedBatch,
    Decoder,
    RegionSampler,
    get_decode_batch_size,
    read_in_batches,
)
from dalideg.data.indexed_decoder import IndexedDecoder
from dalideg.data.split import Split
from dalideg.engines.pixels import ImageBatch
from dalideg.kernels.gather import upload_regions
from dalideg.kernels.ragged import RaggedBatch

logger = logging.getLogger("dalideg")


def get_cache_capacity(cache_gb: float | None, device: torch.device) -> float:
    """Return the cache's capacity in bytes. By default it grows with a GPU's memory."""
    capacity_bytes = 1e9 * (MIN_DEFAULT_CACHE_GB if cache_gb is None else cache_gb)
    if device.type == "cpu":
        return capacity_bytes
    total_bytes = get_total_memory(device)
    if cache_gb is None:
        capacity_bytes = max(capacity_bytes, total_bytes * DEFAULT_GPU_CACHE_FRACTION)
    return min(capacity_bytes, total_bytes * MAX_GPU_CACHE_FRACTION)


class ImageCache:
    """A split's clean images: cached on `device` if they all fit in `cache_gb`, otherwise streamed.

    The indexed decoder caches the compressed files if only those fit.
    """

    def __init__(
        self,
        split: Split,
        device: torch.device,
        on_bad: str = "error",
        cache_gb: float | None = None,
        decoder: str = "auto",
    ) -> None:
        check_range("cache_gb", cache_gb or 0, 0)
        check_name("decoder", decoder, DECODERS)
        self.split = split
        self.device = device
        self.bad_files = BadFiles(on_bad)
        is_array = split.source.array is not None
        self._cache_bytes = get_cache_capacity(np.inf if is_array else cache_gb, device)
        if not split.source.is_repeatable:
            self._cache_bytes = 0
        self.is_indexed = (
            decoder == "indexed"
            and device.type == "cuda"
            and split.source.is_repeatable
            and split.source.is_thread_safe
            and split.pixels is None
        )

    def _create_decoder(self, cache_bytes: float) -> Decoder | IndexedDecoder:
        if self.is_indexed:
            return IndexedDecoder(self.split, self.device, self.bad_files.record, cache_bytes)
        return Decoder(self.split, self.device, self.bad_files.record)

    @cached_property
    def _decoder(self) -> Decoder | IndexedDecoder:
        return self._create_decoder(self._cache_bytes)

    @cached_property
    def cached(self) -> RaggedBatch | None:
        """Return all images by id, or None if they are streamed. A bad file has size 0."""
        raw = self.split.pixels
        if raw is not None and self.device.type == "cpu":
            return raw
        if raw is not None:
            return self._fill(raw.nbytes) if 0 < raw.nbytes <= self._cache_bytes else None
        required_bytes = 0
        for height, width in self.split.sizes() if self._cache_bytes else ():
            required_bytes += 3 * height * width
            if required_bytes > self._cache_bytes:
                return None
        return self._fill(required_bytes) if required_bytes else None

    def _fill(self, byte_count: int) -> RaggedBatch | None:
        buffer = torch.empty(byte_count, dtype=torch.uint8, device=self.device)
        flat: Any = buffer.numpy() if self.device.type == "cpu" else buffer
        sizes = np.zeros((len(self.split), 2), np.int64)
        end = 0
        with track_progress("Decoding", len(self.split)) as advance:
            for batch in self._stream(self._create_decoder(0), [np.arange(len(self.split))]):
                count = batch.images.nbytes
                if end + count > byte_count:  # a file has changed since its size was read
                    return None
                if count:
                    flat[end : end + count] = batch.images.compact().flat
                sizes[batch.ids] = batch.images.sizes
                end += count
                advance(len(batch.ids))
        return RaggedBatch.from_buffer(flat[:end], sizes)

    @cached_property
    def uniform_batch(self) -> tuple[ImageBatch, np.ndarray] | None:
        """Return the cached images as (N, H, W, 3) and each id's index in it, if they have one size."""
        return None if self.cached is None else self.cached.as_batch()

    def filter_valid(self, ids: np.ndarray) -> np.ndarray:
        """Return `ids` without the cached bad files."""
        return ids[self.cached.sizes[ids, 0] > 0] if self.bad_files and self.cached is not None else ids

    def iterate_decoded(
        self, groups: Iterable[np.ndarray], regions: RegionSampler | None = None
    ) -> Generator[DecodedBatch, None, None]:
        """Yield each id group in batches of bounded size.

        With `regions`, other pixels may be omitted, and a cached group is one batch, since it is not copied.
        """
        cached = self.cached
        if cached is None:
            return self._stream(self._decoder, groups, regions)
        valid_groups = map(self.filter_valid, groups)
        if regions is None:
            return _slice_batches(cached, valid_groups)
        return (DecodedBatch(group, ids, cached[ids]) for group, ids in enumerate(valid_groups))

    def _stream(
        self,
        decoder: Decoder | IndexedDecoder,
        groups: Iterable[np.ndarray],
        regions: RegionSampler | None = None,
    ) -> Generator[DecodedBatch, None, None]:
        if self.split.pixels is None:
            yield from decoder.iterate_decoded(groups, regions)
            return
        for group, ids, images, _ in _slice_batches(self.split.pixels, groups):
            bounds = regions(images.sizes, ids) if regions else None
            uploaded = upload_regions(images, bounds, self.device)
            yield DecodedBatch(
                group, ids, uploaded, None if bounds is None else (bounds[:, :2], images.sizes)
            )

    def check_has_valid_images(self) -> None:
        self.split.check_has_valid_images(len(self.split) - len(self.bad_files))


def _slice_batches(images: RaggedBatch, groups: Iterable[np.ndarray]) -> Generator[DecodedBatch, None, None]:
    def slice_batch(group: int, ids: np.ndarray) -> DecodedBatch:
        ids = ids[: get_decode_batch_size(images.sizes[ids].prod(axis=1))]
        return DecodedBatch(group, ids, images[ids])

    return read_in_batches(groups, slice_batch, 64 * DECODE_BATCH_SAMPLES)


class SampleCache:
    """Random access to each sample's arrays: in memory up to `cache_gb`, and in a spill file beyond it."""

    def __init__(
        self,
        load: Callable[[int], tuple[np.ndarray, ...] | None],
        count: int,
        cache_gb: float,
        world_size: int = 1,
    ) -> None:
        """Fill the memory tier. `load` returns a sample's arrays, or None for a skipped bad file."""
        self._load = load
        self._count = count
        self._in_memory: dict[int, tuple[np.ndarray, ...] | None] = {}
        self._spilled: dict[int, list[Any]] = {}  # the offset, shape and dtype of each array
        self._fill(cache_gb * 1e9)
        self._spill = None if self.is_in_memory else SpillFile(CACHE_SPILL_DISK_FRACTION / world_size)

    @property
    def is_in_memory(self) -> bool:
        return len(self._in_memory) == self._count

    def _fill(self, capacity_bytes: float) -> None:
        with track_progress("Decoding", self._count) as advance:
            for start in range(0, self._count, get_thread_count()):
                count = min(get_thread_count(), self._count - start)
                for index, arrays in enumerate(self._load_range(start, count), start):
                    capacity_bytes -= sum(array.nbytes for array in arrays or ())
                    if capacity_bytes < 0:
                        logger.warning(
                            "cache_gb holds %d of %d images. The others go to a temporary file.",
                            index,
                            self._count,
                        )
                        return
                    self._in_memory[index] = arrays
                advance(count)

    def _load_range(self, start: int, count: int) -> list[tuple[np.ndarray, ...] | None]:
        return parallel_map(lambda offset: self._load(start + offset), count)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...] | None:
        if self._spill is None or index in self._in_memory:
            return self._in_memory[index]
        if index in self._spilled:
            return tuple(self._spill.map_array(*entry) for entry in self._spilled[index])
        arrays = self._load(index)
        entries = [
            (self._spill.append(np.ascontiguousarray(array).data), array.shape, array.dtype)
            for array in arrays or ()
        ]
        if entries and all(offset is not None for offset, _, _ in entries):
            self._spilled[index] = entries
        return arrays
