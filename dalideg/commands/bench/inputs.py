"""Benchmark inputs: the user's data or a real photo, because JPEG speed depends on image content."""

from functools import cached_property
from pathlib import Path

import matplotlib.cbook
import numpy as np
import torch
from PIL import Image

from dalideg.data.readers import open_data
from dalideg.data.source import FileSource
from dalideg.data.split import Split
from dalideg.engines.pixels import get_image_sizes
from dalideg.kernels import rng
from dalideg.loading.cache import ImageCache
from dalideg.loading.crop_config import ResizeCropConfig
from dalideg.loading.resize import Resizer

# A GPU takes 256 files in two batches, so it would be timed mostly on starting an epoch.
_FILE_COUNTS = {"cpu": 256, "cuda": 16384}
_SOURCE_IMAGE_COUNT = 64


class BenchmarkInputs:
    def __init__(
        self, data: str | None, data_root: str | None, temporary_directory: Path, device: torch.device
    ) -> None:
        self._temporary_directory = temporary_directory
        self._file_count = _FILE_COUNTS[device.type]
        self._repeats_files = device.type == "cuda"
        self.user_split = None
        if data is not None:
            splits = open_data(data, data_root).splits
            self.user_split = splits.get("train") or next(iter(splits.values()))

    def sample_split(self, count: int) -> Split:
        """Return a seeded random subset of the user's split, with at most `count` samples."""
        assert self.user_split is not None
        return self.user_split.take(
            "sample", np.sort(rng.random_permutation(len(self.user_split), 0, rng.SHUFFLE, 0)[:count])
        )

    @cached_property
    def _source_images(self) -> list[np.ndarray]:
        if self.user_split is None:
            with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:  # type: ignore[union-attr]
                return [np.asarray(Image.open(file))]
        sample = self.sample_split(_SOURCE_IMAGE_COUNT)
        batches = ImageCache(sample, torch.device("cpu"), cache_gb=0).iterate_decoded(
            [np.arange(len(sample))]
        )
        return [np.asarray(image) for batch in batches for image in batch.images]

    def generate_crops(self, count: int, height: int, width: int) -> np.ndarray:
        """Return `count` random resized crops, of which at most 256 are distinct."""
        crop_config = ResizeCropConfig("resized", (height, width))
        ids = np.arange(min(count, 256))
        source_images = [self._source_images[sample % len(self._source_images)] for sample in ids]
        crops = Resizer(crop_config, torch.device("cpu"))(
            source_images, crop_config.sample_training_windows(get_image_sizes(source_images), ids, 0, 0)
        )
        return np.resize(np.asarray(crops), (count, height, width, 3))

    @cached_property
    def files(self) -> Split:
        """Return the user's files, or generated JPEGs with ImageNet's typical dimensions and file size."""
        if self.user_split is not None and self.user_split.source.array is None:
            sample = self.sample_split(self._file_count)
            count = self._file_count if self._repeats_files else len(sample)
            return sample.take("sample", np.arange(count) % len(sample))
        rng = np.random.default_rng(0)
        names = []
        for index, image in enumerate(self.generate_crops(32, 375, 500)):
            noisy = (image + rng.normal(0, 8, (375, 500, 1))).clip(0, 255).astype(np.uint8)
            names.append(f"{index}.jpg")
            Image.fromarray(noisy.transpose(1, 0, 2) if index % 4 == 0 else noisy).save(
                self._temporary_directory / names[-1], quality=92
            )
        return Split.from_source(
            "sample", FileSource(self._temporary_directory, names * (self._file_count // len(names)))
        )
