"""Run a detector, and match its detections to the annotated objects."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from dalideg.base.errors import InputError
from dalideg.data.annotations.boxes import OBJECT, BoxAnnotations
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.settings import SweepSettings
from dalideg.tasks.classify.classes import match_classes_to_outputs
from dalideg.tasks.detect import average_precision
from dalideg.tasks.label_agreement import MIN_LOCATED_IOU
from dalideg.tasks.spatial_task import FOUND_COLOR, LOST_COLOR, Comparison, Evaluator

DEFAULT_MIN_SCORE = 0.5
_MAX_RELATIVE_COORDINATE = 1.1
MAX_LABEL = 2**24  # float32 holds every label up to this
_PLACEHOLDER_NAME = re.compile(r"_*(n/a|background|bg)_*", re.IGNORECASE)
# Pascal VOC's spellings, which Darknet and some Hugging Face models use for COCO's classes
_VOC_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_OTHER_SPELLINGS = _VOC_SPELLINGS | {name: voc_name for voc_name, name in _VOC_SPELLINGS.items()}


class Detections(NamedTuple):
    boxes: np.ndarray  # float64 (left, top, width, height)
    scores: np.ndarray
    labels: np.ndarray


def _convert_outputs(outputs: Any, image_count: int, scales: np.ndarray) -> list[Detections]:
    """Validate a detector's outputs, copy them to the host, and multiply their x and y by `scales`."""
    expected = (
        "a detector must return a list with a dict of boxes (N, 4), scores (N) and labels (N) for each image"
    )
    if not isinstance(outputs, list | tuple) or len(outputs) != image_count:
        raise InputError(f"{expected}; got {type(outputs).__name__} for {image_count} images")
    try:
        columns = [
            [torch.as_tensor(output[key]) for output in outputs] for key in ("boxes", "scores", "labels")
        ]
        rows = torch.column_stack([torch.cat(column).double() for column in columns]).cpu().numpy()
        counts = [len(scores) for scores in columns[1]]
        rows = rows.reshape(sum(counts), 6)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{expected}: {error!r}") from error
    if not np.isfinite(rows).all():
        raise InputError("the model's detections are not finite; if it ran in 16 bits, try --precision 32")
    if (rows[:, 5] % 1).any() or not ((rows[:, 5] >= 0) & (rows[:, 5] <= MAX_LABEL)).all():
        raise InputError(f"a detector's labels must be integers from 0 to {MAX_LABEL:,}")
    rows[:, 2:4] -= rows[:, :2]
    rows[:, :4] *= np.tile(scales, 2)
    if (rows[:, 2:4] < 0).sum() > max(0.1 * len(rows), 2):
        raise InputError(
            "many of the model's boxes have a negative size; a box is (left, top, right, bottom)"
        )
    return [
        Detections(part[:, :4], part[:, 4].astype(np.float32), part[:, 5].astype(np.int32))
        for part in np.split(rows, np.cumsum(counts)[:-1])
    ]


