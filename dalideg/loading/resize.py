"""Crop and resize images according to a `ResizeCropConfig`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.transfer import upload_indices
from dalideg.engines.pixels import ImageBatch, to_device
from dalideg.kernels.dispatch import import_cuda_kernels
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize
from dalideg.kernels.resize.tables import INTERPOLATIONS
from dalideg.loading.crop_config import ResizeCropConfig


def crop_windows(
    images: ImageBatch, ids: np.ndarray, windows: np.ndarray, size: tuple[int, int]
) -> ImageBatch:
    """Crop integer `windows` from `images[ids]` in one gather."""
    indices = tuple(upload_indices(images, np.vstack([ids, windows[:, :2].T]).astype(np.int64)))
    if isinstance(images, np.ndarray):
        return np.lib.stride_tricks.sliding_window_view(images, (*size, 3), (1, 2, 3))[(*indices, 0)]
    return images.unfold(1, size[0], 1).unfold(2, size[1], 1).movedim(3, 5)[indices].contiguous()


class Resizer:
    def __init__(self, crop_config: ResizeCropConfig, device: torch.device) -> None:
        self._crop_config = crop_config
        self._device = device

    def __call__(
        self, images: Sequence[ImageBatch], windows: np.ndarray | None = None, regions: Any = None
    ) -> ImageBatch:
        """Resize `windows` of `images`, by default the center crops. `regions` is `DecodedBatch.regions`."""
        size = self._crop_config.size
        if not len(images):
            return to_device(np.empty((0, *size, 3), np.uint8), self._device)
        batch = RaggedBatch.from_images(images)
        if windows is None:
            needs_reference = self._crop_config.needs_reference_transform(batch.sizes)
            windows = self._crop_config.get_center_windows(batch.sizes)
            windows[needs_reference] = (0, 0, *size)
            regions = None
            if needs_reference.any():
                batch = RaggedBatch.from_images(
                    [
                        self._apply_reference_transform(image) if needs_reference[index] else image
                        for index, image in enumerate(batch)
                    ]
                )
        if self._device.type == "cuda":
            import_cuda_kernels()  # raises an error that names the missing extra
        resized = resize(batch, size, INTERPOLATIONS[self._crop_config.interpolation], windows, regions)
        return resized.flat.reshape(-1, *size, 3)

    @cached_property
    def _timm_transform(self) -> Any:
        from timm.data import create_transform

        crop_config = self._crop_config
        return create_transform(
            (3, *crop_config.size),
            interpolation=crop_config.interpolation,
            mean=crop_config.border_color,
            crop_pct=crop_config.crop_pct,
            crop_mode=crop_config.crop_mode,
            normalize=False,
        )

    def _apply_reference_transform(self, image: ImageBatch) -> ImageBatch:
        host = image if isinstance(image, np.ndarray) else image.cpu().numpy()
        if self._crop_config.processor:
            return to_device(self._crop_config.processor(host), self._device)
        resized = self._timm_transform(Image.fromarray(host)).permute(1, 2, 0).contiguous()
        return to_device(resized.numpy(), self._device)
