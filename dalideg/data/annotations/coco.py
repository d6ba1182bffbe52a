"""Read boxes from COCO JSON files."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dalideg.base.errors import InputError
from dalideg.data.annotations.boxes import BoxAnnotations, build_object_table
from dalideg.data.annotations.paths import get_split_name, locate_images
from dalideg.data.listing import is_system_file
from dalideg.data.source import FileSource
from dalideg.data.split import Split

_SECTIONS = ("images", "annotations", "categories")
_CROWD_VALUES = {"0": False, "false": False, "none": False, "1": True, "true": True}
_MAX_OVERHANG = 1.05  # a box's far corner, as a fraction of the image's size
_MAX_OVERHANGING_FRACTION = 0.25


def find_coco_files(root: Path) -> dict[str, Path]:
    """Return the COCO file of each split, from `root` and its immediate subdirectories."""
    paths = [
        path
        for pattern in ("*.json", "*/*.json")
        for path in sorted(root.glob(pattern, case_sensitive=False))
        if not any(map(is_system_file, path.relative_to(root).parts))
    ]
    # COCO's own directory also has captions and keypoints.
    paths = [path for path in paths if path.name.startswith("instances")] or list(
        filter(_has_categories, paths)
    )
    files: dict[str, Path] = {}
    for path in paths:
        first = files.setdefault(get_split_name(path.relative_to(root).as_posix()), path)
        if first != path:
            raise InputError(f"{root} has the annotation files {first} and {path}; pass one as --data")
    return files


def _has_categories(path: Path) -> bool:
    content = path.read_bytes()
    return b'"categories"' in content and b'"images"' in content


def _normalize_id(value: Any) -> int | str:
    """Return the same key for 7, 7.0 and "7"."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(f"an id must be a number or a string, not {value!r:.40}")
    text = str(value).removesuffix(".0")
    return int(text) if text.isdecimal() else text


def _parse_section[T](
    path: Path, content: Mapping[str, Any], section: str, parse: Callable[[Mapping[str, Any]], T]
) -> list[T]:
    """Return `parse` of each entry. An error names the file and the entry."""
    results = []
    for index, entry in enumerate(content[section]):
        try:
            if not isinstance(entry, dict):
                raise ValueError(f"expected an object, not {entry!r:.40}")
            results.append(parse(entry))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            entry_id = f" (id {entry['id']!r:.40})" if isinstance(entry, dict) and "id" in entry else ""
            reason = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, {section}[{index}]{entry_id}: {reason}") from error
    return results


def _parse_by_id[T](
    path: Path, content: Mapping[str, Any], section: str, parse: Callable[[Mapping[str, Any]], T]
) -> dict[int | str, T]:
    """Return the parsed entries in the order of their ids, by which pycocotools breaks tied scores."""
    entries: dict[int | str, T] = {}

    def add_entry(entry: Mapping[str, Any]) -> None:
        if (key := _normalize_id(entry["id"])) in entries:
            raise ValueError("an earlier entry has the same id")
        entries[key] = parse(entry)

    _parse_section(path, content, section, add_entry)
    return {key: entries[key] for key in sorted(entries, key=lambda key: (isinstance(key, str), key))}


def _parse_image(entry: Mapping[str, Any]) -> tuple[str, int, int]:
    if not isinstance(entry["file_name"], str) or not entry["file_name"] or "\0" in entry["file_name"]:
        raise ValueError(f"file_name must be a path, not {entry['file_name']!r:.40}")
    return entry["file_name"], int(float(entry.get("height") or 0)), int(float(entry.get("width") or 0))


def _parse_box(values: Any, height: int, width: int) -> list[float]:
    box = [float(value) for value in values] if isinstance(values, list) else []
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise ValueError(
            f"bbox must be [left, top, width, height], without a negative size; got {values!r:.80}"
        )
    if height and width and (box[0] > width or box[1] > height or min(box[0] + box[2], box[1] + box[3]) < 0):
        raise ValueError(f"the bbox {values} is outside its {width} x {height} image")
    return box


