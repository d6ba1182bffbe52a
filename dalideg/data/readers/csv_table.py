"""Read CSV files with any common delimiter, headers in any letter case, and title rows above the header."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dalideg.base.errors import InputError

ColumnNames = Mapping[str, tuple[str, ...]]  # accepted headers per column, best first
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50
_SPREADSHEET_NUMBER = re.compile(r"\d{1,9}[.,]0+|\d([.,]\d+)?[eE]\+0\d")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")


class Cell(NamedTuple):
    header: str
    text: str


Rows = Iterator[tuple[int, dict[str, list[Cell]]]]  # a line number, and the matching cells per column


class MissingHeaderError(InputError):
    """No row of a table has the required column names."""


def normalize_header(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def read_csv_table(path: Path, expected: ColumnNames) -> Rows:
    """Yield the rows of a CSV file. The first two columns of `expected` are required."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        yield from _iterate_rows(path, lines, expected)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    except csv.Error as error:
        raise InputError(f"{path} is not a readable CSV file: {error}") from error


def normalize_cell_label(label: str) -> str:
    """Remove spreadsheet formatting: an integer's decimals, and the quote that escapes a formula."""
    if _THOUSANDS.fullmatch(label):
        raise InputError(
            f"the label {label} may be {label[:-4]} or {label[:-4]}000; write it without a separator"
        )
    if _SPREADSHEET_NUMBER.fullmatch(label):
        number = float(label.replace(",", "."))
        return str(int(number)) if number.is_integer() else label
    return label[1:] if re.match("'[-=+@]", label) else label


def _find_header(
    path: Path, lines: list[str], expected: ColumnNames
) -> tuple[int, str, dict[str, list[int]], int]:
    """Return the header's line index, the delimiter, each column's indices and the column count."""
    first, second, *optional = expected
    for index, line in enumerate(islice(lines, _MAX_TITLE_LINES)):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            cells = [normalize_header(cell) for cell in cells]
            columns: dict[str, list[int]] = {}
            for column, header_names in expected.items():
                for header in filter(cells.__contains__, header_names):
                    columns.setdefault(column, []).append(cells.index(header))
                    if cells.count(header) > 1:
                        raise InputError(f"{path}, line {index + 1}: two columns are named {header}")
            if first in columns and second in columns:
                return index, separator, columns, len(cells)
    hint = "".join(f", and optionally {column}" for column in optional)
    hint += "; --path_column and --label_column name others" * (first == "path")
    raise MissingHeaderError(
        f"{path} needs a header row with the columns {expected[first][0]} and {expected[second][0]}{hint}"
    )


def _iterate_rows(path: Path, lines: list[str], expected: ColumnNames) -> Rows:
    header_index, separator, columns, width = _find_header(path, lines, expected)
    reader = csv.reader(lines[header_index:], delimiter=separator, skipinitialspace=True)
    header_names = [cell.strip() for cell in next(reader)]
    next_line = header_index + 2
    for row in reader:
        line = next_line
        next_line = header_index + reader.line_num + 1
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells == header_names:
            continue
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: more cells than the header has; quote any that contains {separator!r}"
            )
        cells += [""] * (width - len(cells))
        record = {
            column: [Cell(header_names[index], cells[index]) for index in indices]
            for column, indices in columns.items()
        }
        for column, column_cells in record.items():
            value = column_cells[0].text
            if not value and column != "label":
                raise InputError(f"{path}, line {line}: the {column} is empty")
            if "\0" in value:
                raise InputError(f"{path}, line {line}: the {column} contains a NUL character")
            if "\n" in value or "\r" in value:
                raise InputError(f"{path}, line {line}: a quote is left open in the {column}")
        yield line, record
