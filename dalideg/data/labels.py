"""Interpret labels, missing values and split columns, by one rule for every format."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from dalideg.base.errors import InputError
from dalideg.data.dataset import MAX_CLASS_INDEX, Dataset, make_numbered_classes
from dalideg.data.source import Source
from dalideg.data.split import Split
from dalideg.data.split_names import SPLIT_NAMES

logger = logging.getLogger("dalideg")

_MISSING_LABELS = {"", "-1", "null", "nan", "n/a", "#n/a", "<na>"}
_MISSING_AMONG_NUMBERS = {"none", "na", "?", "-"}  # these can also be class names
_NEGATIONS = {"no", "not", "non"}
_SPLIT_VALUES = SPLIT_NAMES | {"false": "train", "true": "val"}  # the last two are for an is_valid column
_FLOAT_INTEGER = re.compile(r"(-?\d+)\.0{1,2}")
_LABEL_TOKEN = re.compile(r"""[^\s,;|\[\]'"]+""")


class Records(NamedTuple):
    """The raw labels and split values that a reader read for one source."""

    source: Source
    labels: Sequence[Any]
    split_values: Sequence[Any] | None = None  # the cells of a split column
    get_origin: Callable[[int], str] | None = None  # where a row is written, if not at the image's location

    def locate(self, row: int) -> str:
        return (self.get_origin or self.source.location)(row)


def from_named_samples(
    name: str, splits: Mapping[str, tuple[Source, Sequence[str]]], are_directories: bool = False
) -> Dataset:
    """Build a dataset from sources and the class name of each sample. Samples are sorted by key.

    Args:
        name: The dataset's name in messages.
        splits: A source and its class names for each of `train`, `val` and `test`, or for `all`.
        are_directories: Whether the names are those of directories, which are never missing values.

    Returns:
        The dataset, for a reader to return.
    """
    records = {split: Records(*value) for split, value in splits.items()}
    return index_records(name, records, sort_by_key=True, are_directories=are_directories)


def index_records(
    name: str,
    records_by_split: Mapping[str, Records],
    class_names: Sequence[str] | None = None,
    sort_by_key: bool = False,
    are_directories: bool = False,
) -> Dataset:
    """Turn a reader's records into splits with class indices.

    Numeric labels index `class_names`, if it is set. A split without any label is left out, unless
    no split has one.
    """
    rows_by_split = _assign_splits(name, records_by_split)
    spellings: dict[str, str] = {}
    normalized = {
        split: list(records.labels) if are_directories else _normalize_labels(records, rows, spellings)
        for split, (records, rows) in rows_by_split.items()
    }
    names = {key for key in spellings if not key.isdecimal()}
    if len(names) < len(spellings) and names <= _MISSING_AMONG_NUMBERS:
        missing = {spellings[key] for key in names}
        normalized = {
            split: [None if label in missing else label for label in labels]
            for split, labels in normalized.items()
        }
    labels_by_split = {}
    for split, (records, rows) in rows_by_split.items():
        labels = normalized[split]
        if any(labels):
            if not all(labels):
                row = rows[labels.index(None)]
                raise InputError(
                    f"{records.locate(row)}: the label is empty or a missing value ({records.labels[row]!r}),"
                    " but other images have labels; label it or remove it"
                )
            labels_by_split[split] = labels
    distinct_labels = {label for labels in labels_by_split.values() for label in labels}
    if not are_directories:
        _check_single_label(name, distinct_labels)
    classes, class_indices = _index_classes(name, distinct_labels, class_names)

    splits = {}
    for split, (records, rows) in rows_by_split.items():
        if split in labels_by_split:
            indices = np.array([class_indices[label] for label in labels_by_split[split]], np.int64)
            splits[split] = Split(split, records.source, rows, indices, classes)
        elif labels_by_split:
            logger.warning("Left out the %s split of %s, which has no labels.", split, name)
            continue
        else:
            splits[split] = Split.from_source(split, records.source).take(split, rows)
        if are_directories:
            splits[split] = replace(splits[split], class_directories=tuple(sorted(distinct_labels)))
        if sort_by_key:
            order = sorted(range(len(rows)), key=splits[split].keys().__getitem__)
            splits[split] = splits[split].take(split, np.array(order))
    return Dataset(name, splits)


def parse_split_value(value: Any) -> str | None:
    """Return the split that a cell names, or None if it names none."""
    return _SPLIT_VALUES.get(str(value).strip().lower())


def _assign_splits(
    name: str, records_by_split: Mapping[str, Records]
) -> dict[str, tuple[Records, np.ndarray]]:
    """Return each split's rows. A split column divides a single source, and must agree with several."""
    rows_by_split = {}
    for split, records in records_by_split.items():
        if not len(records.source):
            raise InputError(
                f"{name} has no images" if split == "all" else f"the {split} split of {name} is empty"
            )
        if records.split_values is None:
            rows_by_split[split] = records, np.arange(len(records.source))
            continue
        parsed = list(map(parse_split_value, records.split_values))
        for row, value in enumerate(parsed):
            if value is None or (len(records_by_split) > 1 and value != split):
                expected = "train, val or test" if value is None else f"{split}, as in its file's name"
                raise InputError(
                    f"{records.locate(row)}: the split must be {expected}, not {records.split_values[row]!r}"
                )
        for value in dict.fromkeys(parsed):
            rows_by_split[str(value)] = records, np.flatnonzero(np.array(parsed) == value)
    return rows_by_split


def _normalize_labels(records: Records, rows: np.ndarray, spellings: dict[str, str]) -> list[Any]:
    """Return each row's label as text, or None if it is missing. Add the labels to `spellings`."""
    labels: list[str | None] = []
    for row in rows.tolist():
        value = records.labels[row]
        text = _format_label(value)
        if text is not None and text.lower() in _MISSING_LABELS:
            labels.append(None)
            continue
        if text is None or (text[0] == "-" and text[1:].isdecimal()):
            cause = "; for multi-label data, add --task multilabel" if isinstance(value, list | tuple) else ""
            raise InputError(
                f"{records.locate(row)} has the label {value!r:.40}, not a class name or index{cause}"
            )
        if (spelling := spellings.setdefault(text.casefold(), text)) != text:
            raise InputError(f"{records.locate(row)}: labels {spelling!r} and {text!r} differ only in case")
        labels.append(text)
    return labels


def _format_label(value: Any) -> str | None:
    """Return a cell as text, which is empty for a null. Return None if the cell cannot be a label."""
    if isinstance(value, str):
        return match[1] if (match := _FLOAT_INTEGER.fullmatch(value.strip())) else value.strip()
    if isinstance(value, Integral):
        return str(int(value))
    if value is None or (isinstance(value, Real) and np.isnan(float(value))):
        return ""
    return str(int(float(value))) if isinstance(value, Real) and float(value).is_integer() else None


def _check_single_label(name: str, labels: Collection[str]) -> None:
    """Raise InputError for labels that combine a smaller vocabulary, such as cat, dog and `cat dog`."""
    tokens = {label: _LABEL_TOKEN.findall(label) for label in sorted(labels)}
    token_counts = Counter(token for label_tokens in tokens.values() for token in set(label_tokens))
    token_sets = set(map(frozenset, tokens.values()))
    items = {label: {item.strip() for item in label.split(",")} for label in labels}
    item_counts = Counter(item for label_items in items.values() for item in label_items)
    for label, label_tokens in tokens.items():
        # Compound names such as `ace of spades` also outnumber their words, but none extends another.
        extends_label = len(labels) > len(token_counts) and any(
            frozenset(label_tokens) - {token} in token_sets
            for token in label_tokens
            if token.lower() not in _NEGATIONS
        )
        is_comma_list = len(items[label]) > 1 and all(item_counts[item] > 1 for item in items[label])
        is_list = extends_label or is_comma_list or re.search(r"[;|]|^\[", label)
        if is_list and len(label_tokens) > 1 and any(token_counts[token] > 1 for token in label_tokens):
            raise InputError(
                f"{name} is multi-label: {label!r} lists several classes, and each image must have one. "
                f"Add --task multilabel, or if it is one class, write it as {'_'.join(label_tokens)}"
            )


def _index_classes(
    name: str, labels: Collection[str], class_names: Sequence[str] | None
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names, and each label's index among them."""
    if all(label.isdecimal() and len(label) < 10 and int(label) <= MAX_CLASS_INDEX for label in labels):
        indices = {label: int(label) for label in labels}
        spellings: dict[int, str] = {}
        for label, index in sorted(indices.items()):
            if spellings.setdefault(index, label) != label:
                raise InputError(
                    f"{name} has the labels {spellings[index]} and {label}, which may be one class or two; "
                    "spell them identically, or use class names"
                )
        class_count = max(indices.values(), default=-1) + 1
        if class_names and class_count > len(class_names):
            raise InputError(
                f"{name} has the label {class_count - 1}, not a class from 0 to {len(class_names) - 1}"
            )
        return tuple(class_names or make_numbered_classes(class_count)), indices
    composed = {label: unicodedata.normalize("NFC", label) for label in labels}  # macOS decomposes accents
    classes = tuple(sorted(set(composed.values())))
    class_indices = {class_name: index for index, class_name in enumerate(classes)}
    return classes, {label: class_indices[class_name] for label, class_name in composed.items()}
