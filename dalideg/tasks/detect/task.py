"""The detection task."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dalideg.base.errors import InputError
from dalideg.data.annotations.boxes import BoxAnnotations, read_dataset_boxes
from dalideg.data.annotations.detection import find_box_splits
from dalideg.data.annotations.paths import check_no_other_options, parse_data_paths, select_split_name
from dalideg.data.listing import list_images
from dalideg.data.readers import open_data
from dalideg.evaluation.inference import InferenceContext
from dalideg.evaluation.samples import Samples
from dalideg.evaluation.scoring import Scorer
from dalideg.evaluation.settings import SweepSettings
from dalideg.models.published import has_published_weights
from dalideg.runs.seen_images import check_overlap
from dalideg.tasks.detect.evaluator import DetectionEvaluator
from dalideg.tasks.spatial_scorer import SpatialScorer
from dalideg.tasks.spatial_task import SpatialTask

logger = logging.getLogger("dalideg")

_ANNOTATION_SUFFIXES = (".xml", ".json", ".jsonl", ".csv", ".txt")


def _check_no_unread_annotations(path: Path, labels: Path | None) -> None:
    if labels or path.suffix.lower() in (".yaml", ".yml"):
        raise InputError(
            f"{labels or path} is not a COCO file, and gives no YOLO label file for these images"
        )
    other_files = list_images(path)[1] if path.is_dir() else []
    if names := [
        name
        for name in other_files
        if name.lower().endswith(_ANNOTATION_SUFFIXES) and "readme" not in name.lower()
    ]:
        raise InputError(
            f"{path / min(names)} may have annotations, but not in COCO's or YOLO's layout; convert "
            "them, or add "
            "--ignore_labels to score against the clean detections"
        )


def open_box_samples(
    data: Any, split_name: str | None, data_root: str | None, ignores_labels: bool
) -> tuple[Samples, BoxAnnotations | None]:
    """Return the images to score, and their boxes if they have any."""
    paths = parse_data_paths(data)
    if paths and (readers := find_box_splits(*paths)):
        check_no_other_options(data)
        is_coco_file = (paths[1] or paths[0]).suffix.lower() == ".json"  # it is scored even if it is train
        requested = split_name or ("all" if is_coco_file else None)
        annotations = readers[select_split_name(paths[0], readers, requested)]()
        if not (requested or len(annotations.objects)) and "val" in readers:
            annotations = readers["val"]()
    else:
        if paths and not ignores_labels:
            _check_no_unread_annotations(*paths)
        dataset = open_data(data, data_root).replace_split_fields(has_labels=False)
        split = dataset.split(split_name)
        if ignores_labels or not split.source.has_custom_targets:
            return Samples(split, f"Data: {dataset.name}; {len(split):,} images, without boxes"), None
        annotations = read_dataset_boxes(split)
    objects = annotations.objects
    summary = (
        f"Data: {annotations.origin}; {len(annotations.split):,} images, with {len(objects):,} boxes "
        f"of {len(set(objects['label'].tolist())):,} classes"
    )
    if not len(objects) and not ignores_labels:
        raise InputError(
            f"{annotations.origin} has no box; add --ignore_labels to score against the clean detections"
        )
    return Samples(annotations.split, summary), None if ignores_labels else annotations


class Detection(SpatialTask):
    name = "detect"
    metric = "map"
    specific_sweep_settings = (*SpatialTask.specific_sweep_settings, "min_score")

    @classmethod
    def build_scorer(
        cls, models: Sequence[nn.Module], data: Any, settings: SweepSettings, inference: InferenceContext
    ) -> Scorer:
        plan = cls.build_sweep_plan(settings)
        samples, annotations = open_box_samples(
            data, settings.samples.split, settings.samples.data_root, settings.classifier.ignore_labels
        )
        is_training_image = annotations.is_training_image if annotations else None
        if (
            is_training_image is not None
            and is_training_image.any()
            and not all(map(has_published_weights, models))
        ):
            logger.warning(check_overlap(samples.split, is_training_image, settings.samples.allow_overlap))
            samples = samples._replace(duplicate_count=int(is_training_image.sum()))
        evaluators = [DetectionEvaluator(model, annotations, settings, inference) for model in models]
        return SpatialScorer(
            evaluators, samples, annotations.encode_sample if annotations else None, plan, settings, inference
        )
