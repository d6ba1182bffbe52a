"""Read a multi-label table: a column that lists each image's classes, or a 0 or 1 column for each class."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Mapping
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from dalideg.base.errors import InputError, check_name
from dalideg.data.annotations.paths import read_text_lines
from dalideg.data.labels import parse_split_value
from dalideg.data.readers.columns import COLUMN_NAMES, read_split_column, select_column
from dalideg.data.readers.csv_table import normalize_cell_label, normalize_header, read_csv_table
from dalideg.data.readers.manifest import parse_json_lines, read_parquet_rows

logger = logging.getLogger("dalideg")

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_LIST_COLUMNS = (*COLUMN_NAMES["label"], "classes", "categories", "tags")
_INDICATORS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MAX_TITLE_LINES = 50

Rows = dict[str, dict[str, Any]]  # each row's cells by column, keyed by where the row is written


class LabelTable(NamedTuple):
    origins: list[str]
    paths: list[str]
    splits: list[str]
    label_sets: list[list[str]]
    classes: list[str] | None  # in column order, if each class has a column


def _normalize_indicator(value: Any) -> str:
    return re.sub(r"([.,]0*)?(e[+-]?0+)?$", "", str(value).lower())


def _read_csv_rows(path: Path, path_headers: tuple[str, ...]) -> Rows:
    for line in islice(read_text_lines(path), _MAX_TITLE_LINES):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            headers = tuple(filter(None, map(normalize_header, cells)))
            if len(headers) > 1 and set(headers) & set(path_headers):
                return {
                    f"{path}, line {number}": {cell.header: cell.text for cell in record["label"]}
                    for number, record in read_csv_table(path, {"path": path_headers, "label": headers})
                }
    raise InputError(
        f"{path} needs a header row with a {path_headers[0]} column; --path_column names another"
    )


def _read_rows(path: Path, path_headers: tuple[str, ...]) -> Rows:
    if path.suffix.lower() == ".parquet":
        return read_parquet_rows(path)
    if path.suffix.lower() == ".jsonl":
        return parse_json_lines(path, read_text_lines(path))
    return _read_csv_rows(path, path_headers)


def _check_word_pairs(origins: list[str], label_sets: list[list[str]]) -> None:
    """Raise InputError if most cells of several words have two that occur only as a pair, as in one name."""
    word_counts = Counter(word for words in label_sets for word in words)
    pair_counts = Counter(pair for words in label_sets for pair in pairwise(words))
    inseparable_pairs = {
        (first, second)
        for (first, second), count in pair_counts.items()
        if word_counts[first] == word_counts[second] == count and not first.isdecimal()
    }
    phrases = dict.fromkeys(tuple(words) for words in label_sets if len(words) > 1)
    ambiguous = [words for words in phrases if not inseparable_pairs.isdisjoint(pairwise(words))]
    if 2 * len(ambiguous) > len(phrases):
        raise InputError(
            f"{origins[label_sets.index(list(ambiguous[0]))]}: {' '.join(ambiguous[0])!r} may be one class "
            "or several; separate the labels with |, or end one cell with | if no image has two"
        )


def _parse_lists(origins: list[str], cells: list[Any], has_row_per_label: bool) -> list[list[str]]:
    """Split each cell at the first of | ; , that the column contains, or else at spaces."""
    text = "".join(cell for cell in cells if isinstance(cell, str))
    default_separator = r"\n" if has_row_per_label else r"\s"
    separator = next((re.escape(sign) for sign in "|;," if sign in text), default_separator)

    def parse_cell(cell: Any) -> list[str]:
        if not isinstance(cell, str):
            return [] if cell is None else list(map(str, cell if isinstance(cell, list) else [cell]))
        if cell.startswith("[") and cell.endswith("]"):  # as Python prints a list
            quoted = re.findall(r"""(['"])(.*?)\1""", cell)
            if quoted:
                return [name for _, name in quoted]
            cell = cell[1:-1]
            if not re.search(r"[^\d\s.,]", cell):
                return cell.replace(",", " ").split()
        return [normalize_cell_label(name.strip()) for name in re.split(separator, cell) if name.strip()]

    label_sets = list(map(parse_cell, cells))
    is_multi_hot = len(set(map(len, label_sets))) == 1 and any(
        len(set(names)) < len(names) for names in label_sets
    )
    if is_multi_hot and all(
        _normalize_indicator(name) in _INDICATORS for names in label_sets for name in names
    ):
        return [
            [str(index) for index, name in enumerate(names) if _INDICATORS[_normalize_indicator(name)]]
            for names in label_sets
        ]
    if separator == r"\s" and all(isinstance(cell, str) and "[" not in cell for cell in cells if cell):
        _check_word_pairs(origins, label_sets)
    return label_sets


def _parse_indicator_columns(path: Path, rows: Rows, columns: list[str]) -> tuple[list[list[str]], list[str]]:
    """Return each row's classes, and the class columns. An absent class is 0, or else always -1 or empty."""
    texts = {
        column: [_normalize_indicator(row.get(column, "")) for row in rows.values()] for column in columns
    }
    indicators = {*_INDICATORS, "-1", ""}
    # A column of mostly indicators is a class, so that a mistyped cell is an error.
    classes = [
        column for column in columns if 2 * sum(text in indicators for text in texts[column]) > len(rows)
    ]
    if not classes:
        raise InputError(
            f"{path} needs a labels column, or a column of 0 and 1 for each class; --label_column names one"
        )
    if others := [column for column in columns if column not in classes]:
        logger.warning("Left out the columns of %s that are not 0 or 1: %s.", path, ", ".join(others))
    counts = Counter(text for column in classes for text in texts[column])
    has_zeros = any(counts[text] for text, is_present in _INDICATORS.items() if not is_present)
    meanings = _INDICATORS | ({} if has_zeros else {"-1" if counts["-1"] else "": False})
    for column in classes:
        for origin, text in zip(rows, texts[column], strict=True):
            if text not in meanings:
                raise InputError(f"{origin}: {column} must be 0 or 1, not {text!r:.40}")
    return [
        [column for column in classes if meanings[texts[column][index]]] for index in range(len(rows))
    ], classes


def read_label_table(path: Path, options: Mapping[str, str]) -> LabelTable:
    """Read a CSV, JSON Lines or Parquet table. `options` may name its path_column and label_column."""
    path_headers = (
        (normalize_header(options["path_column"]),) if "path_column" in options else COLUMN_NAMES["path"]
    )
    rows = _read_rows(path, path_headers)
    if not rows:
        raise InputError(f"{path} lists no images")
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    path_columns = [
        column for header in path_headers for column in columns if normalize_header(column) == header
    ]
    if not path_columns:
        check_name(f"column of {path}", path_headers[0], columns)
    paths = [row.get(path_columns[0]) for row in rows.values()]
    split_values = read_split_column(columns, lambda column: [row.get(column) for row in rows.values()])
    splits = list(map(parse_split_value, split_values)) if split_values else ["all"] * len(rows)
    for index, origin in enumerate(rows):
        if not isinstance(paths[index], str):
            raise InputError(f"{origin}: {path_columns[0]} must be a path, not {paths[index]!r:.40}")
        if split_values and splits[index] is None:
            raise InputError(f"{origin}: the split must be train, val or test, not {split_values[index]!r}")
    list_columns = [column for column in columns if normalize_header(column) in _LIST_COLUMNS]
    classes = None
    if label_column := select_column(path, "label_column", columns, list_columns, options):
        cells = [row.get(label_column) for row in rows.values()]
        has_row_per_label = len(set(paths)) < len(set(zip(paths, map(str, cells), strict=True)))
        label_sets = _parse_lists(list(rows), cells, has_row_per_label)
    else:
        reserved = (*path_headers, *COLUMN_NAMES["split"] * bool(split_values))
        label_sets, classes = _parse_indicator_columns(
            path, rows, [column for column in columns if normalize_header(column) not in reserved]
        )
    return LabelTable(list(rows), list(map(str, paths)), list(map(str, splits)), label_sets, classes)
