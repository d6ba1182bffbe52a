"""Index restoration data: clean images, or pairs in the layouts of DIV2K, RealSR and Zurich RAW."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dalideg.base.data_options import split_options
from dalideg.base.errors import InputError
from dalideg.data.dataset import Dataset
from dalideg.data.encoded_image import DecodeError
from dalideg.data.labels import from_named_samples
from dalideg.data.listing import list_images
from dalideg.data.readers import get_pattern_root, open_data, resolve_data_name, split_layout_prefix
from dalideg.data.remote import to_path
from dalideg.data.source import FileSource
from dalideg.data.split import Split
from dalideg.data.split_names import SPLIT_NAMES
from dalideg.degradations.resampling import downscale
from dalideg.tasks.restore.clean_images import check_no_degraded_copies, exclude_input_images, group_by_split
from dalideg.tasks.restore.images import read_image

DEFAULT_SCALE = 4


class Layout(NamedTuple):
    """Patterns for the paths of targets and inputs. A pair shares its named groups; SCALE is the scale."""

    name: str
    target: str
    input: str


_DIV2K = r"(?P<root>(.*/)?)DIV2K_(?P<split>train|valid|test)_"
_REALSR = r"(?P<root>(.*/)?)(?P<split>train|test)/"
LAYOUTS = (
    Layout(
        "DIV2K", _DIV2K + r"HR/(?P<key>[^/]+)\.\w+", _DIV2K + r"LR_bicubic/XSCALE/(?P<key>[^/]+)xSCALE\.\w+"
    ),
    Layout(
        "RealSR", _REALSR + r"SCALE/(?P<key>[^/]+)_HR\.\w+", _REALSR + r"SCALE/(?P<key>[^/]+)_LRSCALE\.\w+"
    ),
    Layout("Zurich RAW", _REALSR + r"canon/(?P<key>[^/]+)\.\w+", _REALSR + r"huawei_raw/(?P<key>[^/]+)\.\w+"),
)


class Pair(NamedTuple):
    input: np.ndarray  # uint8 (H, W, 3), or a mosaic as uint16 (H, W, 1) of the target's size
    target: np.ndarray


@dataclass(frozen=True)
class Pairs:
    dataset: Dataset  # of the targets
    layout: str | None  # None for clean images, whose inputs are synthesized
    scale: int  # the ratio of a target's size to the model's input size
    inputs: Mapping[str, str]  # input paths by target path, relative to the data directory
    defers_downscale: bool = False  # inputs have the target's size until the engine degrades them

    @property
    def is_raw(self) -> bool:
        return self.layout == "Zurich RAW"

    def with_deferred_downscale(self) -> "Pairs":
        """Return only the targets, for a degradation chain that downscales them itself."""
        return Pairs(self.dataset, None, self.scale, {}, defers_downscale=True)

    def get_input_split(self, split: Split) -> Split:
        files = FileSource(self.dataset.name, [self.inputs[key] for key in split.keys()])  # noqa: SIM118
        return Split.from_source(split.name, files, split.labels, split.classes)

    def fingerprint(self, split: Split, quick: bool = False) -> str:
        return split.fingerprint(quick) + (
            self.get_input_split(split).fingerprint(quick) if self.layout else ""
        )

    def load(self, split: Split, sample: int, raw_white: int) -> Pair:
        """Load one pair, cropping the target to a multiple of the scale. Raise DecodeError for a bad file."""
        row = int(split.rows[sample])
        target = read_image(split.source, row)
        height, width = (side // self.scale for side in target.shape[:2])
        path = split.location(sample)
        if not (height and width):
            raise DecodeError(f"it is smaller than the scale, {self.scale}", path)
        cropped = np.ascontiguousarray(target[: height * self.scale, : width * self.scale])
        if self.layout is None:
            return Pair(
                cropped if self.scale == 1 or self.defers_downscale else downscale(cropped, self.scale),
                cropped,
            )
        input_file = FileSource(self.dataset.name, [self.inputs[split.source.key(row)]])
        input_image = read_image(input_file, 0, raw_white if self.is_raw else None)
        expected_size = target.shape[:2] if self.is_raw else (height, width)
        if input_image.shape[:2] != expected_size:
            raise DecodeError(
                f"it is {input_image.shape[1]} x {input_image.shape[0]}, and should be {expected_size[1]} "
                f"x {expected_size[0]} to match {path}",
                input_file.location(0),
            )
        return Pair(
            input_image[: cropped.shape[0], : cropped.shape[1]].copy() if self.is_raw else input_image,
            cropped,
        )


def _match_paths(pattern: str, scale: object, names: Sequence[str]) -> dict[tuple[str, ...], str]:
    compiled = re.compile(pattern.replace("SCALE", str(scale)), re.IGNORECASE)
    paths_by_key = dict[tuple[str, ...], str]()
    for name in names:
        if match := compiled.fullmatch(name):
            key = match["split"].lower(), match["root"], match["key"]
            if key in paths_by_key and isinstance(scale, int):
                raise InputError(
                    f"{paths_by_key[key]} and {name} are both the input, or both the target, of a pair"
                )
            paths_by_key[key] = name
    return paths_by_key


def _index_layout(root: Path, layout: Layout, names: Sequence[str], scale: int) -> Pairs:
    targets, inputs = (_match_paths(pattern, scale, names) for pattern in layout[1:])
    if not inputs:
        raise InputError(f"{root} has the layout of {layout.name}, but no inputs for scale {scale}")
    if unmatched := sorted((targets | inputs)[key] for key in targets.keys() ^ inputs.keys()):
        raise InputError(
            f"{len(unmatched)} images in {root} have no matching input or target: {', '.join(unmatched[:5])}"
        )
    splits: dict[str, list[str]] = {}
    for key, name in targets.items():
        splits.setdefault(SPLIT_NAMES[key[0]], []).append(name)
    pairs = Pairs(
        _index_unlabeled(root, splits), layout.name, scale, {targets[key]: inputs[key] for key in targets}
    )
    if layout.name == "RealSR":  # its inputs have their targets' size, except in version 3
        first = FileSource(str(root), list(min(pairs.inputs.items())))
        if read_image(first, 0).shape == read_image(first, 1).shape:
            return replace(pairs, scale=1)
    return replace(pairs, scale=2) if pairs.is_raw else pairs


def _index_unlabeled(root: Path, splits: Mapping[str, list[str]]) -> Dataset:
    return from_named_samples(
        str(root),
        {split: (FileSource(root, names), ["image"] * len(names)) for split, names in splits.items()},
    )


def open_pairs(
    data: Any,
    data_root: str | os.PathLike[str] | None,
    scale: int | None,
    downscaled: bool,
    synthesizes_inputs: bool = True,
) -> Pairs:
    """Index `data` for restoration. For clean images, the scale is 1 unless `downscaled`.

    `synthesizes_inputs` means that a degradation was named, so input-like files in an unknown layout are
    skipped instead of refused.
    """
    synthetic_scale = (scale or DEFAULT_SCALE) if downscaled else 1
    name, options = (
        split_options(resolve_data_name(data)) if isinstance(data, str | os.PathLike) else ("", {})
    )
    if "intensity_window" in options:
        raise InputError(
            "--intensity_window is not supported with --task restore; convert the images to 8 bits"
        )
    prefix, name = split_layout_prefix(name)
    if "inputs" in options:
        return _index_directory_pair(to_path(name), to_path(options["inputs"]), scale)
    if prefix == "clean":
        return Pairs(_index_clean_pattern(to_path(name)), None, synthetic_scale, {})
    root = to_path(name)
    if prefix or options or not (root.is_absolute() and root.is_dir()):
        return Pairs(open_data(data, data_root), None, synthetic_scale, {})
    names, other_files = list_images(root)
    if not names and other_files:
        return Pairs(open_data(data, data_root), None, synthetic_scale, {})  # perhaps shards
    for layout in LAYOUTS:
        if _match_paths(layout.input, r"\d+", names):
            if scale != 1:
                return _index_layout(root, layout, names, scale or DEFAULT_SCALE)
            targets = list(_match_paths(layout.target, r"\d+", names).values())
            return Pairs(_index_unlabeled(root, group_by_split(root, targets)), None, synthetic_scale, {})
    splits = group_by_split(root, exclude_input_images(root, names, synthesizes_inputs))
    for split_names in splits.values():
        check_no_degraded_copies(root, split_names)
    return Pairs(_index_unlabeled(root, splits), None, synthetic_scale, {})


def _list_images_by_stem(root: Path) -> dict[str, str]:
    """Map each image's path, without extension or scale suffix (0001x4.png), to its file name."""
    paths_by_key: dict[str, str] = {}
    for name in sorted(list_images(root)[0]):
        first = paths_by_key.setdefault(re.sub(r"(?<=\d)[xX]\d$", "", os.path.splitext(name)[0]), name)
        if first != name:
            raise InputError(f"{root / first} and {name} are both the input, or both the target, of a pair")
    return paths_by_key


