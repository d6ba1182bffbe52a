"""Rearrange pixels into the channels of a restorer's input."""

from typing import Any

import numpy as np
import torch

from dalideg.engines.pixels import to_channels_last


def pack_mosaics(mosaics: np.ndarray, white: int, device: torch.device) -> torch.Tensor:
    """Pack RGGB mosaics (N, H, W, 1) into (N, 4, H/2, W/2) floats: red, top green, bottom green and blue."""
    values = torch.from_numpy(mosaics.astype(np.float32) / np.float32(white)).to(device)
    return pixel_unshuffle(values, 2)


def pixel_unshuffle(pixels: Any, scale: int) -> torch.Tensor:
    """Apply pixel_unshuffle to (N, H, W, C). torch's gives an empty CPU batch the wrong shape."""
    count, height, width, channels = pixels.shape
    cells = torch.as_tensor(pixels).reshape(count, height // scale, scale, width // scale, scale, channels)
    return to_channels_last(cells.permute(0, 1, 3, 5, 2, 4).flatten(3))
