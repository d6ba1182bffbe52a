"""Degradations outside the fused kernels: a sequence of stages on the device, or a function on the host."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dalideg.base.errors import InputError
from dalideg.kernels import layout
from dalideg.kernels.ragged import RaggedBatch

BatchFunction = Callable[
    [RaggedBatch, np.ndarray, np.ndarray], RaggedBatch
]  # (equal-size images, levels, keys)
ImageFunction = Callable[[np.ndarray, Any, np.random.Generator], Any]  # (image, level, rng)


@dataclass(frozen=True)
class UnfusedDegradation:
    """The implementation of an unfused degradation: either a batch function or a per-image function."""

    name: str
    batch_function: BatchFunction | None = None
    image_function: ImageFunction | None = None
    radius: int = 0  # in pixels; a training patch is degraded with this much context
    changes_size: bool = False  # if true, its chain runs before the model's resize
    downscales: bool = False  # if true, the level is the downscale factor
    needs_uniform_level: bool = False  # all images in one call must have the same level


class DegradationError(InputError):
    """A user's degradation function failed on the sample with id `sample`."""

    def __init__(self, message: str, sample: int | None = None) -> None:
        super().__init__(message)
        self.sample = sample


def build_unfused_rows(name: str, levels: np.ndarray) -> np.ndarray:
    """Return table rows that hold each level's float64 bits, and a random stream derived from `name`."""
    rows = np.zeros((len(levels), layout.VALUES + 2), np.int32)
    rows[:, layout.FAMILY] = layout.UNFUSED
    rows[:, layout.STREAM] = zlib.crc32(name.encode()) >> 2
    rows[:, layout.VALUES :] = np.array(levels, np.float64)[:, None].view(np.int32)
    return rows


def decode_unfused_levels(rows: np.ndarray) -> np.ndarray:
    """Return the levels that `build_unfused_rows` stored in `rows`."""
    return np.ascontiguousarray(rows[:, layout.VALUES : layout.VALUES + 2]).view(np.float64)[:, 0]


def call_image_function(
    unfused: UnfusedDegradation, image: np.ndarray, level: float, key: int, sample: int
) -> np.ndarray:
    """Call the per-image function on a copy of `image`, and validate the dtype and shape of its result."""
    assert unfused.image_function is not None
    context = f"the function of {unfused.name}, at level {level:g} on sample {sample},"
    try:
        out = unfused.image_function(
            image.copy(), int(level) if level.is_integer() else level, np.random.default_rng(key)
        )
    except Exception as error:
        raise DegradationError(f"{context} raised {type(error).__name__}: {error}", sample) from error
    is_array = isinstance(out, np.ndarray)
    if not is_array or out.dtype != np.uint8 or out.shape != image.shape:
        actual = f"{out.dtype} {out.shape}" if is_array else type(out).__name__
        raise DegradationError(
            f"{context} must return a uint8 array of shape {image.shape}, not {actual}", sample
        )
    return np.array(out, order="C")  # copied, because the function may reuse its buffer