def _index_directory_pair(root: Path, inputs_root: Path, scale: int | None) -> Pairs:
    """Match targets and inputs in two directories by name. The first pair determines the scale."""
    targets, inputs = _list_images_by_stem(root), _list_images_by_stem(inputs_root)
    unmatched = sorted(
        str(root / targets[key] if key in targets else inputs_root / inputs[key])
        for key in targets.keys() ^ inputs.keys()
    )
    if unmatched:
        raise InputError(
            f"{len(unmatched)} images have no input or target of the same name: {', '.join(unmatched[:5])}"
        )
    dataset = _index_unlabeled(root, group_by_split(root, list(targets.values())))
    paths = {targets[key]: str(inputs_root / inputs[key]) for key in targets}
    first = FileSource(root, list(min(paths.items())))
    actual_scale = max(len(read_image(first, 0)) // len(read_image(first, 1)), 1)
    if scale not in (None, actual_scale):
        raise InputError(
            f"{first.location(0)} is {actual_scale} times as large as its input, and the scale is {scale}"
        )
    return Pairs(dataset, "named", actual_scale, paths)


def _index_clean_pattern(pattern: Path) -> Dataset:
    """Index a directory or a glob pattern as clean images."""
    root = get_pattern_root(pattern)
    names = list_images(root)[0]
    if root != pattern:
        matched = {path.relative_to(root) for path in root.glob(str(pattern.relative_to(root)))}
        names = [name for name in names if matched & {Path(name), *Path(name).parents}]
    return _index_unlabeled(root, group_by_split(root, names))
