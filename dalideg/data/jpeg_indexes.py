"""The JPEG index of each sample of a split: read from a pack, or built on first use and kept on disk."""

import logging
import threading
from contextlib import suppress
from functools import cached_property

import numpy as np

from dalideg.base.spill import SpillFile
from dalideg.data.buffer_sizes import CACHE_SPILL_DISK_FRACTION, INDEX_BATCH_BYTES
from dalideg.data.encoded_image import DecodeError, EncodedImage, read_image_size
from dalideg.data.split import Split
from dalideg.kernels.gather import ByteBatch
from dalideg.kernels.jpeg_decoder import layout
from dalideg.kernels.jpeg_decoder.index import build_indexes, read_headers

logger = logging.getLogger("dalideg")


def build_oriented_indexes(files: ByteBatch) -> ByteBatch:
    """Return each file's index, or an empty one. Pillow reads the orientation where there may be one."""
    _, indexes = build_indexes(files)
    is_unknown = (read_headers(indexes)[:, layout.ORIENTATION] == layout.UNKNOWN_ORIENTATION) & (
        indexes.lengths > 0
    )
    for position, file, index in zip(
        np.flatnonzero(is_unknown), files[is_unknown], indexes[is_unknown], strict=True
    ):
        try:
            index.view(np.int32)[layout.ORIENTATION] = EncodedImage.from_bytes(file.tobytes()).orientation
        except DecodeError:  # the host decoder reports it
            indexes.lengths[position] = 0
    return indexes


class JpegIndexes:
    """Arrays by sample id. A sample that the indexed decoder cannot decode has only a size in its header."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self.headers = np.zeros((len(split), layout.HEADER_COLUMNS), np.int32)
        self._is_examined = np.zeros(len(split), bool)
        self._offsets = np.zeros(len(split), np.int64)  # in the spill file
        self._checksums = np.zeros(len(split), np.uint64)  # of the files
        self._is_disk_full = False
        self._lock = threading.Lock()

    @cached_property
    def _spill(self) -> SpillFile:
        return SpillFile(CACHE_SPILL_DISK_FRACTION)

    def examine(self, ids: np.ndarray) -> None:
        """Fill in the headers of those `ids` that have none yet."""
        with self._lock:
            new_ids = ids[~self._is_examined[ids]]
            if not len(new_ids):
                return
            stored = self._split.source.jpeg_indexes
            if stored is None:
                self._build(new_ids)
            else:
                self.headers[new_ids] = read_headers(stored[self._split.rows[new_ids]])
            for sample in new_ids[self.headers[new_ids, layout.INDEX_BYTES] == 0].tolist():
                with suppress(OSError):  # the host decoder reports a bad file
                    size = read_image_size(self._split.read(sample))
                    self.headers[sample, layout.HEIGHT : layout.WIDTH + 1] = size
            self._is_examined[new_ids] = True

    def _build(self, ids: np.ndarray) -> None:
        lengths = self._split.get_byte_counts(ids)
        is_candidate = (lengths > 0) & (lengths <= layout.MAX_FILE_BYTES) & (not self._is_disk_full)
        self.headers[ids] = 0
        ids, lengths = ids[is_candidate], lengths[is_candidate]
        batch_numbers = np.cumsum(lengths) // INDEX_BATCH_BYTES
        for batch_number in np.unique(batch_numbers):
            is_selected = batch_numbers == batch_number
            files = ByteBatch.allocate(lengths[is_selected])
            is_read = self._split.source.read_batch(self._split.rows[ids[is_selected]], files)
            self._store(ids[is_selected][is_read], files[is_read])

    def _store(self, ids: np.ndarray, files: ByteBatch) -> None:
        indexes = build_oriented_indexes(files)
        if not indexes.lengths.any():
            return
        offset = self._spill.append(indexes.flat)
        if offset is None:
            self._is_disk_full = True
            logger.warning(
                "%s has no room for more JPEG indexes, so the host decodes the other files. "
                "Set XDG_CACHE_HOME, or use dalideg pack --encoding jpeg.",
                self._spill.directory,
            )
            return
        self._offsets[ids] = offset + indexes.starts
        self._checksums[ids] = files.compute_checksums()
        self.headers[ids] = read_headers(indexes)

    def read(self, ids: np.ndarray, files: ByteBatch, indexes: ByteBatch) -> np.ndarray:
        """Read the files and indexes of indexed samples.

        Returns:
            A mask that is False for each file that has changed. The next `examine` indexes it again.
        """
        if not len(ids):
            return np.ones(0, bool)
        rows = self._split.rows[ids]
        is_intact = self._split.source.read_batch(rows, files)
        if self._split.source.jpeg_indexes is not None:  # a pack is verified when it is opened
            self._split.source.jpeg_indexes[rows].copy_to(indexes)
        else:
            offsets = self._offsets[ids]
            flat = self._spill.map_array(0, (int((offsets + indexes.lengths).max()),), np.dtype(np.uint8))
            ByteBatch(flat, offsets, indexes.lengths).copy_to(indexes)
            is_intact &= files.compute_checksums() == self._checksums[ids]
        self._is_examined[ids[~is_intact]] = False
        return is_intact
