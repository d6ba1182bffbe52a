"""Read label tables: a CSV with a header, a list of `path label` lines, and the Hub's metadata files."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dalideg.base.errors import InputError
from dalideg.base.urls import is_url
from dalideg.data.dataset import Dataset
from dalideg.data.encoded_image import get_image_extensions
from dalideg.data.labels import Records, index_records, parse_split_value
from dalideg.data.listing import list_images
from dalideg.data.readers.columns import COLUMN_NAMES, read_split_column, select_column
from dalideg.data.readers.csv_table import (
    MissingHeaderError,
    normalize_cell_label,
    normalize_header,
    read_csv_table,
)
from dalideg.data.readers.parquet import open_parquet
from dalideg.data.remote import RemotePath, resolve_location
from dalideg.data.source import FileSource
from dalideg.data.split_names import SPLIT_NAMES, identify_splits, tokenize_name

logger = logging.getLogger("dalideg")

_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl")
_TYPED_SUFFIXES = (".jsonl", ".parquet")
_LIST_LINE = re.compile(r"\s*(.*\.\w{2,5})[ \t]+(\d+|-1)\s*")
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class _Entry(NamedTuple):
    origin: str
    name: str
    label: Any
    split: Any  # None if the table has no split column


def _normalize_path(name: str) -> str:
    return resolve_location(name) if is_url(name) else os.path.normpath(name)


def _exists(path: Path) -> bool:
    return path.exists() if isinstance(path, RemotePath) else os.path.exists(path)  # for any name's length


def _split_column_suffix(path: Path) -> tuple[Path, str]:
    """Split `FILE.csv:COLUMN` into the file and the label column, which is "" if absent."""
    name, colon, column = path.name.rpartition(":")
    return (path.with_name(name), column) if colon and name and not path.exists() else (path, "")


def is_manifest(path: Path) -> bool:
    file, _ = _split_column_suffix(path)
    return file.suffix.lower() in _SUFFIXES and file.exists()


def read_manifest(path: Path, options: Mapping[str, str] | None = None, root: Path | None = None) -> Dataset:
    """Read a label table. Its paths are relative to `root`, by default the table's directory."""
    file, column = _split_column_suffix(path)
    columns = {"label_column": column, **(options or {})}
    entries = _read_file_list(file) or _read_entries(file, columns)
    root = root or file.parent
    if entries and not any(is_url(entry.name) or _exists(root / entry.name) for entry in entries[:20]):
        entries = _resolve_image_ids(file, root, entries)
    return _index_entries(str(path), root, entries)


def _read_file_list(path: Path) -> list[_Entry]:
    """Read a DALI or Caffe file list. Return [] unless the first line is an image path and a number."""
    if path.suffix.lower() in _TYPED_SUFFIXES:
        return []
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = [(number, line) for number, line in enumerate(file, 1) if line.strip()]
    first = _LIST_LINE.fullmatch(lines[0][1]) if lines else None
    if not first or os.path.splitext(first[1])[1].lower() not in get_image_extensions():
        return []
    entries = []
    for number, line in lines:
        match = _LIST_LINE.fullmatch(line)
        if not match:
            raise InputError(f"{path}, line {number}: a line must be a path, a space and a class index")
        name = match[1]
        if "\\" in name and not (path.parent / name).exists():
            name = name.replace("\\", "/")
        entries.append(_Entry(f"{path}, line {number}", _normalize_path(name), match[2], None))
    return entries


def _resolve_image_ids(table: Path, root: Path, entries: list[_Entry]) -> list[_Entry]:
    """Resolve names without a directory or extension. The table's split name breaks ties."""
    paths_by_suffix: dict[str, list[str]] = {}
    for image in list_images(root)[0]:
        parts = image.split("/")
        for suffix in ("/".join(parts[start:]) for start in range(len(parts))):
            for name in {suffix, os.path.splitext(suffix)[0]}:
                paths_by_suffix.setdefault(name, []).append(image)
    table_split_words = set(tokenize_name(table.stem)) & SPLIT_NAMES.keys()
    resolved = []
    for entry in entries:
        paths = paths_by_suffix.get(entry.name, [entry.name])  # the decoder reports a missing file
        if len(paths) > 1:
            matching_paths = [
                path for path in paths if table_split_words & set(tokenize_name(os.path.dirname(path)))
            ]
            if len(matching_paths) != 1:
                raise InputError(
                    f"{entry.origin}: {entry.name} may be {' or '.join(sorted(paths)[:2])}; "
                    f"pass the image directory as --data, with --labels {table}"
                )
            paths = matching_paths
        resolved.append(entry._replace(name=paths[0]))
    return resolved


