"""Decode a split on a GPU with the indexed JPEG decoder, and cache its compressed files there.

The host decodes every other file, so all pixels equal Pillow's. Python's cost is per batch, not per sample.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from dalideg.base.devices import get_total_memory
from dalideg.data.buffer_sizes import (
    COMPRESSED_CACHE_MARGIN,
    INDEXED_BATCH_MEMORY_FRACTION,
    INDEXED_BATCH_SAMPLES,
    SIZE_ESTIMATE_SAMPLES,
)
from dalideg.data.decoder import (
    DecodedBatch,
    Decoder,
    RegionSampler,
    get_decode_batch_size,
    iterate_concurrently,
    merge_batches,
    read_in_batches,
)
from dalideg.data.jpeg_indexes import JpegIndexes
from dalideg.data.split import Split
from dalideg.kernels.dispatch import import_cuda_kernels
from dalideg.kernels.gather import ByteBatch, allocate_host_bytes, get_aligned_starts, upload_regions
from dalideg.kernels.jpeg_decoder import layout
from dalideg.kernels.jpeg_decoder.index import get_oriented_sizes
from dalideg.kernels.ragged import RaggedBatch


class _Files(NamedTuple):
    """Indexed files in one buffer."""

    ids: np.ndarray
    offsets: np.ndarray  # of each file and of its index
    headers: np.ndarray


class _EncodedBatch(NamedTuple):
    group: int
    ids: np.ndarray
    cached: _Files
    staged: _Files
    staging_buffer: torch.Tensor
    host_ids: np.ndarray


class IndexedDecoder:
    def __init__(
        self, split: Split, device: torch.device, on_bad: Callable[[str, str], None], cache_bytes: float
    ) -> None:
        """Create a decoder that caches files on `device` as it reads them, if all fit in `cache_bytes`."""
        import_cuda_kernels()  # raises an error that names the missing extra
        self._device = device
        self._host_decoder = Decoder(split, torch.device("cpu"), on_bad)
        self._indexes = JpegIndexes(split)
        self._max_pixels = int(get_total_memory(device) * INDEXED_BATCH_MEMORY_FRACTION) // 3
        estimated_bytes = _estimate_byte_count(split) if cache_bytes else np.inf
        cache_bytes *= estimated_bytes <= cache_bytes
        self._cache_capacity = int(min(estimated_bytes * COMPRESSED_CACHE_MARGIN, cache_bytes))
        # The rest of the cache is for the pixels of the files that the host decodes.
        self._pixel_cache: dict[int, torch.Tensor] = {}
        self._free_pixel_bytes = cache_bytes - self._cache_capacity
        self._cache: torch.Tensor | None = None
        self._cache_end = 0
        self._cache_offsets = np.full((len(split), 2), -1)
        self._cache_lock = threading.Lock()

    def iterate_decoded(
        self, groups: Iterable[np.ndarray], regions: RegionSampler | None = None
    ) -> Generator[DecodedBatch, None, None]:
        """Yield at least one batch per id group. Reading, decoding and the consumer run concurrently."""
        return iterate_concurrently(
            self._device, self.read(groups), lambda batch: self.decode(batch, regions)
        )

    def read(self, groups: Iterable[np.ndarray]) -> Generator[_EncodedBatch, None, None]:
        return read_in_batches(groups, self._read_batch, INDEXED_BATCH_SAMPLES)

    def _read_batch(self, group: int, ids: np.ndarray) -> _EncodedBatch:
        """Read as many leading `ids` as fit in one decoded batch, except those that are cached."""
        self._indexes.examine(ids)
        headers = self._indexes.headers[ids]
        pixel_counts = headers[:, layout.HEIGHT].astype(np.int64) * headers[:, layout.WIDTH]
        count = get_decode_batch_size(pixel_counts, self._max_pixels)
        ids, headers = ids[:count], headers[:count]
        with self._cache_lock:
            cache_offsets = self._cache_offsets[ids]
        is_cached = cache_offsets[:, 0] >= 0
        is_staged = ~is_cached & (headers[:, layout.INDEX_BYTES] > 0)

        lengths = headers[is_staged][:, [layout.FILE_BYTES, layout.INDEX_BYTES]].astype(np.int64).ravel()
        starts, byte_count = get_aligned_starts(lengths)
        buffer = allocate_host_bytes(byte_count, self._device)
        items = ByteBatch(buffer.numpy(), starts, lengths)
        is_intact = self._indexes.read(ids[is_staged], items[0::2], items[1::2])
        is_staged[is_staged.copy()] = is_intact
        return _EncodedBatch(
            group,
            ids,
            _Files(ids[is_cached], cache_offsets[is_cached], headers[is_cached]),
            _Files(ids[is_staged], starts.reshape(-1, 2)[is_intact], headers[is_staged]),
            buffer,
            ids[~is_cached & ~is_staged],
        )

    def decode(self, encoded: _EncodedBatch, regions: RegionSampler | None) -> DecodedBatch:
        parts = []
        if len(encoded.cached.ids):
            assert self._cache is not None
            parts.append(_decode_files(self._cache, encoded.cached, regions))
        if len(encoded.staged.ids):
            parts.append(_decode_files(self._upload(encoded), encoded.staged, regions))
        parts += self._decode_on_host(encoded.host_ids, regions)
        return merge_batches(encoded.group, encoded.ids, parts)

    def _decode_on_host(self, ids: np.ndarray, regions: RegionSampler | None) -> Iterator[DecodedBatch]:
        is_cached = np.array([sample in self._pixel_cache for sample in ids.tolist()], bool)
        if is_cached.any():
            images = RaggedBatch.from_images(
                [self._pixel_cache[sample] for sample in ids[is_cached].tolist()]
            )
            yield DecodedBatch(0, ids[is_cached], images)
        for encoded in () if is_cached.all() else self._host_decoder.read([ids[~is_cached]]):
            has_room = self._free_pixel_bytes > 0
            decoded = self._host_decoder.decode(encoded, None if has_room else regions)
            images = upload_regions(decoded.images, None, self._device)
            self._free_pixel_bytes -= images.nbytes
            if has_room and self._free_pixel_bytes >= 0:
                self._pixel_cache |= zip(decoded.ids.tolist(), images, strict=True)
            yield decoded._replace(images=images)

    def _upload(self, encoded: _EncodedBatch) -> torch.Tensor:
        """Copy the staging buffer to the device: into the cache, if it has room."""
        with self._cache_lock:
            start = self._cache_end
            stop = start + len(encoded.staging_buffer)
            is_cached = (self._cache_offsets[encoded.staged.ids, 0] >= 0).all()  # by another iterator
            if is_cached or stop > self._cache_capacity:
                return encoded.staging_buffer.to(self._device, non_blocking=True)
            if self._cache is None:
                self._cache = torch.empty(self._cache_capacity, dtype=torch.uint8, device=self._device)
            data = self._cache[start:stop].copy_(encoded.staging_buffer, non_blocking=True)
            self._cache_offsets[encoded.staged.ids] = start + encoded.staged.offsets
            self._cache_end = stop
            return data


def _decode_files(data: torch.Tensor, files: _Files, regions: RegionSampler | None) -> DecodedBatch:
    from dalideg.kernels.jpeg_decoder.gpu import decode_files

    sizes = get_oriented_sizes(files.headers)
    bounds = regions(sizes, files.ids) if regions else None
    images = decode_files(data, files.offsets, files.headers, bounds)
    return DecodedBatch(0, files.ids, images, None if bounds is None else (bounds[:, :2], sizes))


def _estimate_byte_count(split: Split) -> float:
    """Estimate the size of all files and their indexes' tables, from evenly spaced files."""
    ids = np.arange(0, len(split), max(len(split) // SIZE_ESTIMATE_SAMPLES, 1))
    return len(split) * (float(split.get_byte_counts(ids).mean()) + 4 * layout.FIRST_ENTRY_WORD)
