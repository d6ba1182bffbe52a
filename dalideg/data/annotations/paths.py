"""Find the images that an annotation file names, and the split that a path belongs to."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from dalideg.base.data_options import split_options
from dalideg.base.errors import InputError
from dalideg.data.listing import list_images
from dalideg.data.readers import resolve_data_name
from dalideg.data.remote import to_path
from dalideg.data.split_names import SPLIT_NAMES, find_split_words, identify_splits, normalize_split_name

logger = logging.getLogger("dalideg")

_PROBE_COUNT = 20  # the file names that are looked up to test a candidate directory


def parse_data_paths(data: Any) -> tuple[Path, Path | None] | None:
    """Return the paths of `--data` and `--labels`, or None if `data` is not an existing path or URL."""
    if not isinstance(data, str | os.PathLike):
        return None
    name, options = split_options(resolve_data_name(data))
    path, labels = to_path(name), to_path(options["labels"]) if "labels" in options else None
    if not (path.is_absolute() and path.exists()):
        return None
    if labels and not labels.exists():
        raise InputError(f"--labels: there is no file or directory {labels}")
    return path, labels


def check_no_other_options(data: Any, *allowed: str) -> None:
    """Raise InputError if `data` has a reading option that an annotation reader would ignore."""
    if unused := split_options(data)[1].keys() - {"labels", *allowed}:
        raise InputError(f"--{min(unused)} does not apply to the annotations of {split_options(data)[0]}")


def read_text_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def get_split_name(relative_path: str) -> str:
    """Return the split that the innermost component of a path names, or "all"."""
    for component in reversed(relative_path.split("/")):
        if len(words := set(find_split_words(component))) == 1:
            return SPLIT_NAMES[words.pop()]
    return "all"


def assign_split_names(paths: Iterable[str]) -> dict[str, str]:
    """Map each relative file path to the split that its innermost split directory names, or to "all"."""
    directories = {path: path.split("/")[-2::-1] for path in paths}
    splits = identify_splits({name for names in directories.values() for name in names})
    return {
        path: next((splits[name] for name in names if name in splits), "all")
        for path, names in directories.items()
    }


def select_split_name(data: object, available: Collection[str], requested: str | None) -> str:
    """Return the `requested` split, or by default test, else val, else the only one unless it is train."""
    name = requested and normalize_split_name(requested)
    if len(available) == 1 and (name == "all" or (name is None and "train" not in available)):
        return next(iter(available))
    for candidate in ("test", "val") if name in (None, "test") else (name,):
        if candidate in available and candidate != "all":
            if "all" in available:
                logger.warning("Left out the annotated images of %s that are in no split.", data)
            return str(candidate)
    choices = " or ".join(choice for choice in available if choice != "all") or "all"
    raise InputError(
        f"{data} has no {name or 'test or val'} split with annotations; set split to {choices}, "
        "or pass the directory to score as --data"
    )


def locate_images(
    roots: Sequence[Path], names: Sequence[str], get_origin: Callable[[int], str]
) -> tuple[Path, list[str]]:
    """Return the first of `roots` that has the images, and their paths in it.

    Names that none has, such as those from another machine or without an extension, are looked up by file
    name under the first root. `get_origin` says where a name is written.
    """
    paths = [os.path.normpath(name.replace("\\", "/")) for name in names]
    for root in roots:
        if any((root / path).is_file() for path in paths[:_PROBE_COUNT]):
            return root, paths  # the decoder reports a missing file
    images_by_name: dict[str, list[str]] = {}
    for image in list_images(roots[0])[0]:
        for key in {os.path.basename(image), re.sub(r"\.\w+$", "", os.path.basename(image))}:
            images_by_name.setdefault(key, []).append(image)
    matches = [images_by_name.get(os.path.basename(path), []) for path in paths]
    matches = [
        [image for image in images if f"/{path}".endswith(f"/{image}")] or images
        for images, path in zip(matches, paths, strict=True)
    ]
    hint = "pass the image directory as --data, and this file as --labels"
    if not any(matches):
        raise InputError(f"{get_origin(0)}: the image {names[0]} is not in {roots[0]}; {hint}")
    for index, images in enumerate(matches):
        if len(images) > 1:
            raise InputError(
                f"{get_origin(index)}: {names[index]} may be {' or '.join(sorted(images)[:2])}; {hint}"
            )
    return roots[0], [images[0] if images else path for images, path in zip(matches, paths, strict=True)]
