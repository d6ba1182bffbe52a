"""`Loader`: augmented, normalized batches on a device."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.base.threads import get_thread_count
from dalideg.base.transfer import upload
from dalideg.data.dataset import Dataset
from dalideg.data.readers import open_data
from dalideg.data.split import Split
from dalideg.degradations.plan import Plan, build_clean_plan
from dalideg.engines.pixels import Normalization, to_channels_last
from dalideg.loading.augment import Augment
from dalideg.loading.batches import Batch, BatchLoader, concatenate_batches
from dalideg.loading.cache import ImageCache
from dalideg.loading.crop_config import ResizeCropConfig, resolve_loader_crop_config
from dalideg.loading.pipeline import BatchPipeline, ResizedBatch, WindowSampler
from dalideg.loading.targets import TargetTable
from dalideg.loading.user_transform import apply_user_transform


class Loader(BatchLoader):
    """Iterate over (images, labels) batches. Each iteration is one epoch.

    Images are normalized, (N, 3, H, W) and channels-last.

    Args:
        data: A dataset name, a path, a map-style dataset or an (images, labels) pair.
        augment: The training augmentation. None gives clean images.
        batch_size: The number of images per batch, over all ranks.
        split: "train", "val", "test" or "all".
        shuffle: Whether to shuffle every epoch. Default: whether there is an `augment`.
        device: The device of the batches.
        dtype: The dtype of the images.
        mean: The per-channel mean, for pixels in [0, 1]. Default: the training split's.
        std: The per-channel standard deviation, likewise.
        crop: "pad", "resized", "patch" or "none". Default: selected from the image sizes.
        image_size: The side of the output images in pixels.
        degrade_at: "resized" or "native": whether to degrade after or before resizing.
        on_bad: "error" or "skip", for unreadable files.
        cache_gb: The size up to which the split is cached. Default: 4, or 15% of a larger GPU's memory.
        decoder: "auto", "dali" or "indexed": the decoder of JPEG files on a GPU.
        engine: "fused" or "dali". Default: the augment's.
        data_root: The directory of named datasets.
        rank: The index of this process's shard of each batch.
        world_size: The number of shards.
        allow_empty: Whether a rank's shard of a small batch may be empty.
        transform: A function of a PIL image, applied after the resize.
    """

    def __init__(
        self,
        data: Any,
        augment: Augment | None = None,
        batch_size: int = 128,
        *,
        split: str | Split = "train",
        shuffle: bool | None = None,
        device: str | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        crop: str | ResizeCropConfig | None = None,
        image_size: int | None = None,
        degrade_at: str = "resized",
        on_bad: str = "error",
        cache_gb: float | None = None,
        decoder: str = "auto",
        engine: str | None = None,
        data_root: str | os.PathLike[str] | None = None,
        rank: int = 0,
        world_size: int = 1,
        allow_empty: bool = False,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if augment is not None and not isinstance(augment, Augment):
            raise InputError(f"augment must be a dalideg.Augment or None, not {augment!r:.60}")
        if (mean is None) != (std is None):
            raise InputError("pass both mean and std, or neither")
        dataset = None if data is None and isinstance(split, Split) else open_data(data, data_root)
        self.split = split if isinstance(split, Split) else open_data(dataset).split(split)
        changes_size = augment is not None and augment.table.changes_size
        if transform and (degrade_at == "native" or changes_size):
            raise InputError(
                "transform runs after the resize, so it cannot be used with degrade_at native "
                "or a size-changing degradation"
            )
        self.augment = augment
        self._transform = transform
        has_custom_targets = self.split.source.has_custom_targets
        self._targets = TargetTable(self.split, resolve_device(device)) if has_custom_targets else None
        super().__init__(
            len(self.split),
            batch_size,
            augment is not None if shuffle is None else shuffle,
            augment.seed if augment else 0,
            resolve_device(device),
            rank,
            world_size,
            allow_empty,
        )
        reference = self.split
        if dataset is not None and (mean is None or not isinstance(crop, ResizeCropConfig)):
            reference = _get_reference_split(dataset, self.split)
        self.crop_config = resolve_loader_crop_config(reference, crop, image_size)
        images = ImageCache(self.split, self.device, on_bad, cache_gb, decoder)
        self.bad_files = images.bad_files
        self._pipeline = BatchPipeline(
            images,
            self.crop_config,
            engine or (augment.engine if augment else "fused"),
            degrade_at,
            changes_size,
        )
        if mean is None or std is None:
            pipeline = self._pipeline
            if reference is not self.split:
                pipeline = BatchPipeline(
                    ImageCache(reference, self.device, on_bad, 0, decoder), self.crop_config, "fused"
                )
            mean, std = pipeline.compute_mean_std()
        self._normalization = Normalization(mean, std, dtype)  # type: ignore[arg-type]
        self.mean = self._normalization.mean
        self.std = self._normalization.std

    @property
    def classes(self) -> tuple[str, ...]:
        return self.split.classes

    def __iter__(self) -> Iterator[Any]:
        pairs = super().__iter__()
        return (
            ((images, *targets) for images, targets in pairs)
            if self.split.source.has_several_targets
            else pairs
        )

    def _iterate_batches(self, epoch: int, first_batch: int, clean: bool) -> Generator[Batch, None, None]:
        with closing(super()._iterate_batches(epoch, first_batch, clean)) as batches:
            for batch in batches:
                yield batch._replace(targets=self._targets.select(batch.ids)) if self._targets else batch

    def _get_batches_per_chunk(self, batch_size: int) -> int:
        return self._pipeline.get_batches_per_chunk(batch_size)

    @property
    def _should_prefetch(self) -> bool:
        if self._transform:
            return False
        has_unfused_steps = self.augment is not None and bool(self.augment.table.unfused_steps)
        return (has_unfused_steps or not self._pipeline.reads_cache_directly) and (
            self.device.type == "cuda" or get_thread_count() > 1
        )

    def _get_window_sampler(self, epoch: int) -> WindowSampler | None:
        return self.augment and partial(
            self.crop_config.sample_training_windows, seed=self.augment.seed, epoch=epoch
        )

    def _render(self, groups: list[np.ndarray], epoch: int, clean: bool) -> Generator[Batch, None, None]:
        with closing(self._pipeline.iterate_resized(groups, self._get_window_sampler(epoch))) as chunks:
            if not self._pipeline.is_native:
                yield from (self._render_chunk(chunk, epoch, clean) for chunk in chunks)
                return
            for _, parts in groupby(chunks, lambda chunk: chunk.group):
                yield concatenate_batches([self._render_chunk(chunk, epoch, clean) for chunk in parts])

    def _sample_plan(self, ids: np.ndarray, epoch: int) -> Plan:
        if self.augment is None:
            return build_clean_plan(ids)
        return self.augment.plan(
            ids, epoch, np.array([self.crop_config.size]), self.crop_config.crop == "pad", self.mean
        )

    def _render_chunk(self, chunk: ResizedBatch, epoch: int, clean: bool) -> Batch:
        plan = self._sample_plan(chunk.ids, epoch)
        if self._transform:
            resized = self._pipeline.render(chunk, build_clean_plan(chunk.ids), None)
            transformed = apply_user_transform(self._transform, resized, chunk.ids, self._seed, epoch)
            chunk = chunk._replace(images=transformed, sources=np.arange(len(transformed)))
        images = to_channels_last(self._pipeline.render(chunk, plan, self._normalization))
        views = (
            to_channels_last(self._pipeline.render(chunk, plan.to_clean_view(), self._normalization))
            if clean
            else None
        )
        return Batch(images, upload(self.split.labels[chunk.ids], self.device), chunk.ids, plan, views)


def _get_reference_split(dataset: Dataset, split: Split) -> Split:
    """Return the split that determines the crop, mean and std, for both training and testing."""
    if split.name in ("train", "all") or not dataset.holds_out or dataset.splits.keys() <= {"val", "test"}:
        return split
    return split if split is dataset.undivided else dataset.split("train")
