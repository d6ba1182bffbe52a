"""Bicubic resizing as super-resolution benchmarks define it: MATLAB's imresize on floats, rounded once."""

import numpy as np
import torch
from torch.nn import functional

_FILTER_SUPPORT = 2  # of the filter, in pixels of the smaller image


def _resize_bicubic(image: np.ndarray, down: int, up: int) -> np.ndarray:
    """Resize `image` by the ratio `up` / `down`."""
    # imresize mirrors the border, where torch would cut its filter short.
    padded = np.pad(
        image, ((_FILTER_SUPPORT * down,) * 2, (_FILTER_SUPPORT * down,) * 2, (0, 0)), "symmetric"
    )
    size = [side * up // down for side in padded.shape[:2]]
    edge = _FILTER_SUPPORT * up
    values = torch.from_numpy(padded)[None].permute(0, 3, 1, 2).float()
    # With antialias, torch takes the cubic of Keys (1981) with a = -0.5, as imresize does.
    out = functional.interpolate(values, size, mode="bicubic", antialias=True)[0, :, edge:-edge, edge:-edge]
    return (out + 0.5).clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()


def downscale(image: np.ndarray, scale: int) -> np.ndarray:
    """Downscale by the integer `scale`, which must divide the height and the width."""
    return _resize_bicubic(image, scale, 1)


def upscale(image: np.ndarray, scale: int) -> np.ndarray:
    """Upscale by the integer `scale`."""
    return image if scale == 1 else _resize_bicubic(image, 1, scale)
