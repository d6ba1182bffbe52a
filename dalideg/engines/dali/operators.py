"""The flip, box, shift and normalization of a plan, as built-in DALI operators.

The host converts a plan to one geometry array per sample. The graph has no conditionals: a sample without
visible degraded pixels is cropped to one pixel before it is degraded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dalideg.degradations.plan import Plan
from dalideg.kernels import layout
from dalideg.kernels.layout import CLEAN, DEGRADED, ERASED

# A geometry is rows of (y, x). Four regions are pasted: clean or degraded, outside and then inside the box.
_FLIP, _SIZE, _DEGRADED_SIZE, _HOLE_ANCHOR, _HOLE_SHAPE = range(5)
_ANCHORS = slice(5, 9)
_TARGETS = slice(9, 13)
_SHAPES = slice(13, 17)
_COLOR = slice(17, 20)


def build_geometries(plan: Plan, sizes: np.ndarray) -> np.ndarray:
    """Return the geometry array of each sample. `sizes` has each sample's (height, width)."""
    rows = plan.rows
    shift = rows[:, [layout.SHIFT_Y, layout.SHIFT_X]]
    # the region that is visible after the shift
    low = np.clip(shift, 0, sizes)
    high = np.clip(sizes + shift, 0, sizes)
    box_low = np.clip(rows[:, [layout.TOP, layout.LEFT]], low, high)
    box_high = np.clip(rows[:, [layout.BOTTOM, layout.RIGHT]], box_low, high)
    anchors = np.stack([low, low, box_low, box_low], axis=1)
    shapes = np.stack([high, high, box_high, box_high], axis=1) - anchors
    used = rows[:, [layout.OUTSIDE] * 2 + [layout.INSIDE] * 2] == (CLEAN, DEGRADED) * 2
    used = (used & shapes.all(axis=2))[..., None]

    out = np.empty((len(rows), _COLOR.stop, 2), np.int32)
    out[:, _FLIP] = rows[:, [layout.FLIP]]
    out[:, _SIZE] = sizes
    out[:, _DEGRADED_SIZE] = np.where(plan.uses_fill(DEGRADED)[:, None], sizes, 1)
    out[:, _HOLE_ANCHOR] = np.maximum(box_low - shift, 0)
    out[:, _HOLE_SHAPE] = (box_high - box_low) * (rows[:, [layout.INSIDE]] == ERASED)
    out[:, _ANCHORS] = anchors * used
    # The GPU back end opens an empty region and never closes it, so those start beyond the image.
    out[:, _TARGETS] = np.where(used, anchors - shift[:, None], sizes[:, None])
    out[:, _SHAPES] = shapes * used
    out[:, _COLOR] = (rows[:, [layout.COLOR]] >> (0, 8, 16) & 255)[..., None]
    return out


def paste_regions(clean: Any, degraded: Any, geometry: Any) -> Any:
    """Apply the box and the shift. Pixels that no region covers are black."""
    pasted = fn.multi_paste(
        clean,
        degraded,
        clean,
        degraded,
        in_anchors=geometry[_ANCHORS],
        out_anchors=geometry[_TARGETS],
        shapes=geometry[_SHAPES],
        output_size=geometry[_SIZE],
    )
    float_geometry = fn.cast(geometry, dtype=types.FLOAT)
    return fn.erase(
        pasted,
        anchor=float_geometry[_HOLE_ANCHOR],
        shape=float_geometry[_HOLE_SHAPE],
        fill_value=float_geometry[_COLOR, 0],
        axis_names="HW",
    )


def apply_plan(images: Any, geometry: Any, degradation: Callable[[Any], Any]) -> Any:
    """Flip `images`, call `degradation` on them, and apply the box and the shift."""
    clean = fn.flip(images, horizontal=geometry[_FLIP, 0])
    cropped = fn.slice(clean, shape=geometry[_DEGRADED_SIZE], start=[0, 0], axes=[0, 1])
    return paste_regions(clean, degradation(cropped), geometry)


def normalize_images(images: Any, mean: tuple[float, ...], std: tuple[float, ...]) -> Any:
    """Compute (pixel / 255 - mean) / std as float32 HWC."""
    means, stds = (255 * np.array([[values]], np.float32) for values in (mean, std))
    if images.device == "cpu":  # twice as fast there as the operator that is tuned for a GPU
        return fn.normalize(images, mean=means, stddev=stds, axes=[0, 1])
    return fn.crop_mirror_normalize(
        images, mean=means.ravel().tolist(), std=stds.ravel().tolist(), output_layout="HWC"
    )
