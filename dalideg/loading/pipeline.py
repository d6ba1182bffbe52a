"""Connect the cache to an engine: `iterate_resized_batches` resizes, and `BatchPipeline.render` degrades."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from dalideg.base.errors import InputError, check_name
from dalideg.base.transfer import upload_indices
from dalideg.data.buffer_sizes import CHUNK_VALUES, STREAMED_CHUNK_SAMPLES
from dalideg.data.decoder import DecodedBatch
from dalideg.data.split import Split
from dalideg.degradations.plan import Plan, build_clean_plan
from dalideg.degradations.unfused import DegradationError
from dalideg.engines import composite_degraded, create_engine
from dalideg.engines.pixels import ImageBatch, Normalization, get_image_sizes
from dalideg.kernels import rng
from dalideg.kernels.layout import DEGRADED
from dalideg.kernels.ragged import RaggedBatch, concatenate
from dalideg.loading.cache import ImageCache
from dalideg.loading.crop_config import ResizeCropConfig, get_decode_regions
from dalideg.loading.resize import Resizer, crop_windows

STATISTICS_PIXELS = 1 << 26

WindowSampler = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (sizes, ids) to crop windows


class ResizedBatch(NamedTuple):
    """Clean samples at the model's input size, to which any number of plans can be applied."""

    group: int  # the index of the id group that contains it
    ids: np.ndarray
    images: ImageBatch  # at the model's size
    sources: np.ndarray  # each sample's index in `images`
    originals: RaggedBatch | None = None  # kept only where degrading comes before resizing
    windows: np.ndarray | None = None  # of the originals, or None for center crops


def iterate_resized_batches(
    pipelines: Sequence["BatchPipeline"], groups: Iterable[np.ndarray], windows: WindowSampler | None = None
) -> Generator[tuple[ResizedBatch, ...], None, None]:
    """Decode each id group once, and resize it per pipeline. They may differ only in crop."""
    images = pipelines[0].images
    if all(pipeline.reads_cache_directly for pipeline in pipelines):  # cached pixels that need no resizing
        for group, ids in enumerate(groups):
            yield tuple(
                pipeline.crop_cached(group, images.filter_valid(ids), windows) for pipeline in pipelines
            )
        return

    def sample_regions(sizes: np.ndarray, ids: np.ndarray) -> np.ndarray:
        assert windows is not None
        return get_decode_regions(windows(sizes, ids), sizes, pipelines[0].crop_config)

    decodes_regions = windows is not None and len(pipelines) == 1 and not pipelines[0].is_native
    with closing(images.iterate_decoded(groups, sample_regions if decodes_regions else None)) as decoded:
        resized_batches = (
            tuple(pipeline.resize_batch(decoded_batch, windows) for pipeline in pipelines)
            for decoded_batch in decoded
        )
        if pipelines[0].is_native:  # the memory of a whole group of originals is unbounded
            yield from resized_batches
            return
        for _, parts in groupby(resized_batches, lambda chunks: chunks[0].group):
            yield tuple(_concatenate_resized(batches) for batches in zip(*parts, strict=True))


@contextmanager
def add_path_to_errors(split: Split, ids_per_image: int = 1) -> Iterator[None]:
    """Add the path of the failing sample to a DegradationError."""
    try:
        yield
    except DegradationError as error:
        raise InputError(
            f"{error} (in {split.location((error.sample or 0) // ids_per_image)})"
        ) from error.__cause__


def _concatenate_resized(parts: Sequence[ResizedBatch]) -> ResizedBatch:
    ids = np.concatenate([part.ids for part in parts])
    return ResizedBatch(
        parts[0].group, ids, concatenate([part.images for part in parts]), np.arange(len(ids))
    )


