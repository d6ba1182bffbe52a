"""Index multi-label data, from a table or from the classes of each image's boxes."""

import hashlib
import os
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dalideg.base.data_options import split_options
from dalideg.base.errors import InputError
from dalideg.data.annotations.boxes import BoxAnnotations
from dalideg.data.annotations.detection import find_box_splits
from dalideg.data.annotations.label_tables import TABLE_SUFFIXES, LabelTable, read_label_table
from dalideg.data.annotations.paths import check_no_other_options, locate_images, parse_data_paths
from dalideg.data.dataset import MAX_CLASS_INDEX, Dataset, make_numbered_classes
from dalideg.data.readers import open_data
from dalideg.data.source import FileSource
from dalideg.data.split import Split


class MultiLabelFiles(FileSource):
    """Image files whose targets are the rows of a boolean (images, classes) matrix."""

    has_custom_targets = True

    def __init__(self, root: str | os.PathLike[str], names: list[str], label_matrix: np.ndarray) -> None:
        super().__init__(root, names)
        self.label_matrix = label_matrix

    def target(self, index: int) -> np.ndarray:
        return self.label_matrix[index]


def read_label_matrix(split: Split) -> np.ndarray | None:
    """Return the boolean (samples, classes) targets of `split`, or None if it has no labels."""
    if isinstance(split.source, MultiLabelFiles):
        return split.source.label_matrix[split.rows]
    if not split.source.has_custom_targets:
        has_classes = split.has_labels and not split.is_flat_directory
        return split.labels[:, None] == np.arange(len(split.classes)) if has_classes else None
    targets: list[np.ndarray] = []
    for sample, row in enumerate(split.rows.tolist()):
        target = split.source.target(row)
        targets.append(
            np.asarray(target.get("labels", target.get("label")) if isinstance(target, Mapping) else target)
        )
        if (
            targets[-1].ndim != 1
            or targets[-1].shape != targets[0].shape
            or not np.isin(targets[-1], (0, 1)).all()
        ):
            raise InputError(
                f"the target of {split.location(sample)} must have a 0 or 1 per class; got {target!r:.60}"
            )
    return np.array(targets, bool)


def hash_label_sets(split: Split) -> str:
    label_matrix = read_label_matrix(split)
    content = b"" if label_matrix is None else ascii(split.classes).encode() + label_matrix.tobytes()
    return hashlib.sha256(content).hexdigest()[:16]


def _create_split(name: str, source: MultiLabelFiles, rows: np.ndarray, classes: tuple[str, ...]) -> Split:
    return Split(name, source, rows, np.zeros(len(rows), np.int64), classes)


def _list_classes(table: LabelTable) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for origin, names in zip(table.origins, table.label_sets, strict=True):
        for name in names:
            if (spelling := spellings.setdefault(name.casefold(), name)) != name:
                raise InputError(f"{origin}: labels {spelling!r} and {name!r} differ only in case")
    if not spellings:
        raise InputError(f"{table.origins[0].rpartition(', ')[0]} gives no image a label")
    if all(
        name.isdecimal() and name == str(int(name)) and int(name) <= MAX_CLASS_INDEX for name in spellings
    ):
        return make_numbered_classes(max(map(int, spellings)) + 1)
    return tuple(sorted(spellings.values()))


def _index_table(path: Path, root: Path, table: LabelTable) -> Dataset:
    """Return the table's splits, sorted by path. The rows of one image are merged."""
    table = table._replace(
        label_sets=[[unicodedata.normalize("NFC", name) for name in names] for names in table.label_sets]
    )
    classes = tuple(unicodedata.normalize("NFC", name) for name in table.classes or _list_classes(table))
    root, paths = locate_images([root], table.paths, table.origins.__getitem__)
    names, rows = np.unique(paths, return_inverse=True)
    label_matrix = np.zeros((len(names), len(classes)), bool)
    class_indices = {name: index for index, name in enumerate(classes)}
    split_by_row: dict[int, str] = {}
    for origin, row, split, labels in zip(
        table.origins, rows.tolist(), table.splits, table.label_sets, strict=True
    ):
        if table.classes and row in split_by_row:
            raise InputError(f"{origin}: {names[row]} is already listed")
        if split_by_row.setdefault(row, split) != split:
            raise InputError(f"{origin}: {names[row]} is already in the {split_by_row[row]} split")
        label_matrix[row, [class_indices[label] for label in labels]] = True
    source = MultiLabelFiles(root, names.tolist(), label_matrix)
    row_splits = np.array([split_by_row[row] for row in range(len(names))])
    return Dataset(
        str(path),
        {
            name: _create_split(name, source, np.flatnonzero(row_splits == name), classes)
            for name in dict.fromkeys(table.splits)
        },
    )


def _index_boxes(path: Path, annotations: Mapping[str, BoxAnnotations]) -> Dataset:
    """Label each image with the classes of its objects."""
    classes = tuple(dict.fromkeys(name for boxes in annotations.values() for name in boxes.split.classes))
    splits = {}
    for name, boxes in annotations.items():
        if name == "test" and "val" in annotations and not len(boxes.objects):  # its labels are withheld
            continue
        files = boxes.split.source
        assert isinstance(files, FileSource)
        class_indices = np.array([classes.index(class_name) for class_name in boxes.split.classes])
        label_matrix = np.zeros((len(files), len(classes)), bool)
        label_matrix[boxes.objects["sample"], class_indices[boxes.objects["label"]]] = True
        splits[name] = _create_split(
            name, MultiLabelFiles(files.root, files.names, label_matrix), boxes.split.rows, classes
        )
    return Dataset(str(path), splits)


def _index_multi_hot_items(dataset: Dataset) -> Dataset:
    """Give numbered classes to a Dataset whose targets are multi-hot vectors."""
    first_split = next(iter(dataset.splits.values()))
    if not first_split.source.has_custom_targets:
        return dataset
    class_count = np.asarray(read_label_matrix(first_split.take("", np.arange(1)))).size
    return dataset.replace_split_fields(has_labels=True, classes=make_numbered_classes(class_count))


def open_label_sets(data: Any, data_root: Any = None) -> Dataset:
    """Index `data` for the multi-label task. `read_label_matrix` returns the targets of its splits."""
    if isinstance(data, tuple) and len(data) == 2 and getattr(data[1], "ndim", 0) == 2:
        data = list(zip(*data, strict=True))
    if (paths := parse_data_paths(data)) is None:
        return _index_multi_hot_items(open_data(data, data_root))
    path, labels = paths
    tables = [labels or path] if labels or path.is_file() else sorted(path.glob("metadata.*"))
    if len(tables) == 1 and tables[0].suffix.lower() in TABLE_SUFFIXES:
        check_no_other_options(data, "path_column", "label_column")
        table = read_label_table(tables[0], split_options(data)[1])
        return _index_table(tables[0], path if path.is_dir() else path.parent, table)
    if readers := find_box_splits(path, labels):
        check_no_other_options(data)
        return _index_boxes(path, {name: read() for name, read in readers.items()})
    return open_data(data, data_root)


def reorder_classes(split: Split, class_indices: np.ndarray, classes: tuple[str, ...]) -> Split:
    """Return `split` with the targets of its class i in column `class_indices[i]` of `classes`."""
    files = split.source
    assert isinstance(files, MultiLabelFiles)
    label_matrix = np.zeros((len(files), len(classes)), bool)
    label_matrix[:, class_indices] = files.label_matrix
    return replace(split, source=MultiLabelFiles(files.root, files.names, label_matrix), classes=classes)