def _read_content(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if isinstance(content, dict):
        content.setdefault("annotations", [])  # a test split often has none
    for section in _SECTIONS:
        if not isinstance(content, dict) or not isinstance(content.get(section), list):
            raise InputError(f"{path} is not a COCO annotation file: it has no list of {section}")
    if not content["images"] or not content["categories"]:
        raise InputError(f"{path} lists no {'categories' if content['images'] else 'images'}")
    return content


def _list_image_roots(path: Path) -> list[Path]:
    """Return the usual image directories, such as ../val2017 for annotations/instances_val2017.json."""
    suffix = path.stem.rpartition("_")[2]
    names = ("", suffix, f"images/{suffix}", f"{suffix}/images", "images", "data")
    return [base / name for base in (path.parent, path.parent.parent) for name in names]


def _check_box_convention(path: Path, objects: np.ndarray, sizes: np.ndarray) -> None:
    """Raise InputError if the boxes are evidently fractions or corners."""
    if not len(objects):
        return
    if objects["box"].max() <= 1:
        raise InputError(f"{path}: every bbox value is at most 1, but COCO boxes are in pixels")
    image_sizes = sizes[objects["sample"], ::-1]
    far_corners = objects["box"][:, :2] + objects["box"][:, 2:]
    overhangs = ((far_corners > _MAX_OVERHANG * image_sizes) & (image_sizes > 0)).any(1)
    could_be_corners = (objects["box"][:, 2:] >= objects["box"][:, :2]).all()
    if overhangs.mean() > _MAX_OVERHANGING_FRACTION and could_be_corners:
        raise InputError(
            f"{path}: {overhangs.sum()} boxes extend beyond their images, such as "
            f"{objects['box'][overhangs][0].tolist()}; a bbox is [left, top, width, height], not two corners"
        )


def read_coco(path: Path, split_name: str, image_root: Path | None = None) -> BoxAnnotations:
    """Read a COCO file. Without `image_root`, its images are looked up in the usual directories."""
    content = _read_content(path)
    images = _parse_by_id(path, content, "images", _parse_image)
    categories = _parse_by_id(path, content, "categories", lambda entry: str(entry["name"]).strip())
    samples, labels = ({key: index for index, key in enumerate(table)} for table in (images, categories))

    def parse_object(entry: Mapping[str, Any]) -> tuple[Any, ...]:
        image_id, category_id = _normalize_id(entry["image_id"]), _normalize_id(entry["category_id"])
        if image_id not in samples:
            raise ValueError(f"its image_id, {image_id!r}, is not in images")
        if category_id not in labels:
            raise ValueError(f"its category_id, {category_id!r}, is not in categories")
        is_crowd = _CROWD_VALUES.get(str(entry.get("iscrowd")).lower().removesuffix(".0"))
        if is_crowd is None:
            raise ValueError(f"iscrowd must be 0 or 1, not {entry['iscrowd']!r:.40}")
        box = _parse_box(entry["bbox"], *images[image_id][1:])
        area = box[2] * box[3] if entry.get("area") is None else float(entry["area"])
        if not 0 <= area < math.inf:
            raise ValueError(f"area must be a number of pixels, not {entry.get('area')!r}")
        return samples[image_id], labels[category_id], is_crowd, box, area

    objects = build_object_table(_parse_section(path, content, "annotations", parse_object))
    sizes = np.array([image[1:] for image in images.values()])
    _check_box_convention(path, objects, sizes)
    image_ids = list(images)
    root, names = locate_images(
        [image_root] if image_root else _list_image_roots(path),
        [image[0] for image in images.values()],
        lambda index: f"{path}, image {image_ids[index]}",
    )
    first_ids: dict[str, int | str] = {}
    for image_id, name in zip(image_ids, names, strict=True):
        if first_ids.setdefault(name, image_id) != image_id:
            raise InputError(f"{path}: the images {first_ids[name]} and {image_id} are both the file {name}")
    split = replace(
        Split.from_source(split_name, FileSource(root, names)), classes=tuple(categories.values())
    )
    return BoxAnnotations(str(path), split, objects, list(categories), declared_sizes=sizes)
