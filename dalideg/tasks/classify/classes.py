"""Match a dataset's classes to a model's output indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dalideg.base.errors import InputError, check_name
from dalideg.data.dataset import is_numbered
from dalideg.data.readers.csv_table import normalize_cell_label, read_csv_table
from dalideg.data.split import Split
from dalideg.models.metadata import ModelMetadata

_SYNSET_PATTERN = re.compile(r"n\d{8}(?![0-9])", re.IGNORECASE)
_CLASS_MAP_COLUMNS = {
    "class": ("class", "folder", "name", "classname", "label"),
    "output": ("output", "index", "synset", "target"),
}


def read_class_map(path: Path) -> dict[str, str]:
    """Read a CSV that maps each class name to an output index, synset or name."""
    outputs: dict[str, str] = {}
    for line, record in read_csv_table(path, _CLASS_MAP_COLUMNS):
        name = unicodedata.normalize("NFC", normalize_cell_label(record["class"][0].text))
        output = normalize_cell_label(record["output"][0].text)
        if outputs.setdefault(name, output) != output:
            raise InputError(f"{path}, line {line}: {name!r} already has the output {outputs[name]!r}")
    return outputs


def get_imagenet_synsets(output_count: int) -> list[str] | None:
    """Return the synsets of timm's ImageNet subset with `output_count` classes, or None."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": output_count})
    return ImageNetInfo(subset).label_names() if subset else None


def convert_to_synsets(names: Sequence[str]) -> tuple[str, ...]:
    """Return ImageNet's synsets if `names` are its 1,000 classes in order, and otherwise `names`."""
    if len(names) == 1001:  # TensorFlow's models have a background class first
        return names[0], *convert_to_synsets(names[1:])
    if len(names) != 1000:
        return tuple(names)
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    pairs = zip(names, info.label_descriptions(), strict=True)
    match_count = sum(
        name.partition(",")[0].replace("_", " ").lower() == description.partition(",")[0].lower()
        for name, description in pairs
    )
    return tuple(info.label_names() if match_count > 950 else names)


def _list_aliases(name: str) -> list[str]:
    """Return a class name without case or underscores, then each synonym in it, or a synset's words."""
    if _SYNSET_PATTERN.match(name):
        with suppress(KeyError):
            return [
                name[:9].lower(),
                *_list_aliases(_get_imagenet_info().label_name_to_description(name[:9].lower(), True)),
            ]
    text = " ".join(name.replace("_", " ").casefold().split())
    return [text, *(synonym.strip() for synonym in text.split(","))]


@cache
def _get_imagenet_info() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo("imagenet-22k")


def _match_by_alias(names: Sequence[str], output_names: Sequence[str]) -> dict[str, int]:
    """Return the output of each name whose most specific matching alias belongs to one output alone."""
    outputs_by_alias = defaultdict(set)
    for output, output_name in enumerate(output_names):
        for alias in _list_aliases(output_name):
            outputs_by_alias[alias].add(output)
    has_synsets = any(map(_SYNSET_PATTERN.match, output_names))
    matches = {}
    for name in names:
        aliases = _list_aliases(name)[: 1 if has_synsets and _SYNSET_PATTERN.match(name) else None]
        outputs = next((outputs_by_alias[alias] for alias in aliases if alias in outputs_by_alias), set())
        if len(outputs) == 1:
            matches[name] = min(outputs)
    return matches


def get_output_class_names(metadata: ModelMetadata) -> tuple[str, ...]:
    """Return the class name of each model output, or () if they are unknown."""
    output_count = metadata.num_classes
    return tuple(metadata.label_names or (output_count and get_imagenet_synsets(output_count)) or ())


def find_class_indices(splits: Sequence[Split], output_names: Sequence[str]) -> np.ndarray | None:
    """Return each class's index in `output_names`, by name or synset, or None if a used class is absent."""
    index_by_name = {name: index for index, name in enumerate(output_names)}
    names = [
        name[:9].lower() if name not in index_by_name and _SYNSET_PATTERN.match(name) else name
        for name in splits[0].classes
    ]
    indices = np.array([index_by_name.get(name, -1) for name in names])
    return indices if all((indices[split.labels] >= 0).all() for split in splits) else None


def _get_text_order_indices(split: Split, output_count: int) -> np.ndarray:
    """Return each numbered class's output index if directories sort as text, as in ImageFolder."""
    directories = split.class_directories
    if len(directories) < output_count and all(name == str(int(name)) for name in directories):
        directories = tuple(sorted(map(str, range(output_count))))  # a subset of the model's classes
    indices = np.arange(len(split.classes))
    for index, name in enumerate(directories):
        if int(name) < len(indices):
            indices[int(name)] = index
    return indices


