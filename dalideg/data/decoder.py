"""Decode a split's samples to RGB: ordinary JPEG and PNG files with DALI, and others with Pillow.

The first read of a sample parses its header and validates its data. After that, a file that needs no EXIF
rotation takes the fast path: it is read and decoded in batches, optionally only in a region of interest.
"""

import io
import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dalideg.base.errors import InputError, check_name
from dalideg.base.threads import get_thread_count, parallel_map, prefetch
from dalideg.base.transfer import prefetch_to_device
from dalideg.data.buffer_sizes import (
    DECODE_BATCH_PIXELS,
    DECODE_BATCH_SAMPLES,
    DECODE_PREFETCH_DEPTH,
    READ_PREFETCH_DEPTH,
)
from dalideg.data.encoded_image import (
    DALI_JPEG,
    PILLOW,
    UNREAD,
    DecodeError,
    EncodedImage,
    apply_orientation,
    get_error_message,
)
from dalideg.data.split import Split
from dalideg.engines.pixels import ImageBatch, to_device
from dalideg.kernels.gather import ByteBatch, compute_checksum
from dalideg.kernels.jpeg_decoder.index import build_indexes
from dalideg.kernels.jpeg_decoder.status import Status
from dalideg.kernels.ragged import RaggedBatch

logger = logging.getLogger("dalideg.skipped")


RegionSampler = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (sizes, ids) to (top, left, bottom, right)
Content = EncodedImage | np.ndarray | Exception


class DecodedBatch(NamedTuple):
    """Consecutive samples of one id group, at their native sizes. Skipped bad files are omitted."""

    group: int
    ids: np.ndarray
    images: RaggedBatch
    regions: tuple[np.ndarray, np.ndarray] | None = None  # for cropped decoding: offsets and full sizes

    @property
    def sizes(self) -> np.ndarray:
        return self.regions[1] if self.regions else self.images.sizes


class _EncodedBatch(NamedTuple):
    group: int
    ids: np.ndarray
    fast_path: dict[int, np.ndarray]  # by id
    slow_path: dict[int, Content]


class BadFiles(dict[str, str]):
    """The error message of each skipped file, by path."""

    def __init__(self, on_bad: str) -> None:
        check_name("on_bad", on_bad, ("error", "skip"))
        self._should_skip = on_bad == "skip"

    def record(self, path: str, error_message: str) -> None:
        """Record a bad file, or raise InputError if `on_bad` is "error"."""
        if not self._should_skip:
            raise InputError(f"bad image {path}: {error_message}. Repair it, or pass --on_bad skip")
        if path not in self:
            logger.warning("Skipped bad image %s: %s.", path, error_message)
            self[path] = error_message


def is_batch_decodable(headers: np.ndarray) -> np.ndarray:
    """Return a mask of the samples that can take the fast path."""
    return (headers["decoder"] >= DALI_JPEG) & (headers["orientation"] == 1)


def get_decode_batch_size(pixel_counts: np.ndarray, max_pixels: int | None = None) -> int:
    """Return how many leading images form one decoded batch: up to the one that reaches `max_pixels`."""
    return min(
        int(np.searchsorted(np.cumsum(pixel_counts), max_pixels or DECODE_BATCH_PIXELS)) + 1,
        len(pixel_counts),
    )


def read_in_batches(
    groups: Iterable[np.ndarray], read: Callable[[int, np.ndarray], Any], max_samples: int
) -> Generator[Any, None, None]:
    """Yield `read(group, ids)`, a batch of some leading `ids`, until each group is read; at least once."""
    for group, ids in enumerate(groups):
        while True:
            batch = read(group, ids[:max_samples])
            yield batch
            ids = ids[len(batch.ids) :]
            if not len(ids):
                break


def iterate_concurrently[Encoded](
    device: torch.device,
    encoded_batches: Generator[Encoded, None, None],
    decode: Callable[[Encoded], DecodedBatch],
) -> Generator[DecodedBatch, None, None]:
    """Read `encoded_batches` on one thread, and `decode` them on another."""

    def decode_batches() -> Generator[DecodedBatch, None, None]:
        with closing(prefetch(encoded_batches, READ_PREFETCH_DEPTH)) as prefetched:
            yield from map(decode, prefetched)

    return prefetch_to_device(device, decode_batches(), depth=DECODE_PREFETCH_DEPTH)


def merge_batches(group: int, ids: np.ndarray, parts: list[DecodedBatch]) -> DecodedBatch:
    """Return the samples of `parts` in the order of `ids`, without those that no part has."""
    parts = [part for part in parts if len(part.ids)]
    if not parts:
        return DecodedBatch(group, ids[:0], RaggedBatch.from_images([]))
    if len(parts) == 1 and np.array_equal(parts[0].ids, ids):
        return parts[0]._replace(group=group)
    part_ids = np.concatenate([part.ids for part in parts])
    ids = ids[np.isin(ids, part_ids)]
    sorter = np.argsort(part_ids)
    order = sorter[np.searchsorted(part_ids, ids, sorter=sorter)]
    corners = np.concatenate([part.regions[0] if part.regions else 0 * part.sizes for part in parts])
    sizes = np.concatenate([part.sizes for part in parts])
    images = RaggedBatch.concatenate([part.images for part in parts])
    return DecodedBatch(group, ids, images[order], (corners[order], sizes[order]))