def read_metadata(root: Path, tables: list[str], images: list[str], options: Mapping[str, str]) -> Dataset:
    """Read the Hugging Face Hub's layout: a table at the top, or one in each split's directory."""
    splits = identify_splits({name.partition("/")[0] for name in images if "/" in name})
    entries = []
    for table in sorted(tables):
        for entry in _read_entries(root / table, options):
            directory = "" if is_url(entry.name) else os.path.dirname(table)
            name = _normalize_path(os.path.join(directory, entry.name))
            split = splits.get(name.partition("/")[0]) if entry.split is None else entry.split
            entries.append(entry._replace(name=name, split=split))
    if len({entry.split is None for entry in entries}) > 1:
        outside = next(entry for entry in entries if entry.split is None)
        raise InputError(f"{outside.origin}: {outside.name} is in no split directory, and other images are")
    if unlisted := set(images) - {entry.name for entry in entries}:
        logger.warning(
            "Left out %d images that no metadata file lists, such as %s.", len(unlisted), min(unlisted)
        )
    return _index_entries(str(root), root, entries)


def _read_entries(path: Path, options: Mapping[str, str]) -> list[_Entry]:
    options = {flag: column for flag, column in options.items() if column}
    is_typed = path.suffix.lower() in _TYPED_SUFFIXES
    return list((_read_typed_entries if is_typed else _read_csv_entries)(path, options))


def parse_json_lines(path: Path, lines: Iterable[str | bytes]) -> dict[str, dict[str, Any]]:
    """Return the object on each nonblank line of `path`, keyed by its location."""
    rows = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows[f"{path}, line {number}"] = dict(json.loads(line))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}, line {number}: not a JSON object: {error}") from error
    return rows


def read_parquet_rows(path: Path) -> dict[str, dict[str, Any]]:
    """Return each row of `path`, keyed by its location."""
    with open_parquet(path) as file:
        return {f"{path}, row {index}": row for index, row in enumerate(file.read().to_pylist())}


def _read_typed_entries(path: Path, options: Mapping[str, str]) -> Iterator[_Entry]:
    """Read a JSON Lines or Parquet table, whose cells need no parsing."""
    if path.suffix.lower() == ".jsonl":
        rows = parse_json_lines(path, path.read_bytes().splitlines())
    else:
        rows = read_parquet_rows(path)
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    path_names = [
        name for header in COLUMN_NAMES["path"] for name in names if normalize_header(name) == header
    ][:1]
    path_column = select_column(path, "path_column", names, path_names, options)
    label_column = select_column(path, "label_column", names, None, options)
    if path_column is None or label_column is None:
        raise MissingHeaderError(
            f"{path} needs a column of images or paths, and one of labels; it has {', '.join(names)}. "
            "--path_column and --label_column name others"
        )
    splits = read_split_column(names, lambda name: [row.get(name) for row in rows.values()])
    for index, (origin, row) in enumerate(rows.items()):
        if not isinstance(row.get(path_column), str):
            raise InputError(f"{origin}: {path_column} must be a path, not {row.get(path_column)!r:.40}")
        split = None if splits is None else str(splits[index])
        yield _Entry(origin, _normalize_path(row[path_column]), row.get(label_column), split)


def _read_csv_entries(path: Path, options: Mapping[str, str]) -> Iterator[_Entry]:
    column_names = COLUMN_NAMES | {
        key: (normalize_header(options[f"{key}_column"]),)
        for key in ("path", "label")
        if f"{key}_column" in options
    }
    for line, record in read_csv_table(path, column_names):
        origin = f"{path}, line {line}"
        name = record["path"][0].text
        if "\\" in name and not (path.parent / name).exists():
            name = name.replace("\\", "/")
        first, *others = record["label"]
        for other in others:
            if normalize_cell_label(other.text) != normalize_cell_label(first.text):
                raise InputError(
                    f"{origin}: the columns {first.header} and {other.header} give different labels; choose "
                    f"one with --label_column, or by passing the data as {path}:{first.header}"
                )
        texts = [cell.text for cell in record.get("split", ())]
        if len(set(map(parse_split_value, texts))) > 1:
            raise InputError(
                f"{origin}: the split must be train, val or test, not {' and '.join(map(repr, texts))}"
            )
        yield _Entry(
            origin, _normalize_path(name), normalize_cell_label(first.text), texts[0] if texts else None
        )


def _index_entries(name: str, root: Path, entries: list[_Entry]) -> Dataset:
    if not entries:
        raise InputError(f"{name} lists no images")
    origin_by_path: dict[str, str] = {}
    for entry in entries:
        first = origin_by_path.setdefault(os.path.join(root, entry.name), entry.origin)
        if first != entry.origin:
            raise InputError(f"{entry.origin}: {entry.name} is already listed on {first.rpartition(', ')[2]}")
    origins, names, labels, splits = map(list, zip(*entries, strict=True))
    records = Records(
        FileSource(root, names), labels, None if splits[0] is None else splits, origins.__getitem__
    )
    return index_records(name, {"all": records}, sort_by_key=True)
