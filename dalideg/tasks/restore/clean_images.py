"""Index a directory of clean images, and check that it contains no degraded copies."""

import logging
import re
from pathlib import Path

import numpy as np
from PIL import Image

from dalideg.base.errors import InputError
from dalideg.data.encoded_image import DecodeError
from dalideg.data.listing import group_by_top_directory
from dalideg.data.source import FileSource
from dalideg.data.split_names import identify_splits
from dalideg.tasks.restore.images import read_image

logger = logging.getLogger("dalideg")

_INPUT_PATH = re.compile(
    r"(^|[/_-])(L[RQ](bic|x|\d|_)[^/]*|L[RQ])[/.]|(^|/)(inputs?|noisy|blur(ry|red)?|low|degraded|huawei_raw)/",
    re.IGNORECASE,
)


def group_by_split(root: Path, names: list[str]) -> dict[str, list[str]]:
    """Assign each image to the outermost directory in its path that names a split."""
    splits: dict[str, list[str]] = {}
    pending = [("", names)]
    while pending:
        prefix, relative_names = pending.pop()
        groups = group_by_top_directory(relative_names)
        split_by_name = identify_splits(groups)
        for directory, images in groups.items():
            path = f"{prefix}{directory}/" if directory else prefix
            if directory and directory not in split_by_name:
                pending.append((path, images))
            else:
                splits.setdefault(split_by_name.get(directory, ""), []).extend(path + name for name in images)
    if not splits.keys() & {"val", "test"}:
        return {"all": names}
    if "" in splits and "train" in splits:
        raise InputError(
            f"{root} has split directories, and images outside them, such as {min(splits[''])}; "
            "move those into a split directory"
        )
    return {split or "train": split_names for split, split_names in splits.items()}


def exclude_input_images(root: Path, names: list[str], synthesizes_inputs: bool) -> list[str]:
    """Remove the paths that look like degraded inputs, such as `LR/` or `noisy/`."""
    inputs = set(filter(_INPUT_PATH.search, names))
    if not 0 < len(inputs) < len(names):
        return names
    description = f"{len(inputs)} images that look like inputs, such as {min(inputs)}"
    if not synthesizes_inputs:
        raise InputError(
            f"{root} has {description}, but not in the layout of DIV2K, RealSR or Zurich RAW. "
            "Name a degradation to make inputs from the other images"
        )
    logger.warning("Left out %s. Inputs are made from the other images of %s.", description, root)
    return [name for name in names if name not in inputs]


def check_no_degraded_copies(root: Path, names: list[str]) -> None:
    """Raise InputError if most images have a similarly named file that looks like a degraded copy."""
    for key in (_get_stem, _get_numbers):
        names_by_key: dict[object, list[str]] = {}
        for name in sorted(names):
            names_by_key.setdefault(key(name) or name, []).append(name)
        groups = [group for group in names_by_key.values() if len(group) > 1]
        if sum(map(len, groups)) < len(names) / 2:
            continue
        candidates = [
            _find_copy_pair(FileSource(root, group[:16])) for group in groups[:: len(groups) // 8 + 1]
        ]
        pairs = [pair for pair in candidates if pair]
        if len(pairs) > len(candidates) / 2:
            raise InputError(
                f"{root} seems to contain two versions of each image, such as {' and '.join(pairs[0])}, "
                f"in no paired layout. Name the clean ones, as in --data 'clean:{root}/**/*GT*' or "
                f"clean:{root}/DIRECTORY, or pass clean:{root} if all are clean"
            )


def _get_stem(name: str) -> str:
    return Path(name).stem


def _get_numbers(name: str) -> tuple[str, ...]:
    """Return the numbers in a file's stem, without a scale suffix such as the x4 of 0001x4.png."""
    return tuple(re.findall(r"\d+", re.sub(r"[xX]\d$", "", _get_stem(name))))


def _find_copy_pair(files: FileSource) -> tuple[str, str] | None:
    """Return two files of equal aspect ratio that are the only two, or have correlated thumbnails."""
    try:
        images = [read_image(files, index) for index in range(len(files))]
    except DecodeError:
        return None
    aspect_ratios = [image.shape[0] / image.shape[1] for image in images]
    thumbnails = [np.array(Image.fromarray(image).convert("F").resize((16, 16))).ravel() for image in images]
    with np.errstate(all="ignore"):  # a constant image has a NaN correlation
        correlations = np.corrcoef(thumbnails)
    for first, second in zip(*np.triu_indices(len(images), 1), strict=True):
        has_same_aspect = abs(aspect_ratios[first] / aspect_ratios[second] - 1) < 0.03
        if has_same_aspect and (len(images) == 2 or correlations[first, second] > 0.95):
            return files.names[first], files.names[second]
    return None
