"""Find the image, label and split columns of tabular data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dalideg.base.errors import InputError, check_name
from dalideg.data.labels import parse_split_value
from dalideg.data.readers.csv_table import normalize_header

COLUMN_NAMES = {
    "path": (
        "path",
        "filepath",
        "imagepath",
        "filename",
        "file",
        "image",
        "imageid",
        "imagename",
        "id",
        "imagefilename",
    ),
    "label": ("label", "class", "classname", "category", "target", "labels"),
    "split": ("split", "set", "subset", "partition", "isvalid"),
}


def select_column(
    origin: object,
    flag: str,
    names: Sequence[str],
    candidates: Sequence[str] | None,
    options: Mapping[str, str],
) -> str | None:
    """Return `options[flag]`, else the single candidate (default: a label column), else None."""
    if flag in options:
        check_name(f"column of {origin}", options[flag], names)
        return options[flag]
    if candidates is None:
        candidates = [name for name in names if name.lower().rpartition("_")[2] in COLUMN_NAMES["label"]] or [
            name for name in names if normalize_header(name) in (*COLUMN_NAMES["label"], "y")
        ]
    if len(candidates) > 1:
        raise InputError(f"{origin} has the columns {' and '.join(candidates)}; choose one with --{flag}")
    return candidates[0] if candidates else None


def read_split_column(names: Sequence[str], read_column: Callable[[str], list[Any]]) -> list[Any] | None:
    """Return the split column's cells, if any. A column such as `subset` counts if any cell names a split."""
    for name in names:
        if normalize_header(name) in COLUMN_NAMES["split"]:
            values = read_column(name)
            if normalize_header(name) in ("split", "isvalid") or any(map(parse_split_value, values)):
                return values
    return None
