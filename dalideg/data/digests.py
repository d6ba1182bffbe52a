"""Identify samples by a hash of their pixels, independent of file name and format."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.files import encode_npz, get_cache_directory, read_arrays, write_atomically
from dalideg.base.progress import iterate_with_progress, track_progress
from dalideg.base.threads import parallel_map
from dalideg.data.decoder import DecodedBatch, Decoder
from dalideg.data.split import Split

MIN_CACHED_SAMPLES = 1000  # samples; smaller splits are fast to decode again


def _hash_parts(*parts: bytes | memoryview) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little")


def compute_digest(image: np.ndarray) -> int:
    return _hash_parts(repr(image.shape).encode(), np.ascontiguousarray(image).data)


def get_pixel_digests(split: Split) -> np.ndarray:
    """Return each sample's digest, or 0 for a bad file. Decode on the CPU, so that machines agree."""
    digests = split.source.headers["digest"]
    if split.source.array is not None:
        for row in split.rows[digests[split.rows] == 0].tolist():
            digests[row] = compute_digest(split.source.array[row])
    elif not digests[split.rows].all():
        cache = _HeaderCache(split)
        cache.load()
        if _compute_missing_digests(split):
            cache.save()
    return digests[split.rows]


def _compute_missing_digests(split: Split) -> bool:
    """Decode the samples without a digest. Return whether any digest was added."""
    digests = split.source.headers["digest"]
    missing_ids = np.flatnonzero(digests[split.rows] == 0)
    if not len(missing_ids):
        return False
    decoder = Decoder(split, torch.device("cpu"), on_bad=lambda path, error_message: None)
    with track_progress(f"Identifying the {split.name} images", len(missing_ids)) as advance:
        for batch in decoder.iterate_decoded([missing_ids]):
            record_digests(split, batch)
            advance(len(batch.ids))
    return bool(digests[split.rows[missing_ids]].any())


def compute_digests(images: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(parallel_map(lambda index: compute_digest(images[index]), len(images)), np.uint64)


def record_digests(split: Split, batch: DecodedBatch) -> None:
    split.source.headers["digest"][split.rows[batch.ids]] = compute_digests(batch.images)


def compute_stamps(split: Split) -> np.ndarray:
    """Return a hash of each sample's modification stamp, or 0 if the source has no stamps."""
    stamps = np.zeros(len(split), np.uint64)
    for sample, row in enumerate(iterate_with_progress(split.rows.tolist(), "Indexing")):
        with suppress(OSError):
            stamp = split.source.stamp(row)
            if stamp is not None:
                stamps[sample] = _hash_parts(ascii((split.source.key(row), stamp)).encode())
    return stamps


class _HeaderCache:
    """A split's headers in the cache directory, keyed by each file's stamp."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._path = (
            get_cache_directory() / "headers" / f"{_hash_parts(ascii(split.location(0)).encode()):016x}.npz"
        )
        self._stamps = (
            compute_stamps(split) if len(split) >= MIN_CACHED_SAMPLES else np.zeros(len(split), np.uint64)
        )

    def load(self) -> None:
        if not self._stamps.any():
            return
        with suppress(OSError, InputError, TypeError):  # an unreadable cache is a miss
            stored = read_arrays(self._path, "stamps", "headers")
            indices = np.searchsorted(stored["stamps"], self._stamps) % len(stored["stamps"])
            is_hit = (stored["stamps"][indices] == self._stamps) & (self._stamps != 0)
            self._split.source.headers[self._split.rows[is_hit]] = stored["headers"][indices[is_hit]]

    def save(self) -> None:
        if not self._stamps.any():
            return
        order = np.argsort(self._stamps)
        headers = self._split.source.headers[self._split.rows[order]]
        with suppress(OSError):
            write_atomically(self._path, encode_npz(stamps=self._stamps[order], headers=headers))


def match_digests(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return a mask of the `digests` that occur in `others`. The 0 of a bad file never matches."""
    return np.isin(digests, others) & (digests != 0)
