"""Degrade floating-point images: round them to 8 bits, and pass the gradient straight through."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.transfer import upload
from dalideg.kernels import layout

MAX_OVERSHOOT = 0.25  # beyond 0 or 1, as a bicubic resize gives. Such values are clipped.

PixelTransform = Callable[[Any], tuple[Any, np.ndarray]]  # uint8 images to the result and its plan's rows


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pending_ranges: deque[tuple[torch.Tensor, Any]] = deque()  # extremes, and their copy's event


_thread_state = _ThreadState()


def is_floating_point(images: Any) -> bool:
    if isinstance(images, torch.Tensor):
        return images.is_floating_point()
    return isinstance(images, np.ndarray) and images.dtype.kind == "f"


def _check_extremes(extremes: Sequence[float], subject: str) -> None:
    low, high = extremes
    if not -MAX_OVERSHOOT <= low <= high <= 1 + MAX_OVERSHOOT:
        raise InputError(
            f"float images must have values from 0 to 1, but {subject} {low:.3g} to {high:.3g}; "
            "pass them before they are normalized"
        )


def _check_range(images: torch.Tensor) -> None:
    """Raise InputError for values far outside 0..1. On a GPU a later call raises, so that none waits."""
    extremes = torch.stack(images.aminmax()).float()
    if not images.is_cuda:
        _check_extremes(extremes.tolist(), "these have")
        return
    pending_ranges = _thread_state.pending_ranges
    while pending_ranges and pending_ranges[0][1].query():
        _check_extremes(pending_ranges.popleft()[0].tolist(), "an earlier batch had")
    host_extremes = torch.empty(2, device="cpu", pin_memory=True).copy_(extremes, non_blocking=True)
    pending_ranges.append((host_extremes, torch.cuda.current_stream(images.device).record_event()))


def _apply_geometry(images: torch.Tensor, rows: np.ndarray, size: Sequence[int]) -> torch.Tensor:
    """Apply the plan's flips, erased boxes and shifts, or its downscaling, to (N, C, H, W) `images`."""
    if images.shape[2:] != size:
        return torch.nn.functional.adaptive_avg_pool2d(images, tuple(size))  # type: ignore[arg-type]
    is_erased = rows[:, layout.INSIDE] == layout.ERASED
    if not (is_erased.any() or rows[:, [layout.FLIP, layout.SHIFT_Y, layout.SHIFT_X]].any()):
        return images
    height, width = size
    # The position in the flipped image that each output pixel shows
    y = np.arange(height) + rows[:, layout.SHIFT_Y, None]
    x = np.arange(width) + rows[:, layout.SHIFT_X, None]
    source_x = np.where(rows[:, layout.FLIP, None], width - 1 - x, x)
    y_in_box = is_erased[:, None] & (rows[:, layout.TOP, None] <= y) & (y < rows[:, layout.BOTTOM, None])
    x_in_box = (rows[:, layout.LEFT, None] <= x) & (x < rows[:, layout.RIGHT, None])
    y_tables = upload(np.array([y.clip(0, height - 1), (y >= 0) & (y < height), y_in_box]), images.device)
    x_tables = upload(
        np.array([source_x.clip(0, width - 1), (x >= 0) & (x < width), x_in_box]), images.device
    )
    y_sources, y_visible, y_erased = y_tables[:, :, None, :, None]
    x_sources, x_visible, x_erased = x_tables[:, :, None, None, :]
    moved = images.gather(2, y_sources.expand_as(images)).gather(3, x_sources.expand_as(images))
    return moved * (y_visible * x_visible > y_erased * x_erased)


def transform_floats(images: Any, transform: PixelTransform) -> tuple[Any, np.ndarray]:
    """Apply `transform` to `images` rounded to 8 bits. Return the result in their dtype, and the rows."""
    if isinstance(images, np.ndarray):
        _check_extremes((images.min(), images.max()) if images.size else (0, 1), "these have")
        pixels, rows = transform(np.rint(images.astype(np.float32).clip(0, 1) * 255).astype(np.uint8))
        return (pixels / 255).astype(images.dtype), rows
    inputs = images.as_subclass(torch.Tensor)
    if inputs.numel():
        _check_range(inputs.detach())
    pixels, rows = transform((inputs.detach().float() * 255).round_().clamp_(0, 255).byte())
    outputs = pixels.to(torch.promote_types(inputs.dtype, torch.float32))
    # CUDA divides by a Python number as a product with its reciprocal, which rounds differently from a CPU.
    outputs = outputs.div_(outputs.new_full((), 255)).to(inputs.dtype)
    if inputs.requires_grad and torch.is_grad_enabled() and inputs.numel():
        moved = _apply_geometry(inputs[(None,) * (4 - inputs.ndim)], rows, outputs.shape[-2:]).reshape(
            outputs.shape
        )
        outputs = outputs + (moved - moved.detach())
    keeps_type = type(images) not in (torch.Tensor, torch.nn.Parameter)  # such as torchvision's Image
    return outputs.as_subclass(type(images)) if keeps_type else outputs, rows
