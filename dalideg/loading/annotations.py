"""Find the images in a nested sample, and move its boxes and masks with them."""

import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import _pytree as pytree

from dalideg.base.errors import InputError
from dalideg.engines.pixels import is_grayscale
from dalideg.kernels import layout

_SPATIAL_KEY = re.compile(
    r"box|(?<!attention_)mask|point|segment|polygon|landmark|\b[xy]_?(min|max|[012])\b", re.IGNORECASE
)
_IMAGE_KEY = re.compile(r"'(image|img|pixel_value)s?'", re.IGNORECASE)
_TV_TENSOR_TYPES = ("BoundingBoxes", "Mask", "KeyPoints")

KeyPath = tuple[Any, ...]
Transform = Callable[[list[Any]], list[tuple[Any, np.ndarray]]]  # returns each image and its plan's rows


def is_numeric_sequence(value: Any) -> bool:
    """Return whether `value` is a list or tuple of numbers, or of such sequences."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, Real) or is_numeric_sequence(item) for item in value)
    )


def is_spatial(path: KeyPath, leaf: Any, batch_size: int = 1) -> bool:
    """Return whether a leaf may contain coordinates or a mask, judging by its key and its shape."""
    key = pytree.keystr(path)
    if leaf is None or (isinstance(leaf, str) and not re.fullmatch(r"[\d.\s,-]+", leaf)):
        return False
    if isinstance(leaf, Image.Image) or type(leaf).__name__ in _TV_TENSOR_TYPES or _SPATIAL_KEY.search(key):
        return True
    if not is_numeric_sequence(leaf) and not isinstance(leaf, np.ndarray | torch.Tensor):
        return False
    if isinstance(leaf, list | tuple):
        rank = 1 if all(isinstance(item, Real) for item in leaf) else 2
    else:
        rank = leaf.ndim
    if rank > 2 or rank == 0:
        return rank > 2
    if "label" in key.lower() and not (rank == 2 and hasattr(leaf, "shape")):
        return False
    # Four numbers are a box, unless they are a batch's labels or a multi-hot vector.
    return rank == 2 or (len(leaf) == 4 != batch_size and not all(value in (0, 1) for value in leaf))


def _is_image(path: KeyPath, leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | torch.Tensor) and leaf.ndim > 1
    is_image = isinstance(leaf, Image.Image) or (is_array and type(leaf).__name__ not in _TV_TENSOR_TYPES)
    return is_image and not _SPATIAL_KEY.search(pytree.keystr(path))


def _find_batch_image_paths(sample: Any, image_paths: list[KeyPath]) -> tuple[list[KeyPath], int | None]:
    """Return the paths of the images to transform, and the depth of their list if there is just one."""
    first_path = next(
        (path for path in image_paths if _IMAGE_KEY.search(pytree.keystr(path))), image_paths[0]
    )
    paths = [first_path]
    batch_depths = []
    for depth in range(len(first_path)):
        containers = [pytree.key_get(sample, path[:depth]) for path in paths]
        if all(isinstance(container, list) for container in containers):
            expanded: list[KeyPath] = [
                (*path[:depth], pytree.SequenceKey(index), *path[depth + 1 :])
                for path, container in zip(paths, containers, strict=True)
                for index in range(len(container))
            ]
            if set(expanded) <= set(image_paths):
                paths = expanded
                batch_depths.append(depth)
    return paths, batch_depths[0] if len(batch_depths) == 1 else None


def _move_annotation(annotation: Any, rows: np.ndarray) -> Any:
    from torchvision.transforms.v2 import functional

    if len(rows) > 1:
        raise InputError("boxes and masks are transformed with one image at a time; got a batch")
    size = getattr(annotation, "canvas_size", None) or annotation.shape[-2:]
    annotation = functional.horizontal_flip(annotation) if rows[0, layout.FLIP] else annotation
    return functional.crop(annotation, int(rows[0, layout.SHIFT_Y]), int(rows[0, layout.SHIFT_X]), *size)


def _check_not_image_and_mask(sample: Any) -> None:
    if isinstance(sample, list) and len(sample) == 2 and all(_is_image((), leaf) for leaf in sample):
        first, second = (
            is_grayscale(leaf) or getattr(leaf, "mode", "") in ("L", "P", "1") for leaf in sample
        )
        if second and not first:
            raise InputError(
                "a list of an RGB and a gray image may be a batch, or an image and its mask; "
                "pass an image and its mask as a tuple, or convert a batch to RGB"
            )


def transform_sample(sample: Any, transform: Transform, moves_pixels: bool) -> Any:
    """Transform the image under a key such as `image`, else the first, and the other images of its list.

    If `moves_pixels`, torchvision's boxes and masks follow their image, and other coordinates are refused.
    """
    _check_not_image_and_mask(sample)
    items, structure = pytree.tree_flatten_with_path(sample, is_leaf=is_numeric_sequence)
    leaves = dict(items)
    candidates = [path for path, leaf in items if _is_image(path, leaf)]
    if not candidates:
        raise InputError(
            f"the sample, of type {type(sample).__name__}, contains no NumPy array, torch tensor or PIL image"
        )
    image_paths, batch_depth = _find_batch_image_paths(sample, candidates)
    images, plans = zip(*transform([leaves[path] for path in image_paths]), strict=True)
    outputs = dict(zip(image_paths, images, strict=True))
    batch_size = sum(map(len, plans))
    for path, leaf in items:
        if path in outputs or not moves_pixels:
            continue
        if type(leaf).__name__ in _TV_TENSOR_TYPES:
            key: Any = path[batch_depth] if batch_depth is not None and batch_depth < len(path) else None
            is_in_batch = isinstance(key, pytree.SequenceKey) and key.idx < len(plans)
            outputs[path] = _move_annotation(leaf, plans[key.idx] if is_in_batch else np.concatenate(plans))
        elif is_spatial(path, leaf, batch_size):
            raise InputError(
                f"the sample's {pytree.keystr(path)} may be boxes or a mask, which a flip would leave "
                "behind; wrap it in torchvision's tv_tensors.BoundingBoxes or Mask, or pass "
                "flip=False, pad=0"
            )
    return pytree.tree_unflatten(list((leaves | outputs).values()), structure)
