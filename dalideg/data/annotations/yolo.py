"""Read boxes from YOLO directories: a text file for each image, and optionally a YAML file of splits."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import yaml

from dalideg.base.errors import InputError
from dalideg.base.progress import iterate_with_progress
from dalideg.data.annotations.boxes import BoxAnnotations, build_object_table
from dalideg.data.annotations.paths import assign_split_names, locate_images, read_text_lines
from dalideg.data.dataset import MAX_CLASS_INDEX, make_numbered_classes
from dalideg.data.listing import is_system_file, list_images
from dalideg.data.remote import RemotePath
from dalideg.data.source import FileSource
from dalideg.data.split import Split
from dalideg.data.split_names import STANDARD_SPLIT_NAMES

logger = logging.getLogger("dalideg")

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "obj.names", "_darknet.labels")
_OTHER_TEXT_FILE = re.compile(rf"classes|readme.*|license|{'|'.join(STANDARD_SPLIT_NAMES)}", re.IGNORECASE)
_IMAGE_DIRECTORY = re.compile(r"(.*)/(?:jpeg)?images(/.*|)", re.IGNORECASE)
_COORDINATE_TOLERANCE = 0.01


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return config if isinstance(config, dict) else {}


def _find_config_file(directories: list[Path]) -> Path | None:
    """Return the YAML file with class names in the first of `directories` that has one."""
    for directory in directories:
        paths = [path for suffix in YAML_SUFFIXES for path in sorted(directory.glob(f"[!.]*{suffix}"))]
        paths = [path for path in paths if "names" in _read_config(path)]
        if len(paths) > 1:
            raise InputError(f"{directory} has {paths[0].name} and {paths[1].name}; pass one as --data")
        if paths:
            return paths[0]
    return None


def _read_class_names(config_file: Path | None, directories: list[Path]) -> dict[int, str] | None:
    if config_file:
        names = _read_config(config_file).get("names")
        by_index = dict(enumerate(names)) if isinstance(names, list) else names
        if (
            not by_index
            or not isinstance(by_index, dict)
            or not all(str(key).isdecimal() for key in by_index)
        ):
            raise InputError(f"{config_file}: names must be a list, or map each class index to its name")
        return {int(index): str(name) for index, name in by_index.items()}
    for path in (directory / name for directory in directories for name in _NAMES_FILES):
        if path.is_file():
            return dict(enumerate(filter(None, map(str.strip, read_text_lines(path)))))
    return None


def _list_configured_images(config_file: Path, key: str) -> list[str]:
    """Return the absolute paths of the images under the entry `key`: directories, or lists of files."""
    config = _read_config(config_file)
    # A downloaded file often has the `path` of another machine, and Roboflow's entries begin with ../
    roots = [config_file.parent / str(config.get("path") or ""), config_file.parent]
    images = []
    for value in config[key] if isinstance(config[key], list) else [config[key]]:
        entry = str(value).replace("\\", "/")
        candidates = [root / name for root in roots for name in (entry, entry.removeprefix("../"))]
        if (path := next(filter(os.path.exists, candidates), None)) is None:
            raise InputError(f"{config_file}, {key}: there is no file or directory {candidates[0]}")
        if path.is_dir():
            images += [path / name for name in list_images(path)[0]]
        elif lines := list(filter(None, map(str.strip, read_text_lines(path)))):
            root, names = locate_images([path.parent, *roots], lines, lambda _: f"{config_file}, {key}")
            images += [root / name for name in names]
    return list(dict.fromkeys(map(os.path.normpath, images)))


def _get_label_directory(image_directory: str) -> str:
    """Replace the last `images` component with `labels`, as Ultralytics does. Darknet has only one."""
    match = _IMAGE_DIRECTORY.fullmatch(image_directory)
    candidates = [f"{match[1]}/{name}{match[2]}" for name in ("labels", "Labels", "LABELS")] if match else []
    return next(filter(os.path.isdir, candidates), image_directory)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _check_image_directories(images: list[str], label_files: dict[str, Path]) -> None:
    """Raise InputError for an unlabeled image outside `images`, which would be scored as having no object."""
    if all(str(path.parent) == os.path.dirname(image) for image, path in label_files.items()):
        return
    for image in images:
        if image not in label_files and not _IMAGE_DIRECTORY.fullmatch(os.path.dirname(image)):
            raise InputError(
                f"{image} is outside the images directory, and has no label file; "
                "pass the images directory or a data.yaml as --data"
            )


def _raise_error(error: InputError) -> NoReturn:
    raise error


def _match_label_files(
    images: list[str], get_label_directory: Callable[[str], str]
) -> tuple[dict[str, Path], list[Path]]:
    """Return the label file of each image that has one, and the other label files of their directories."""
    files = {}
    label_directories = {name: get_label_directory(name) for name in set(map(os.path.dirname, images))}
    for directory in filter(os.path.isdir, set(label_directories.values())):
        for name in os.listdir(directory):
            stem, suffix = os.path.splitext(name)
            if suffix.lower() == ".txt" and not is_system_file(name):
                files[directory, stem] = Path(directory, name)
    keys = {image: (label_directories[os.path.dirname(image)], Path(image).stem) for image in images}
    label_files = {image: files[key] for image, key in keys.items() if key in files}
    # The remaining files may differ in case or Unicode form, or keep the image's extension.
    remaining_files = {
        (key[0], _normalize_name(key[1])): files[key]
        for key in files.keys() - keys.values()
        if not _OTHER_TEXT_FILE.fullmatch(key[1])
    }
    for image, (directory, stem) in keys.items():
        for name in (os.path.basename(image), stem):
            if image not in label_files and (
                path := remaining_files.pop((directory, _normalize_name(name)), None)
            ):
                label_files[image] = path
    return label_files, sorted(remaining_files.values())


def _parse_line(line: str, has_keypoints: bool) -> tuple[int, list[float]]:
    """Return the class index and the relative (left, top, width, height) of a box or a polygon."""
    cells = [cell.strip(",;") for cell in line.split()]
    cells = [cell.replace(",", ".") for cell in cells] if len(cells) > 1 else re.split("[,;]", cells[0])
    label, *values = map(float, cells[:5] if has_keypoints else cells)
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise ValueError(
            f"expected a class, and x, y, width and height or a polygon; got {len(cells)} values"
        )
    if not (label.is_integer() and 0 <= label <= MAX_CLASS_INDEX):
        raise ValueError(f"the class must be an index, not {cells[0]}")
    if not all(-_COORDINATE_TOLERANCE <= value <= 1 + _COORDINATE_TOLERANCE for value in values):
        raise ValueError("coordinates must be fractions of the image's size, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        if min(width, height) < 0:
            raise ValueError("the width and height cannot be negative")
        return int(label), [x - width / 2, y - height / 2, width, height]
    left, top = min(values[::2]), min(values[1::2])
    return int(label), [left, top, max(values[::2]) - left, max(values[1::2]) - top]


def _read_split(
    root: Path,
    split_name: str,
    images: list[str],
    label_files: dict[str, Path],
    unmatched_files: list[Path],
    config_file: Path | None,
    training_images: Collection[str],
) -> BoxAnnotations:
    label_directory = next(iter(label_files.values())).parent
    names = _read_class_names(config_file, [label_directory, *label_directory.parents[:2]])
    has_keypoints = config_file is not None and "kpt_shape" in _read_config(config_file)
    if unmatched_files:
        logger.warning(
            "Left out %d label files that have no image, such as %s.",
            len(unmatched_files),
            unmatched_files[0],
        )
    rows = []
    for sample, image in enumerate(iterate_with_progress(images, "Reading boxes")):
        for number, line in enumerate(read_text_lines(label_files[image]) if image in label_files else (), 1):
            if not line.strip():
                continue
            try:
                label, box = _parse_line(line, has_keypoints)
                if names and label not in names:
                    raise ValueError(f"class {label} is not among the {len(names)} class names")
            except ValueError as error:
                raise InputError(f"{label_files[image]}, line {number}: {error}") from error
            rows.append((sample, label, False, box, box[2] * box[3]))
    objects = build_object_table(rows)
    numbers = make_numbered_classes(max(names) + 1 if names else int(objects["label"].max(initial=0)) + 1)
    classes = tuple((names or {}).get(index, number) for index, number in enumerate(numbers))
    source = FileSource(root, [os.path.relpath(image, root) for image in images])
    split = replace(Split.from_source(split_name, source), classes=classes)
    return BoxAnnotations(
        str(label_directory),
        split,
        objects,
        range(len(classes)),
        bool(names),
        is_relative=True,
        is_training_image=np.array([image in training_images for image in images]),
    )


def find_yolo_splits(path: Path, labels: Path | None = None) -> dict[str, Callable[[], BoxAnnotations]]:
    """Return a reader for each split that has label files. `path` is a YAML file or a directory."""
    if isinstance(path, RemotePath) or isinstance(labels, RemotePath):
        if labels or not path.is_dir() or any(path.glob("*.y*ml")) or (path / "labels").is_dir():
            raise InputError(f"YOLO labels must be on a local disk; copy {labels or path}, or use COCO JSON")
        return {}
    root = path if path.is_dir() else path.parent
    config_file = _find_config_file([root]) if path.is_dir() else path
    config = _read_config(config_file) if config_file else {}
    images_by_split: dict[str, list[str]] = {}
    readers: dict[str, Callable[[], BoxAnnotations]] = {}
    for key, name in STANDARD_SPLIT_NAMES.items():
        if config_file and config.get(key) and not labels:
            try:
                images_by_split[name] = _list_configured_images(config_file, key)
            except InputError as error:  # a file often lists splits that were not downloaded or exported
                readers[name] = partial(_raise_error, error)
                if name == "test" and "val" in images_by_split:
                    logger.warning("Left out the test split: %s.", error)
                    del readers[name]
    is_configured = bool(images_by_split or readers)
    if not is_configured:
        for image, name in assign_split_names(list_images(root)[0]).items():
            images_by_split.setdefault(name, []).append(str(root / image))

    def get_label_directory(directory: str) -> str:
        return (
            os.path.normpath(labels / os.path.relpath(directory, root))
            if labels
            else _get_label_directory(directory)
        )

    matches = {
        name: _match_label_files(images, get_label_directory) for name, images in images_by_split.items()
    }
    matched_files = {file for label_files, _ in matches.values() for file in label_files.values()}
    for name, (label_files, unmatched_files) in matches.items():
        if not label_files:
            continue
        images = sorted(images_by_split[name])
        if not (is_configured or labels):
            _check_image_directories(images, label_files)
        if not config_file and (
            labels or "images" in map(str.lower, root.parts[-2:])
        ):  # as for DATA/images/val
            config_file = _find_config_file(list((labels or root).parents[:2]))
        orphan_files = [file for file in unmatched_files if file not in matched_files]
        training_images = set(images_by_split.get("train", ()) if name != "train" else ())
        readers[name] = partial(
            _read_split, root, name, images, label_files, orphan_files, config_file, training_images
        )
    return readers