class DetectionEvaluator(Evaluator[Detections, np.ndarray]):
    record_dtype = average_precision.RECORD

    def __init__(
        self,
        model: nn.Module,
        annotations: BoxAnnotations | None,
        settings: SweepSettings,
        inference: InferenceContext,
    ) -> None:
        super().__init__(model, settings, inference)
        self._annotations = annotations
        self._min_score = DEFAULT_MIN_SCORE if settings.task.min_score is None else settings.task.min_score
        self._data_class_names: dict[int, str] = {}
        self._matches_by_number = False
        if annotations:
            self._output_labels = self._match_classes(annotations)
            self._data_class_names = {
                int(self._output_labels[label]): annotations.split.classes[label]
                for label in np.unique(annotations.objects["label"])
            }
        elif self.class_map:
            raise InputError("class_map needs annotations, and the data has none")

    def _match_classes(self, annotations: BoxAnnotations) -> np.ndarray:
        """Return the model's label for each class: by name if both have names, and otherwise by number."""
        names = self.output_names
        if self.class_map is None and not (names and annotations.has_class_names):
            if annotations.is_relative and any(map(_PLACEHOLDER_NAME.fullmatch, names or ())):
                raise InputError(
                    f"{annotations.origin} has no class names, and the model's labels have gaps or a "
                    "background, so they are not YOLO indices; add a data.yaml or classes.txt with the names"
                )
            is_torchvision = type(self.model).__module__.startswith("torchvision.")
            if annotations.is_relative and is_torchvision and not names:
                raise InputError(
                    "YOLO's class 0 is an object, but a torchvision detector's label 0 is usually the "
                    "background; name the model's labels with --classes, or set a class_map"
                )
            self._matches_by_number = True
            return self._validate_labels(annotations.class_ids, annotations)
        present_labels = np.unique(annotations.objects["label"])
        classes = annotations.split.classes
        if names is None:
            return self._validate_labels(
                [
                    self.class_map.get(name, "?" if index in present_labels else 0)
                    for index, name in enumerate(classes)
                ],
                annotations,
            )
        if self.class_map is None:
            classes = tuple(
                _OTHER_SPELLINGS[name]
                if name not in names and _OTHER_SPELLINGS.get(name) in set(names) - set(classes)
                else name
                for name in classes
            )
        try:
            split = replace(annotations.split, labels=present_labels, classes=classes)
            return match_classes_to_outputs(split, len(names), names, self.class_map, False)[0]
        except InputError as error:
            hint = "" if self.class_map else "; set a class_map"
            raise InputError(f"{annotations.origin}: {error}{hint}") from error

    def _validate_labels(self, labels: Any, annotations: BoxAnnotations) -> np.ndarray:
        limit = len(self.output_names) - 1 if self.output_names else MAX_LABEL
        for label, name in zip(labels, annotations.split.classes, strict=False):
            if not str(label).isdecimal() or int(label) > limit:
                raise InputError(
                    f"the class {name!r} of {annotations.origin} needs one of the model's labels, from 0 to "
                    f"{limit:,}, not {label!r}; set a class_map"
                )
        return np.array(list(map(int, labels)))

    def get_class_name(self, label: int) -> str:
        return self._data_class_names.get(label) or super().get_class_name(label)

    def get_sweep_metadata(self) -> dict[str, Any]:
        return super().get_sweep_metadata() | {"min_score": self._min_score}

    def predict(self, images: torch.Tensor, size: tuple[int, ...]) -> list[Detections]:
        inputs = images if self.metadata.input == "uint8" else self.normalize(images)
        outputs = self.run_model(list(inputs), f"a list of images of shape {tuple(images.shape[1:])}")
        return _convert_outputs(outputs, len(images), np.divide(size, images.shape[2:])[::-1])

    def get_target(self, sample: int, size: tuple[int, ...], clean_prediction: Detections) -> np.ndarray:
        boxes, scores, labels = clean_prediction
        is_reference = (scores >= self._min_score) & (boxes[:, 2:] > 0).all(1)
        if is_reference.any() and np.abs(boxes).max() <= _MAX_RELATIVE_COORDINATE:
            raise InputError(
                "the model's boxes are fractions of the image's size, but they must be in pixels"
            )
        if self._annotations:
            objects = self._annotations.get_objects(sample, size)
            objects["label"] = self._output_labels[objects["label"]]
            if self._matches_by_number and self.label_agreement.needs_sample(sample):
                items = self._locate_objects(objects, boxes[is_reference], labels[is_reference])
                self.label_agreement.add_items(sample, items)
            return objects
        objects = np.zeros(is_reference.sum(), OBJECT)
        objects["box"], objects["label"] = boxes[is_reference], labels[is_reference]
        objects["area"] = objects["box"][:, 2:].prod(1)
        return objects

    def _locate_objects(
        self, objects: np.ndarray, boxes: np.ndarray, labels: np.ndarray
    ) -> list[tuple[str, int, int]]:
        """Return `LabelAgreement`'s items. Of several detections on an object, one with its label counts."""
        from torchvision.ops import box_iou

        ious = box_iou(torch.tensor(objects["box"].copy()), torch.tensor(boxes), fmt="xywh").numpy()
        items = []
        for label, is_overlapping in zip(objects["label"].tolist(), ious >= MIN_LOCATED_IOU, strict=True):
            if predicted := labels[is_overlapping].tolist():
                items.append(
                    (self.get_class_name(label), label, label if label in predicted else predicted[0])
                )
        return items

    def compare(self, prediction: Detections, target: np.ndarray) -> Comparison:
        records, scores = average_precision.match_detections(*prediction, target)
        scores[target["is_crowd"] | (scores < self._min_score)] = 0
        object_count = len(target) - np.count_nonzero(target["is_crowd"])
        recall = np.count_nonzero(scores) / object_count if object_count else np.nan
        return Comparison(records, recall, target["label"], scores)

    def find_lost(self, clean_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return (clean_scores > 0) & (scores == 0)

    def summarize_target(self, target: np.ndarray) -> np.ndarray:
        return average_precision.build_object_records(target)

    def compute_metrics(
        self, records: np.ndarray, target_records: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        metrics = average_precision.compute_mean_average_precisions(records, target_records, weights)
        if np.isnan(metrics["map"][0]):
            raise InputError(
                f"the scored images have no object in {self._annotations.origin}, so mAP is undefined"
                if self._annotations
                else f"no clean detection scores {self._min_score:g} to be a reference; lower min_score"
            )
        return metrics

    def get_item_box(self, target: np.ndarray, item: int) -> np.ndarray:
        box = target["box"][item]
        return np.append(box[:2], box[:2] + box[2:])

    def draw_items(
        self,
        image: Image.Image,
        prediction: Detections,
        target: np.ndarray,
        is_selected: np.ndarray,
        line_width: int,
    ) -> None:
        scores = self.compare(prediction, target).item_scores
        for item in np.flatnonzero(is_selected).tolist():
            color = FOUND_COLOR if scores[item] else LOST_COLOR
            ImageDraw.Draw(image).rectangle(
                self.get_item_box(target, item).tolist(), outline=color, width=line_width
            )
