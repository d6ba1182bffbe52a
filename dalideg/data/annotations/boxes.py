"""`BoxAnnotations`: the objects of each image in a split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dalideg.base.errors import InputError
from dalideg.base.progress import iterate_with_progress
from dalideg.data.split import Split

# A box is (left, top, width, height), and a label is an index in the split's classes.
OBJECT = np.dtype(
    [
        ("sample", np.int32),
        ("label", np.int32),
        ("is_crowd", bool),
        ("box", np.float64, 4),
        ("area", np.float64),
    ]
)


@dataclass(frozen=True, eq=False)
class BoxAnnotations:
    origin: str  # the annotation file or directory
    split: Split
    objects: np.ndarray  # of OBJECT, sorted by sample
    class_ids: Sequence[Any]  # the number of each class in the annotations
    has_class_names: bool = True
    is_relative: bool = False  # whether boxes are fractions of the image's size, and not pixels
    declared_sizes: np.ndarray | None = None  # each image's (height, width), or zeros if it has none
    is_training_image: np.ndarray | None = None  # a mask of the images that the train split also lists

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.searchsorted(self.objects["sample"], np.arange(len(self.split) + 1))

    def get_objects(self, sample: int, size: tuple[int, ...]) -> np.ndarray:
        """Return the objects of one image, in pixels. `size` is its decoded (height, width)."""
        height, width = size
        declared = (0, 0) if self.declared_sizes is None else tuple(self.declared_sizes[sample].tolist())
        if all(declared) and declared != (height, width):
            cause = "its EXIF orientation" if declared == (width, height) else "a resize"
            raise InputError(
                f"{self.origin} gives the size {declared[1]} x {declared[0]} for "
                f"{self.split.location(sample)}, but it is {width} x {height}, perhaps because of {cause}; "
                "its boxes would be misplaced"
            )
        objects = self.objects[self._offsets[sample] : self._offsets[sample + 1]].copy()
        if self.is_relative:
            objects["box"] *= (width, height, width, height)
            objects["area"] *= width * height
        return objects

    def encode_sample(self, sample: int) -> bytes:
        """Return the image's objects as bytes, for a fingerprint."""
        objects = self.objects[self._offsets[sample] : self._offsets[sample + 1]]
        names = [self.split.classes[label] for label in objects["label"]]
        return ascii(names).encode() + b"".join(
            objects[field].tobytes() for field in ("box", "area", "is_crowd")
        )


def build_object_table(rows: Sequence[tuple[Any, ...]]) -> np.ndarray:
    """Return `rows` as an OBJECT array, sorted by sample and otherwise in their order."""
    objects = np.array(rows, OBJECT)
    return objects[np.argsort(objects["sample"], kind="stable")]


def read_dataset_boxes(split: Split) -> BoxAnnotations:
    """Read a Dataset's targets in torchvision's format: `boxes` as corners, `labels`, and `iscrowd`."""
    rows = []
    for sample, row in enumerate(iterate_with_progress(split.rows.tolist(), "Reading boxes")):
        try:
            rows += [(sample, *values) for values in _parse_target(split.source.target(row))]
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"the target of {split.location(sample)} must be a dict of boxes, as (N, 4) corners, "
                f"and N labels: {error}"
            ) from error
    objects = build_object_table(rows)
    if len(objects) and objects["box"].max() <= 1:
        raise InputError("every value of the dataset's boxes is at most 1, but boxes must be in pixels")
    class_ids, objects["label"] = np.unique(objects["label"], return_inverse=True)
    split = replace(split, classes=tuple(map(str, class_ids)) or ("",))
    return BoxAnnotations("the dataset", split, objects, class_ids.tolist(), has_class_names=False)


def _parse_target(target: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    from torchvision.ops import box_convert

    if isinstance(target, Mapping) and target.keys() <= {"image_id"}:  # torchvision's image without objects
        return []
    box_format = getattr(getattr(target["boxes"], "format", None), "value", "xyxy").lower()
    boxes = box_convert(torch.as_tensor(target["boxes"]).double().reshape(-1, 4), box_format, "xywh")
    if not (boxes.isfinite().all() and (boxes[:, 2:] >= 0).all()):
        raise ValueError("a box has a negative size, or is not finite")
    labels, is_crowd, areas = (
        torch.as_tensor(values).reshape(-1).tolist()
        for values in (
            target["labels"],
            target.get("iscrowd", [False] * len(boxes)),
            target.get("area", boxes[:, 2:].prod(1)),
        )
    )
    return list(zip(labels, is_crowd, boxes.tolist(), areas, strict=True))
