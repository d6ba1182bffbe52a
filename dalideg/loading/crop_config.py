"""Select the window of an image that is resized to the model's input size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dalideg.base.errors import InputError, check_integer, check_name, check_range
from dalideg.data.split import Split
from dalideg.kernels import rng
from dalideg.kernels.native import kernel
from dalideg.kernels.resize.tables import INTERPOLATIONS

CROPS = ("pad", "resized", "patch", "none")
MAX_PADDED_SIZE = 96
DEFAULT_IMAGE_SIZE = 224
MAX_SIZE = 8192


@dataclass(frozen=True)
class ResizeCropConfig:
    """Resize and crop settings.

    Evaluation resizes the shorter side to `size / crop_pct` and crops the center. In training, the crop
    `resized` takes a random resized crop, and `patch` moves the center crop to a random offset.
    """

    crop: str
    size: tuple[int, int]
    crop_pct: float = 1.0
    interpolation: str = "bilinear"
    # timm's modes are center, squash (ignores the aspect ratio) and border (pads).
    # floor is center with the rounding of transformers.
    crop_mode: str | None = None
    border_color: tuple[float, ...] = ()
    processor: Callable[[np.ndarray], np.ndarray] | None = None  # replaces resize and center crop

    def __post_init__(self) -> None:
        check_name("crop", self.crop, CROPS)
        check_name("interpolation", self.interpolation, INTERPOLATIONS)
        check_range("crop_pct", self.crop_pct, 0.01, 2)
        check_name("crop_mode", self.crop_mode or "center", ("center", "floor", "squash", "border"))

    def summary(self) -> str:
        size = f"{self.size[0]} x {self.size[1]} px"
        if self.crop != "resized":
            return f"{size}, crop {self.crop}"
        if self.processor:
            return f"{size}, by the model's processor"
        mode = "center" if self.crop_mode in (None, "floor") else self.crop_mode
        return f"{size}, {self.interpolation}, {mode} crop of {self.crop_pct:g}"

    def needs_reference_transform(self, sizes: np.ndarray) -> np.ndarray:
        """Return a mask of the images for which only the model library's transform is exact.

        timm may pad, and rounds non-square sizes differently. Pillow may swap its two resampling passes if
        one axis shrinks much more than the other.
        """
        if self.processor or self.crop_mode in (None, "floor"):
            return np.full(len(sizes), bool(self.processor))
        if self.crop_mode == "border" or self.crop_pct > 1 or self.size[0] != self.size[1]:
            return np.ones(len(sizes), bool)
        resized = self._get_resized_sizes(sizes)
        reduction = sizes - resized
        return (
            (reduction[:, 0] > 0)
            & (reduction[:, 0] > 2 * reduction[:, 1])
            & (resized.prod(axis=1) <= MAX_SIZE**2)
        )

    def with_image_size(self, image_size: int | None) -> "ResizeCropConfig":
        if image_size is None:
            return self
        check_integer("image_size", image_size, 1, MAX_SIZE)
        size = image_size, image_size
        return self if size == self.size else replace(self, size=size, processor=None)

    def is_identity(self, size: Sequence[int]) -> bool:
        """Return whether images of `size` are unchanged."""
        return tuple(size) == self.size and self.crop != "resized" and self.crop_pct == 1

    def is_crop_only(self, size: Sequence[int]) -> bool:
        """Return whether images of `size` need no resizing."""
        return self.crop != "resized" and not self.processor and tuple(size) == self._size_before_crop

    @property
    def _size_before_crop(self) -> tuple[int, ...]:
        return tuple(math.floor(side / self.crop_pct) for side in self.size)

    def _get_resized_sizes(self, sizes: np.ndarray) -> np.ndarray:
        target = np.array(self._size_before_crop)
        if self.crop_mode == "squash":
            return np.tile(target, (len(sizes), 1))
        # The side that needs the larger scale factor sets the scale, and the other is rounded down.
        limiting_axis = np.argmax(target / sizes, axis=1)[:, None]
        return np.maximum(
            sizes * target[limiting_axis] // np.take_along_axis(sizes, limiting_axis, axis=1), target
        )

    def get_center_windows(self, sizes: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
        """Return (top, left, bottom, right) per image, matching torchvision's Resize and CenterCrop.

        `offsets`, in [0, 1) per image and axis, position the windows instead of centering them.
        """
        resized = self._get_resized_sizes(sizes)
        slack = resized - self.size
        center = slack // 2 if self.crop_mode == "floor" else np.rint(slack / 2)
        corner = center if offsets is None else np.floor((slack + 1) * offsets)
        return np.concatenate([corner, corner + self.size], axis=1) * np.tile(sizes / resized, 2)

    def sample_training_windows(
        self, sizes: np.ndarray, ids: np.ndarray, seed: int, epoch: int
    ) -> np.ndarray:
        if self.crop == "resized":
            return _sample_random_windows(sizes, ids, seed, epoch)
        offsets = rng.sample_uniform(ids, 2, seed, rng.WINDOW, epoch) if self.crop == "patch" else None
        return self.get_center_windows(sizes, offsets)


def get_decode_regions(windows: np.ndarray, sizes: np.ndarray, crop_config: ResizeCropConfig) -> np.ndarray:
    """Return the integer regions that resizing `windows` reads, plus a margin for chroma upsampling."""
    scales = (windows[:, 2:] - windows[:, :2]) / crop_config.size
    margins = INTERPOLATIONS[crop_config.interpolation] * np.maximum(scales, 1) + 3
    bounds = np.hstack([np.maximum(windows[:, :2] - margins, 0), np.minimum(windows[:, 2:] + margins, sizes)])
    return bounds.astype(np.int64)


def resolve_crop_config(
    split: Split, crop: str | ResizeCropConfig | None, image_size: int | None
) -> ResizeCropConfig:
    if isinstance(crop, ResizeCropConfig):
        return crop
    if crop == "resized" or (crop and image_size):
        return select_crop_config(crop, image_size, None)
    return select_crop_config(crop, image_size, split.get_uniform_size(np.inf if crop else MAX_PADDED_SIZE))


def resolve_loader_crop_config(
    split: Split, crop: str | ResizeCropConfig | None, image_size: int | None
) -> ResizeCropConfig:
    """Resolve the crop as the command line does, except that arrays default to `pad`."""
    return resolve_crop_config(split, crop or (None if split.source.array is None else "pad"), image_size)


def select_crop_config(
    crop: str | None, image_size: int | None, uniform_size: tuple[int, int] | None
) -> ResizeCropConfig:
    """Return the config for `crop`. `uniform_size` is the size of the images, if all are equal."""
    if image_size is not None:
        check_integer("image_size", image_size, 1, MAX_SIZE)
    if crop is None:
        crop = "pad" if uniform_size is not None and max(uniform_size) <= MAX_PADDED_SIZE else "resized"
    check_name("crop", crop, CROPS)
    if crop == "resized":
        return ResizeCropConfig(crop, (image_size or DEFAULT_IMAGE_SIZE,) * 2, crop_pct=0.875)
    size = (image_size, image_size) if image_size else uniform_size
    if size is None:
        raise InputError(f"the images differ in size, so crop {crop} needs an image_size")
    if crop == "patch":  # 28 px of 32
        return ResizeCropConfig(
            crop, size if image_size else (max(size[0] * 7 // 8, 1), max(size[1] * 7 // 8, 1)), 0.875
        )
    return ResizeCropConfig(crop, size)


@kernel
def _sample_random_windows(sizes: np.ndarray, ids: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Sample crops as Szegedy et al. (2015): 8% to 100% of the area, aspect ratio 3:4 to 4:3."""
    windows = np.empty((len(ids), 4))
    for sample in range(len(ids)):
        key = rng.derive_sample_key(seed, rng.WINDOW, epoch, ids[sample])
        height = sizes[sample, 0]
        width = sizes[sample, 1]
        for attempt in range(10):
            area = height * width * (0.08 + 0.92 * rng.uniform(key, 2 + 2 * attempt))
            aspect = (4 / 3) ** (2 * rng.uniform(key, 3 + 2 * attempt) - 1)
            rows = round(math.sqrt(area / aspect))
            columns = round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top = rng.randint(key, 0, height - rows + 1)
                left = rng.randint(key, 1, width - columns + 1)
                break
        else:
            rows = min(height, round(width * 4 / 3))
            columns = min(width, round(height * 4 / 3))
            top = (height - rows) // 2
            left = (width - columns) // 2
        windows[sample] = top, left, top + rows, left + columns
    return windows