class Decoder:
    def __init__(self, split: Split, device: torch.device, on_bad: Callable[[str, str], None]) -> None:
        """Create a decoder that calls `on_bad(path, error_message)` for each bad file."""
        self._split = split
        self._device = device
        self._on_bad = on_bad
        self._headers = split.source.headers
        self._runners: dict[bool, Any] = {}

    def iterate_decoded(
        self, groups: Iterable[np.ndarray], regions: RegionSampler | None = None
    ) -> Generator[DecodedBatch, None, None]:
        """Yield at least one batch per id group. Reading, decoding and the consumer run concurrently."""
        return iterate_concurrently(
            self._device, self.read(groups), lambda batch: self.decode(batch, regions)
        )

    def read(self, groups: Iterable[np.ndarray]) -> Generator[_EncodedBatch, None, None]:
        pending: dict[int, Content] = {}  # read, but left for a later batch
        return read_in_batches(
            groups, partial(self._read_encoded_batch, pending=pending), DECODE_BATCH_SAMPLES
        )

    def _read_encoded_batch(self, group: int, ids: np.ndarray, pending: dict[int, Content]) -> _EncodedBatch:
        """Read as many leading `ids` as fit in one decoded batch."""
        headers = self._headers[self._split.rows[ids]]
        pixels = headers["height"].astype(np.int64) * headers["width"]
        is_fast_path = is_batch_decodable(headers)
        slow_path = np.flatnonzero(~is_fast_path)
        if len(slow_path):
            self._split.source.prefetch(self._split.rows[ids[slow_path]])
        step = get_thread_count() if self._split.source.is_thread_safe else 1
        for start in range(0, len(slow_path), step):
            indices = slow_path[start : start + step]
            if pixels[: indices[0]].sum() >= DECODE_BATCH_PIXELS:
                break
            samples = ids[indices].tolist()
            pending |= _map_samples(
                self._read_sample, [sample for sample in samples if sample not in pending]
            )
            pixels[indices] = [_count_pixels(pending[sample]) for sample in samples]
        ids = ids[: get_decode_batch_size(pixels)]
        is_fast_path = is_fast_path[: len(ids)]
        contents = {sample: pending.pop(sample) for sample in ids[~is_fast_path].tolist()}

        fast_ids = ids[is_fast_path]
        files = ByteBatch.allocate(headers["length"][: len(ids)][is_fast_path])
        is_intact = self._split.source.read_batch(self._split.rows[fast_ids], files)
        is_intact &= files.compute_checksums() == headers["checksum"][: len(ids)][is_fast_path]
        contents |= {sample: self._reread_sample(sample) for sample in fast_ids[~is_intact].tolist()}
        fast_path = dict(zip(fast_ids[is_intact].tolist(), files[is_intact], strict=True))
        return _EncodedBatch(group, ids, fast_path, contents)

    def _reread_sample(self, sample: int) -> Content:
        """Discard the cached header of a file that has changed, and read the file again."""
        self._headers["decoder"][self._split.rows[sample]] = UNREAD
        return self._read_sample(sample)

    def _read_sample(self, sample: int) -> Content:
        try:
            content = self._split.read(sample)
            if not isinstance(content, bytes):
                return content
            header = self._headers[self._split.rows[sample]]
            if header["decoder"] == UNREAD or header["checksum"] != compute_checksum(content):
                header["decoder"] = UNREAD
                return EncodedImage.from_bytes(content)
            height, width, orientation, decoder, *_ = header.item()
            return EncodedImage(content, (height, width), orientation, decoder)
        except OSError as error:
            return error

    def decode(self, encoded: _EncodedBatch, regions: RegionSampler | None) -> DecodedBatch:
        ids = np.array(list(encoded.fast_path), np.int64)
        headers = self._headers[self._split.rows[ids]]
        sizes = np.column_stack([headers["height"], headers["width"]]).astype(np.int64)
        bounds = regions(sizes, ids) if regions else None
        batch = self._decode_with_dali(list(encoded.fast_path.values()), bounds)
        parts = []
        slow_path = encoded.slow_path
        if batch is None:
            slow_path = slow_path | {sample: self._reread_sample(sample) for sample in encoded.fast_path}
        else:
            parts.append(DecodedBatch(0, ids, batch, None if bounds is None else (bounds[:, :2], sizes)))
        if slow_path:
            images = self._decode_slow_path(slow_path)
            slow_ids = [sample for sample in encoded.ids.tolist() if sample in images]
            batch = RaggedBatch.from_images([images[sample] for sample in slow_ids])
            parts.append(DecodedBatch(0, np.array(slow_ids, np.int64), batch))
        return merge_batches(encoded.group, encoded.ids, parts)

    def _decode_slow_path(self, contents: dict[int, Content]) -> dict[int, ImageBatch]:
        encoded_images = {sample: item for sample, item in contents.items() if isinstance(item, EncodedImage)}
        is_new = self._headers["decoder"][self._split.rows[list(encoded_images)]] == UNREAD
        new = [sample for sample, unread in zip(encoded_images, is_new, strict=True) if unread]
        # DALI conceals JPEG corruption, so a new file is first decoded strictly on the host.
        unverified = [sample for sample in new if encoded_images[sample].decoder == DALI_JPEG]
        if unverified and self._device.type == "cuda":  # the index pass is as strict, and computes no pixels
            statuses, _ = build_indexes(
                ByteBatch.from_items([encoded_images[sample].encoded for sample in unverified])
            )
            unverified = list(compress(unverified, statuses != Status.OK))
        results = contents | _map_samples(lambda sample: _decode_on_host(encoded_images[sample]), unverified)
        for_dali = {
            sample: encoded_image
            for sample, encoded_image in encoded_images.items()
            if encoded_image.decoder != PILLOW
            and not isinstance(results[sample], Exception)
            and (
                results[sample] is encoded_image or self._device.type == "cuda"
            )  # one decoder in every epoch
        }
        images = self._decode_and_orient_with_dali(for_dali)
        host_samples = [
            sample
            for sample in encoded_images
            if sample not in images and results[sample] is encoded_images[sample]
        ]
        results |= _map_samples(lambda sample: _decode_on_host(encoded_images[sample]), host_samples)
        for sample, result in results.items():
            if isinstance(result, Exception):
                self._on_bad(self._split.location(sample), get_error_message(result))
            elif sample not in images and isinstance(result, np.ndarray):
                images[sample] = to_device(np.ascontiguousarray(result), self._device)

        fields = self._headers[["height", "width", "orientation", "decoder", "length", "checksum"]]
        for sample in images.keys() & new:
            encoded_image = encoded_images[sample]
            decoder = PILLOW if sample in host_samples else encoded_image.decoder
            fields[self._split.rows[sample]] = (
                *encoded_image.size,
                encoded_image.orientation,
                decoder,
                len(encoded_image.encoded),
                compute_checksum(encoded_image.encoded),
            )
        return images

    def _decode_and_orient_with_dali(self, encoded_images: dict[int, EncodedImage]) -> dict[int, ImageBatch]:
        """Return the images that DALI can decode. After a failure, retry the files one at a time."""
        batch = self._decode_with_dali(
            [np.frombuffer(item.encoded, np.uint8) for item in encoded_images.values()], None
        )
        if batch is not None:
            pairs = zip(encoded_images.items(), batch, strict=True)
            return {
                sample: apply_orientation(image, encoded_image.orientation)
                for (sample, encoded_image), image in pairs
            }
        images: dict[int, ImageBatch] = {}
        if len(encoded_images) > 1:
            for sample, encoded_image in encoded_images.items():
                images |= self._decode_and_orient_with_dali({sample: encoded_image})
        return images

    def _decode_with_dali(self, files: list[np.ndarray], regions: np.ndarray | None) -> RaggedBatch | None:
        """Decode `files` as one batch. Return None if any of them is undecodable."""
        if not files:
            return RaggedBatch.from_images([])
        try:
            return self._run_dali(files, regions)
        except RuntimeError:
            # DALI has one exception type. If a valid file fails too, the data is not the cause: propagate.
            self._run_dali([_encode_probe_image()], None if regions is None else np.array([[0, 0, 1, 1]]))
            return None

    def _run_dali(self, files: list[np.ndarray], regions: np.ndarray | None) -> RaggedBatch:
        from dalideg.engines.dali.decoding import build_decode_graph
        from dalideg.engines.dali.runner import PipelineRunner, convert_to_ragged, create_tensor_list

        has_regions = regions is not None
        if has_regions not in self._runners:
            # Only training decodes regions, and only training may be nondeterministic.
            hardware = has_regions and not torch.are_deterministic_algorithms_enabled()
            graph = partial(build_decode_graph, regions=has_regions, hardware=hardware)
            self._runners[has_regions] = PipelineRunner(graph, self._device)
        bounds = {}
        if regions is not None:
            bounds = {"starts": regions[:, :2].astype(np.int32), "ends": regions[:, 2:].astype(np.int32)}
        return convert_to_ragged(self._runners[has_regions](encoded=create_tensor_list(files), **bounds))


def _encode_probe_image() -> np.ndarray:
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "JPEG")
    return np.frombuffer(file.getvalue(), np.uint8)


def _map_samples(function: Callable[[int], Content], samples: list[int]) -> dict[int, Content]:
    return dict(zip(samples, parallel_map(lambda index: function(samples[index]), len(samples)), strict=True))


def _decode_on_host(encoded_image: EncodedImage) -> Content:
    try:
        return encoded_image.decode()
    except DecodeError as error:
        return error


def _count_pixels(content: Content) -> int:
    if isinstance(content, Exception):
        return 0
    height, width = content.size if isinstance(content, EncodedImage) else content.shape[:2]
    return height * width
