"""Pair images with segmentation masks, and read masks as arrays of class values."""

import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from dalideg.base.errors import InputError
from dalideg.data.annotations.paths import assign_split_names, select_split_name
from dalideg.data.decoder import BadFiles
from dalideg.data.encoded_image import get_error_message, open_image
from dalideg.data.listing import list_images
from dalideg.data.source import FileSource
from dalideg.data.split import Split
from dalideg.data.split_names import SPLIT_NAMES

_SPLIT_PREFIX = rf"(?:({'|'.join(SPLIT_NAMES)})[ _-]?)?"  # as in val_masks
_IMAGE_DIRECTORY = re.compile(rf"{_SPLIT_PREFIX}(?:images?|imgs?|img_dir|leftimg8bit)", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(
    rf"{_SPLIT_PREFIX}(?:masks?|annot|annotations?|labels?|ann_dir|gt|gtfine|ground[ _-]?truth)",
    re.IGNORECASE,
)
_MASK_FILE = re.compile(r"[_-](mask|label|seg|gt)\.\w+$", re.IGNORECASE)
_MASK_WORD = re.compile(r"mask|label|annot|seg|truth|trimap|(?<![a-z])gt", re.IGNORECASE)
_NAME_SUFFIX = re.compile(r"[_-](mask|label|seg|gt|leftImg8bit|gtFine_labelTrainIds)$", re.IGNORECASE)
_OTHER_CITYSCAPES_FILE = re.compile(r"_gtFine_(color|instanceIds|labelIds)\.png$")


class MaskedFiles(FileSource):
    """Image files whose targets are the mask files at the same indices."""

    has_custom_targets = True

    def __init__(self, root: Path, names: list[str], mask_paths: list[str]) -> None:
        super().__init__(root, names)
        self.mask_paths = mask_paths
        self._masks = FileSource("", mask_paths)

    def prefetch(self, indices: np.ndarray) -> None:
        super().prefetch(indices)
        self._masks.prefetch(indices)

    def target(self, index: int) -> np.ndarray:
        path = self.mask_paths[index]
        try:
            mask = open_image(io.BytesIO(self._masks.read(index)))
            values = np.asarray(ImageOps.exif_transpose(mask))
        except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all of these
            raise InputError(f"bad mask {path}: {get_error_message(error)}") from error
        if mask.format == "JPEG":
            raise InputError(
                f"the mask {path} is a JPEG file, whose compression alters class values; use PNG"
            )
        if values.ndim == 3:
            colors = values[..., :-1] if mask.mode.endswith("A") else values
            if (colors != colors[..., :1]).any():
                raise InputError(f"the mask {path} has colors; save class indices, as a gray or palette PNG")
            if np.ptp(values[..., -1]) and not np.ptp(colors):
                raise InputError(
                    f"the mask {path} varies only in its alpha channel; save class indices, as a gray PNG"
                )
            values = colors[..., 0]
        return values


def get_mask_location(split: Split, sample: int) -> str:
    if isinstance(split.source, MaskedFiles):
        return f"the mask {split.source.mask_paths[split.rows[sample]]}"
    return f"the mask of {split.location(sample)}"


def read_mask(split: Split, sample: int) -> np.ndarray:
    """Return the (H, W) integer mask of a file pair, or of a Dataset's item."""
    target: Any = split.source.target(int(split.rows[sample]))
    values = np.asarray(target)
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    if (
        values.ndim != 2
        or values.dtype.kind not in "biuf"
        or (values.dtype.kind == "f" and (values % 1).any())
    ):
        raise InputError(
            f"{get_mask_location(split, sample)} must be (H, W) class indices; "
            f"got {values.dtype} {values.shape}"
        )
    return values.astype(np.uint8 if values.dtype in (bool, np.uint8) else np.int32)


def _index_by_pair_key(
    root: Path, names: Iterable[str], directory_pattern: re.Pattern[str]
) -> dict[str, str]:
    """Map each path, without its extension and the words that mark an image or a mask, to the path."""
    names_by_key: dict[str, str] = {}
    for name in sorted(names):
        *directories, stem = os.path.splitext(name)[0].split("/")
        parts = [match[1] if (match := directory_pattern.fullmatch(part)) else part for part in directories]
        first = names_by_key.setdefault("/".join([*filter(None, parts), _NAME_SUFFIX.sub("", stem)]), name)
        if first != name:
            raise InputError(f"{root / first} and {name} are both the image, or both the mask, of one sample")
    return names_by_key


def check_no_unread_masks(root: Path) -> None:
    """Raise InputError if only some images are named like masks, and so would be scored as photos."""
    names = list_images(root)[0]
    mask_names = [
        name for name in names if _MASK_WORD.search(name) and not name.lower().endswith((".jpg", ".jpeg"))
    ]
    if 0 < len(mask_names) < len(names):
        raise InputError(
            f"{root / min(mask_names)} may be a mask; pass the directories of images and of masks as --data "
            "and --labels, or add --ignore_labels to score every file against its clean prediction"
        )


def find_masked_split(
    root: Path, mask_root: Path | None, split_name: str | None, bad_files: BadFiles
) -> Split | None:
    """Pair the images and masks of one split by name. Return None if there is no directory of masks."""
    if not root.is_dir() or (mask_root and not mask_root.is_dir()):
        if mask_root:
            raise InputError(
                f"--data and --labels must be directories of images and of masks; got {root} and {mask_root}"
            )
        return None
    names = list_images(root)[0]
    if mask_root:
        mask_names = list_images(mask_root)[0]
        names = [name for name in names if not (root / name).is_relative_to(mask_root)]
    else:
        mask_names = [name for name in names if any(map(_MASK_DIRECTORY.fullmatch, name.split("/")[:-1]))]
        mask_names = mask_names or list(filter(_MASK_FILE.search, names))
        names = sorted(set(names) - set(mask_names))
        if not mask_names:
            return None
    mask_root = mask_root or root
    images = _index_by_pair_key(root, names, _IMAGE_DIRECTORY)
    mask_names = [name for name in mask_names if not _OTHER_CITYSCAPES_FILE.search(name)]
    masks = _index_by_pair_key(mask_root, mask_names, _MASK_DIRECTORY)
    splits = assign_split_names(images | masks)
    paired_keys = [key for key in images if key in masks]
    if not paired_keys:
        raise InputError(f"no image in {root} has a mask of the same name in {mask_root}")
    selected = select_split_name(root, dict.fromkeys(splits[key] for key in paired_keys), split_name)
    for key in sorted(images.keys() ^ masks.keys()):
        if splits[key] == selected and key in images:
            bad_files.record(str(root / images[key]), "it has no mask of the same name")
        elif splits[key] == selected:
            bad_files.record(str(mask_root / masks[key]), "it is a mask with no image of the same name")
    keys = [key for key in paired_keys if splits[key] == selected]
    source = MaskedFiles(root, [images[key] for key in keys], [str(mask_root / masks[key]) for key in keys])
    return Split.from_source(selected, source)
