"""Estimate the blur, noise and JPEG quality of each production image."""

from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np
import pandas as pd
import torch

from dalideg.base.progress import track_progress
from dalideg.data.split import Split
from dalideg.degradations.camera import apply_downscale
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.engines.pixels import ImageBatch, get_device
from dalideg.kernels.ragged import RaggedBatch
from dalideg.loading.cache import ImageCache
from dalideg.profiling.estimator import BLUR_RANGE, NOISE_RANGE, LevelEstimator
from dalideg.profiling.features import compute_block_magnitudes, compute_tile_features, convert_to_planes
from dalideg.profiling.jpeg_quality import combine_qualities, detect_pixel_qualities, read_table_quality
from dalideg.profiling.tiles import align_tiles, sample_tiles

SIZE_SAMPLE_COUNT = 1000
CPU_BATCH_TILES = 256  # the planes of these fit in the cache
# A large image whose blur is near the end of BLUR_RANGE is estimated again, downscaled.
LARGE_BLUR = 4.0
LARGE_BLUR_SCALE = 4
LARGE_BLUR_MIN_SIDE = 768


def sample_sizes(images: ImageCache) -> np.ndarray:
    """Return the (height, width) of up to SIZE_SAMPLE_COUNT evenly spaced images."""
    split = images.split
    sample = split.take(split.name, np.arange(0, len(split), -(-len(split) // SIZE_SAMPLE_COUNT)))
    sizes = np.array(list(sample.sizes()) or list(split.sizes()))
    split.check_has_valid_images(len(sizes))
    return sizes


def _estimate_batch(
    estimator: LevelEstimator, images: Sequence[ImageBatch], table_qualities: np.ndarray, tile_count: int
) -> np.ndarray:
    """Return a row of (blur, noise, quality) for each image."""
    tiles = torch.cat([sample_tiles(torch.as_tensor(image)[None], tile_count) for image in images])
    planes = convert_to_planes(align_tiles(tiles))
    block_magnitudes = compute_block_magnitudes(planes[0])
    qualities = combine_qualities(table_qualities, detect_pixel_qualities(block_magnitudes))
    sigmas = estimator(compute_tile_features(planes, block_magnitudes), planes.new_tensor(qualities))
    return np.column_stack([sigmas.cpu().numpy(), qualities])


def estimate_image_levels(
    estimator: LevelEstimator, images: RaggedBatch, table_qualities: np.ndarray, tile_count: int
) -> np.ndarray:
    """Return (blur, noise, quality) per image, rounded, in the pixels of that image. NaN means absent."""
    batch_size = len(images) if get_device(images.flat).type == "cuda" else CPU_BATCH_TILES // tile_count

    def estimate_slice(index: int) -> np.ndarray:
        selected = slice(index * batch_size, (index + 1) * batch_size)
        return _estimate_batch(estimator, images[selected], table_qualities[selected], tile_count)

    slice_count = -(-len(images) // batch_size)
    levels = np.concatenate([estimate_slice(index) for index in range(slice_count)])
    large = np.flatnonzero((levels[:, 0] > LARGE_BLUR) & (images.sizes.min(axis=1) >= LARGE_BLUR_MIN_SIDE))
    if len(large):
        downscaled = apply_downscale(images[large], np.full(len(large), LARGE_BLUR_SCALE), large)
        blur = _estimate_batch(estimator, downscaled, np.full(len(large), np.nan), tile_count)[:, 0]
        levels[large, 0] = np.maximum(LARGE_BLUR_SCALE * blur, levels[large, 0])
    for sigmas, name, minimum in zip(
        levels.T, ("blur", "noise"), (BLUR_RANGE[0], NOISE_RANGE[0]), strict=False
    ):
        sigmas[:] = np.where(sigmas < minimum, np.nan, sigmas.clip(*DEGRADATIONS[name].valid).round(2))
    return levels


def _read_table_qualities(split: Split, ids: np.ndarray) -> np.ndarray:
    qualities = np.full(len(ids), np.nan)
    for index, sample in enumerate(ids.tolist()):
        with suppress(OSError):  # the decoder reports a bad file
            qualities[index] = read_table_quality(split.read(sample))
    return qualities


def estimate_levels(estimator: LevelEstimator, images: ImageCache, tile_count: int) -> pd.DataFrame:
    """Return the rows of levels.csv, indexed by sample id. A skipped bad file has no row."""
    split = images.split
    # The decoder reads on another thread, so a source that forbids that is read before it starts.
    qualities = None if split.source.is_thread_safe else _read_table_qualities(split, np.arange(len(split)))
    parts = []
    with (
        track_progress("Estimating levels", len(split)) as advance,
        closing(images.iterate_decoded([np.arange(len(split))])) as decoded_batches,
    ):
        for decoded in decoded_batches:
            if len(decoded.ids):
                table_qualities = (
                    _read_table_qualities(split, decoded.ids) if qualities is None else qualities[decoded.ids]
                )
                levels = estimate_image_levels(estimator, decoded.images, table_qualities, tile_count)
                parts.append(np.column_stack([decoded.ids, levels, decoded.sizes]))
                advance(len(decoded.ids))
    images.check_has_valid_images()
    table = pd.DataFrame(np.concatenate(parts), columns=["id", "blur", "noise", "jpeg", "height", "width"])
    table = table.astype({"id": int, "height": int, "width": int}).set_index("id")
    table.insert(0, "path", [split.source.key(row) for row in split.rows[table.index].tolist()])
    return table
