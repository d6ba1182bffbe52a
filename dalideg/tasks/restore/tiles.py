"""Apply a restorer to an image of any size, in tiles."""

from itertools import product
from typing import Any

import torch
from torch import nn

from dalideg.base.errors import InputError, check_integer
from dalideg.base.exit_status import is_out_of_memory
from dalideg.engines.pixels import to_channels_last
from dalideg.models.metadata import get_metadata
from dalideg.models.outputs import get_main_output
from dalideg.models.placement import create_dummy_input, run_dry_forward
from dalideg.tasks.restore.tensors import pack_mosaics

DEFAULT_TILE_SIZE = 320
PROBE_SHAPE = [3, 64, 64]
TILE_MARGIN = 48  # exceeds edsr-baseline's receptive radius, and a multiple of PyNET's 16


def to_model_input(image: Any, raw_white: int | None, device: torch.device) -> torch.Tensor:
    """Convert an (H, W, 3) image or (H, W, 1) mosaic to a float batch of one."""
    if raw_white:
        return pack_mosaics(image[None, : len(image) & -2, : image.shape[1] & -2], raw_white, device)
    return to_channels_last(torch.asarray(image[None], device=device, copy=True)) / 255


def restore_image(model: nn.Module, image: torch.Tensor, scale: int, tile: int | None) -> torch.Tensor:
    """Restore floats (1, C, H, W) to uint8 (1, 3, H * scale, W * scale)."""
    tile = DEFAULT_TILE_SIZE if tile is None else tile
    check_integer("tile", tile, 16)
    height, width = image.shape[2:]
    out = image.new_empty((1, 3, height * scale, width * scale), dtype=torch.uint8)
    for rows, columns in product(_get_tile_slices(height, tile, scale), _get_tile_slices(width, tile, scale)):
        output_tile = _forward_padded(model, image[..., rows[0], columns[0]], scale)[..., rows[1], columns[1]]
        if not output_tile.isfinite().all():
            raise InputError("the model's outputs are not finite, so they cannot be converted to an image")
        out[..., rows[2], columns[2]] = (output_tile * 255).clamp(0, 255).round()
    return out


def describe_restorer(model: nn.Module, device: torch.device) -> dict[str, Any]:
    """Return the `scale` and `input_size` of a restorer that may declare neither."""
    metadata = get_metadata(model)
    shape = metadata.input_size or PROBE_SHAPE
    outputs = run_dry_forward(model, create_dummy_input(tuple(shape), device).contiguous())
    output_shape = tuple(getattr(outputs, "shape", ()))
    scale = max(output_shape[-1] // shape[2], 1) if output_shape else 1
    if output_shape != (2, 3, shape[1] * scale, shape[2] * scale):
        raise InputError(
            f"a restorer must return RGB images at a multiple of the input's size; for {(2, *shape)} "
            "it returns "
            f"{output_shape or type(outputs).__name__}"
        )
    return {"scale": scale, "input_size": shape}


def _forward_padded(model: nn.Module, image: torch.Tensor, scale: int) -> torch.Tensor:
    """Run the model, padding the image to the least power-of-two multiple that it accepts."""
    height, width = image.shape[2:]
    for multiple in (2**exponent for exponent in range(9)):
        padding = (0, -width % multiple, 0, -height % multiple)
        padded = nn.functional.pad(image, padding, "replicate") if any(padding) else image
        try:
            output = get_main_output(model(padded))
        except (RuntimeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            cause = str(error)
            continue
        if output.shape[2:] == (padded.shape[2] * scale, padded.shape[3] * scale):
            return output[..., : height * scale, : width * scale].float()
        cause = f"its output has shape {tuple(output.shape)}"
    raise InputError(f"the model fails on a {width} x {height} input, even when that is padded: {cause}")


def _get_tile_slices(length: int, tile: int, scale: int) -> list[tuple[slice, slice, slice]]:
    """Return three slices per tile on one axis: of the input, of the tile's output, and of the result."""
    tile = length if length <= tile + 2 * TILE_MARGIN else tile
    spans = []
    for start in range(0, length, tile):
        first = max(start - TILE_MARGIN, 0)
        stop = min(start + tile, length)
        kept = slice((start - first) * scale, (stop - first) * scale)
        spans.append((slice(first, stop + TILE_MARGIN), kept, slice(start * scale, stop * scale)))
    return spans
