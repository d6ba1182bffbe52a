"""Find box annotations in `--data` and `--labels`, in any supported format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from dalideg.base.errors import InputError
from dalideg.data.annotations.boxes import BoxAnnotations
from dalideg.data.annotations.coco import find_coco_files, read_coco
from dalideg.data.annotations.paths import get_split_name
from dalideg.data.annotations.yolo import YAML_SUFFIXES, find_yolo_splits


def find_box_splits(path: Path, labels: Path | None) -> dict[str, Callable[[], BoxAnnotations]]:
    """Return a reader for each annotated split, or an empty dict if the data has no COCO or YOLO files."""
    if labels and not path.is_dir():
        raise InputError(f"with --labels, --data must be the image directory; {path} is not a directory")
    annotations = labels or path
    if annotations.is_file() and annotations.suffix.lower() == ".json":
        name = get_split_name("/".join(annotations.parts[-2:]))
        return {name: partial(read_coco, annotations, name, path if labels else None)}
    if labels:
        return find_yolo_splits(path, labels) if labels.is_dir() else {}
    if path.is_dir() and (files := find_coco_files(path)):
        return {name: partial(read_coco, file, name) for name, file in files.items()}
    return find_yolo_splits(path) if path.is_dir() or path.suffix.lower() in YAML_SUFFIXES else {}