def _resolve_numbered_class_order(
    split: Split, output_count: int, class_order: str | None
) -> np.ndarray | None:
    """Return the text-order output indices, or None if the class numbers are the output indices."""
    text_order_indices = _get_text_order_indices(split, output_count)
    present_labels = np.unique(split.labels)
    if (
        class_order == "numeric"
        or (text_order_indices[present_labels] == present_labels).all()
        or len(present_labels) > output_count
    ):
        return None
    if class_order is None:
        label = present_labels[text_order_indices[present_labels] != present_labels][0]
        raise InputError(
            f"class directory {label} is output {label} in numeric order, "
            f"but output {text_order_indices[label]} in text order, which torchvision's ImageFolder uses; "
            "set class_order numeric or text"
        )
    return text_order_indices


def match_classes_to_outputs(
    split: Split,
    output_count: int,
    output_names: Sequence[str] | None,
    class_map: Mapping[str, str | int] | None,
    is_pretrained: bool,
    class_order: str | None = None,
) -> tuple[np.ndarray, bool]:
    """Return each class's output index, and whether the mapping is only assumed from their order.

    `is_pretrained` means that the model has published weights, so its classes need not be the dataset's.
    """
    present_labels = np.unique(split.labels)
    names = split.classes
    if class_map is None and tuple(output_names or ()) != names:
        names = convert_to_synsets(names)
    elif class_map is None and len(names) <= output_count:  # also where two classes share a name
        return np.arange(len(names)), False
    check_name("class_order", class_order or "numeric", ("numeric", "text"))
    is_order_ambiguous = (
        output_names is None and class_map is None and split.class_directories and is_numbered(names)
    )
    if is_order_ambiguous and (class_order or not is_pretrained):
        indices = _resolve_numbered_class_order(split, output_count, class_order)
        if indices is not None:
            return indices, True
    elif class_order:
        raise InputError(
            "class_order applies only to numbered class directories and a model without class names"
        )
    if class_map is not None:
        if unmapped := [names[label] for label in present_labels if names[label] not in class_map]:
            raise InputError(
                f"the class_map lacks {len(unmapped)} of the data's classes, such as {unmapped[0]!r}"
            )
        names = tuple(str(class_map.get(name, "")) for name in names)
    synsets = [_SYNSET_PATTERN.match(names[label]) for label in present_labels]
    if all(synsets) and not {names[label] for label in present_labels} <= set(output_names or ()):
        output_names = (
            convert_to_synsets(output_names) if output_names else get_imagenet_synsets(output_count)
        )
        names = tuple(name[:9].lower() for name in names) if output_names else names
    names_are_indices = class_map is not None or is_numbered(names)
    if output_names is None and is_pretrained and not names_are_indices and not split.is_flat_directory:
        imagenet_names = get_imagenet_synsets(output_count) or ()
        if {names[label] for label in present_labels} <= _match_by_alias(names, imagenet_names).keys():
            output_names = imagenet_names
    if output_names is None and not names_are_indices:
        if is_pretrained or output_count != len(names):
            raise InputError(
                f"the data's {len(names)} class names, such as {names[present_labels[0]]!r}, "
                f"cannot be matched to the model's {output_count} outputs; "
                "set a class_map, or in Python pass classes"
            )
        return np.arange(len(names)), True
    if (
        is_pretrained
        and class_map is None
        and names_are_indices
        and present_labels[0] <= 1
        and np.ptp(present_labels) + 1 == len(present_labels) < output_count
    ):
        raise InputError(
            f"the data's classes are numbered {present_labels[0]} to {present_labels[-1]}, "
            f"which need not be the first of the model's {output_count} outputs; set a class_map"
        )
    index_by_name = {name: index for index, name in enumerate((output_names or ())[:output_count])}
    if ambiguous_names := [
        names[label] for label in present_labels if list(output_names or ()).count(names[label]) > 1
    ]:
        raise InputError(
            f"the model has two outputs called {ambiguous_names[0]!r}; set a class_map with output indices"
        )
    matches_by_index = names_are_indices and not any(name.isdecimal() for name in index_by_name)
    if matches_by_index:
        index_by_name |= {str(index): index for index in range(len(output_names or ()) or output_count)}
    elif (
        not split.is_flat_directory and not {names[label] for label in present_labels} <= index_by_name.keys()
    ):
        index_by_name = _match_by_alias(names, (output_names or ())[:output_count]) | index_by_name
    if unknown := [names[label] for label in present_labels if names[label] not in index_by_name]:
        suffix = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
        raise InputError(
            f"the {split.name} split has labels beyond the model's "
            f"{len(output_names or ()) or output_count} classes: {', '.join(map(repr, unknown[:5]))}{suffix}"
        )
    return np.array([index_by_name.get(name, -1) for name in names]), matches_by_index and class_map is None
