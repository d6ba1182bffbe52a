"""Conversion between users' image types and the engines' uint8 NHWC batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.errors import InputError
from dalideg.kernels import cpu

# Contiguous uint8 (N, H, W, 3): a NumPy array on the host, or a tensor on a GPU.
ImageBatch = np.ndarray | torch.Tensor

MAX_PIXELS = 1 << 27  # in one image; it keeps every offset within an image inside int32


@dataclass(frozen=True)
class Normalization:
    """(pixel / 255 - mean) / std for each channel, as `dtype`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            values = np.asarray(getattr(self, name), np.float64)
            if values.shape not in ((), (1,), (3,)) or not np.isfinite(values).all():
                raise InputError(f"{name} must be one number or three, not {values.tolist()}")
            object.__setattr__(self, name, tuple(np.broadcast_to(values, 3).tolist()))
        if min(self.std) <= 0 or max(map(abs, self.mean)) > 1:
            raise InputError(
                f"mean and std are for pixels scaled to 0..1, with std above 0, not {self.mean}, {self.std}"
            )
        if self.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise InputError(
                f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {self.dtype!r}"
            )

    @cached_property
    def mean_std(self) -> np.ndarray:
        """`mean` and `std`, tiled over the 48 channel values of 16 pixels."""
        return np.tile(np.array([self.mean, self.std], np.float32), 16)

    @cached_property
    def lookup(self) -> np.ndarray:
        """The output's bit pattern for each channel and pixel value, which is equal on every device."""
        mean, std = (torch.tensor(values, dtype=torch.float32)[:, None] for values in (self.mean, self.std))
        values = ((torch.arange(256, dtype=torch.float32) / 255 - mean) / std).to(self.dtype)
        return values.view(torch.int32 if self.dtype.itemsize == 4 else torch.int16).numpy()


def check_images(images: Any, single: bool = False) -> None:
    """Require uint8 RGB images: NHWC for NumPy and NCHW for torch, without N if `single`."""
    is_tensor = isinstance(images, torch.Tensor)
    if not is_tensor and not isinstance(images, np.ndarray):
        raise InputError(
            f"images must be a NumPy array, a torch tensor or a PIL image, not {type(images).__name__}"
        )
    if images.dtype != (torch.uint8 if is_tensor else np.uint8):
        remedy = "(x * 255).round().to(torch.uint8)" if is_tensor else "(x * 255).round().astype('uint8')"
        raise InputError(
            f"images must be uint8, with values from 0 to 255, not {images.dtype}. Pass them before they are "
            f"scaled and normalized, or convert floats from 0 to 1 with {remedy}"
        )
    shape = (1, *images.shape) if single else tuple(images.shape)
    if len(shape) != 4 or shape[1 if is_tensor else 3] != 3 or 0 in shape[1:]:
        expected = "torch images must be (N, 3, H, W)" if is_tensor else "NumPy images must be (N, H, W, 3)"
        raise InputError(f"{expected}, with or without N, not {tuple(images.shape)}")
    if shape[1] * shape[2] * shape[3] > 3 * MAX_PIXELS:
        raise InputError(f"an image may have at most {MAX_PIXELS:,} pixels; these are {shape[1:]}")


def to_nhwc(images: Any) -> ImageBatch:
    check_images(images)
    if isinstance(images, np.ndarray):
        return np.ascontiguousarray(images)
    if images.is_cuda:
        return images.permute(0, 2, 3, 1).contiguous()
    return _nchw_to_nhwc(images.numpy())


def _nchw_to_nhwc(planar: np.ndarray) -> np.ndarray:
    packed = planar.transpose(0, 2, 3, 1)
    if not packed.flags.c_contiguous:
        packed = np.empty(packed.shape, np.uint8)
        cpu.convert_layout(np.ascontiguousarray(planar), packed, True)
    return packed


def to_channels_last(pixels: ImageBatch) -> torch.Tensor:
    return torch.as_tensor(pixels).permute(0, 3, 1, 2)


def is_grayscale(images: Any) -> bool:
    """Return whether `images` has shape (H, W), or a channel axis of size 1."""
    if not isinstance(images, np.ndarray | torch.Tensor) or not 2 <= images.ndim <= 4:
        return False
    return images.ndim == 2 or images.shape[-1 if isinstance(images, np.ndarray) else -3] == 1


def expand_to_rgb(images: Any) -> Any:
    if not is_grayscale(images):
        return images
    if isinstance(images, np.ndarray):
        return np.repeat(images[..., None] if images.ndim == 2 else images, 3, axis=-1)
    return images.expand(*images.shape[:-3], 3, *images.shape[-2:])


def to_rgb_array(image: Any) -> np.ndarray:
    """Convert one array or tensor to a contiguous (H, W, 3) NumPy array."""
    image = expand_to_rgb(image)
    check_images(image, single=True)
    return np.ascontiguousarray(
        image if isinstance(image, np.ndarray) else image.cpu().permute(1, 2, 0).numpy()
    )


def transform_images[Images: (np.ndarray, torch.Tensor, Image.Image)](
    images: Images, function: Callable[[ImageBatch], Any]
) -> Images:
    """Apply `function` to an image or a batch, preserving its type. Grayscale keeps the green channel."""
    if isinstance(images, Image.Image):
        if images.mode not in ("RGB", "L"):
            raise InputError(f"a PIL image must be RGB or L, not {images.mode}; use image.convert('RGB')")
        return Image.fromarray(transform_images(np.asarray(images), function))
    out = _transform_rgb(expand_to_rgb(images), function)
    if is_grayscale(images):
        green = 1 if images.ndim == 2 else slice(1, 2)
        out = out[..., green].copy() if isinstance(out, np.ndarray) else out[..., green, :, :].contiguous()
    return (
        out.as_subclass(type(images))
        if isinstance(images, torch.Tensor) and type(images) is not torch.Tensor
        else out
    )


def _transform_rgb(images: Any, function: Callable[[ImageBatch], Any]) -> Any:
    """Apply `function` to RGB `images`, preserving their memory format."""
    single = getattr(images, "ndim", None) == 3
    check_images(images, single)
    out: Any
    batch: Any = images.numpy() if isinstance(images, torch.Tensor) and not images.is_cuda else images
    if single:  # NumPy does this and the rest in a tenth of torch's time
        batch = batch[None]
    if isinstance(images, np.ndarray):
        out = function(np.ascontiguousarray(batch))
        return out[0] if single else out
    if images.is_cuda:
        out = to_channels_last(function(to_nhwc(batch)))
        out = out if images.stride(-3) == 1 else out.contiguous()
        return out[0] if single else out
    packed: Any = function(_nchw_to_nhwc(batch))
    if batch.strides[1] == 1:
        out = packed.transpose(0, 3, 1, 2)
    else:
        out = np.empty((len(packed), 3, *packed.shape[1:3]), np.uint8)
        cpu.convert_layout(out, packed, False)
    return torch.from_numpy(out[0] if single else out)


def get_device(pixels: ImageBatch) -> torch.device:
    return pixels.device if isinstance(pixels, torch.Tensor) else torch.device("cpu")


def get_image_sizes(images: Sequence[ImageBatch]) -> np.ndarray:
    return np.array([image.shape[:2] for image in images], np.int64).reshape(-1, 2)


def to_device(array: np.ndarray, device: torch.device) -> ImageBatch:
    return array if device.type == "cpu" else torch.tensor(array, device=device)