class BatchPipeline:
    """The stages from an image cache to rendered pixels: resize, degrade and normalize."""

    def __init__(
        self,
        images: ImageCache,
        crop_config: ResizeCropConfig,
        engine: str,
        degrade_at: str = "resized",
        changes_size: bool = False,
    ) -> None:
        """Set `changes_size` if any plan has a size-changing chain, which always runs before the resize."""
        check_name("degrade_at", degrade_at, ("resized", "native"))
        self.images = images
        self.crop_config = crop_config
        self.device = images.device
        self._degrades_all_natively = degrade_at == "native"
        self.is_native = self._degrades_all_natively or changes_size  # whether batches keep their originals
        if self.is_native and images.split.source.short_side:
            raise InputError(
                f"{'a size-changing degradation' if changes_size else 'degrade_at native'} needs the images "
                f"at their native size, but this pack downscaled them to {images.split.source.short_side} "
                "px; use its source data, or pack it with --short_side 0"
            )
        self._engine = create_engine(engine)
        self._resize = Resizer(crop_config, images.device)

    @property
    def reads_cache_directly(self) -> bool:
        """Return whether the engine can read cached pixels without a resize stage."""
        batch = self.images.uniform_batch
        return batch is not None and not self.is_native and self.crop_config.is_crop_only(batch[0].shape[1:3])

    def get_batches_per_chunk(self, batch_size: int) -> int:
        samples = CHUNK_VALUES[self.device.type] // (3 * self.crop_config.size[0] * self.crop_config.size[1])
        if self.images.cached is None and not self.images.is_indexed:
            samples = min(samples, STREAMED_CHUNK_SAMPLES)
        return max(samples // batch_size, 1)

    def iterate_resized(
        self, groups: Iterable[np.ndarray], windows: WindowSampler | None = None
    ) -> Generator[ResizedBatch, None, None]:
        """Yield one batch per id group, or several if the native-size originals are kept."""
        with closing(iterate_resized_batches([self], groups, windows)) as chunks:
            for (chunk,) in chunks:
                yield chunk

    def resize_batch(self, decoded_batch: DecodedBatch, windows: WindowSampler | None) -> ResizedBatch:
        boxes = windows(decoded_batch.sizes, decoded_batch.ids) if windows else None
        chunk = ResizedBatch(
            decoded_batch.group,
            decoded_batch.ids,
            self._resize(decoded_batch.images, boxes, decoded_batch.regions),
            np.arange(len(decoded_batch.ids)),
        )
        return chunk._replace(originals=decoded_batch.images, windows=boxes) if self.is_native else chunk

    def crop_cached(self, group: int, ids: np.ndarray, windows: WindowSampler | None) -> ResizedBatch:
        assert self.images.uniform_batch is not None
        cached, indices = self.images.uniform_batch
        if self.crop_config.is_identity(cached.shape[1:3]):
            return ResizedBatch(group, ids, cached, indices[ids])
        sizes = np.tile(cached.shape[1:3], (len(ids), 1))
        boxes = windows(sizes, ids) if windows else self.crop_config.get_center_windows(sizes)
        return ResizedBatch(
            group, ids, crop_windows(cached, indices[ids], boxes, self.crop_config.size), np.arange(len(ids))
        )

    def normalize(self, pixels: ImageBatch, normalization: Normalization) -> ImageBatch:
        return self._engine.render(pixels, build_clean_plan(np.arange(len(pixels))), normalization)

    def render(self, chunk: ResizedBatch, plan: Plan, normalization: Normalization | None) -> ImageBatch:
        with add_path_to_errors(self.images.split):
            return self._render_plan(chunk, plan.set_sources(chunk.sources), normalization)

    def _render_plan(
        self, chunk: ResizedBatch, plan: Plan, normalization: Normalization | None
    ) -> ImageBatch:
        needs_originals = self._degrades_all_natively or plan.table.changes_size
        if chunk.originals is None or not needs_originals or not plan.uses_fill(DEGRADED).any():
            return self._engine.render(chunk.images, plan, normalization)
        selected = np.flatnonzero(plan.uses_fill(DEGRADED))
        whole_plan = plan[selected].to_degradation_only()
        is_native = np.full(len(selected), True)
        if not self._degrades_all_natively:
            is_native = plan.table.size_changing_chains[plan.table.find_chains(whole_plan.rows)]
        native, others = np.flatnonzero(is_native), np.flatnonzero(~is_native)
        degraded = self._degrade_originals(chunk, whole_plan[native], selected[native])
        if len(others):
            other_plan = whole_plan[others].set_sources(chunk.sources[selected[others]])
            degraded = concatenate([degraded, self._engine.render(chunk.images, other_plan)])
            degraded = degraded[upload_indices(degraded, np.argsort(np.concatenate([native, others])))]
        return composite_degraded(self._engine, chunk.images, degraded, plan, normalization)

    def _degrade_originals(self, chunk: ResizedBatch, plan: Plan, indices: np.ndarray) -> ImageBatch:
        """Degrade the originals at `indices`, and resize them. Crop windows follow a change of size."""
        assert chunk.originals is not None
        degraded = self._engine.render_each(list(chunk.originals[indices]), plan)
        if chunk.windows is None:
            return self._resize(degraded)
        sizes = np.tile(get_image_sizes(degraded), 2)
        scales = sizes / np.tile(chunk.originals.sizes[indices], 2)
        return self._resize(degraded, np.minimum(chunk.windows[indices] * scales, sizes))

    def compute_mean_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the per-channel mean and std in [0, 1], over a fixed sample of the resized images."""
        count = max(STATISTICS_PIXELS // (self.crop_config.size[0] * self.crop_config.size[1]), 1)
        ids = np.sort(rng.random_permutation(len(self.images.split), 0, rng.SHUFFLE, 0)[:count])
        histogram = np.zeros((3, 256))
        for chunk in self.iterate_resized(np.array_split(ids, -(-len(ids) // STREAMED_CHUNK_SAMPLES))):
            pixels = torch.as_tensor(self.render(chunk, build_clean_plan(chunk.ids), None))
            for channel in range(3):
                histogram[channel] += (
                    torch.bincount(pixels[..., channel].ravel(), minlength=256).cpu().numpy()
                )
        self.images.check_has_valid_images()
        values = np.arange(256) / 255
        probabilities = histogram / histogram[0].sum()
        mean = probabilities @ values
        std = np.sqrt((probabilities * (values - mean[:, None]) ** 2).sum(axis=1))
        return tuple(mean.round(6).tolist()), tuple(np.maximum(std, 1 / 255).round(6).tolist())
