"""Encode, read and atomically write JSON, CSV and NumPy files."""

import csv
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from dalideg.base.errors import InputError

FORMAT_VERSION = 2  # of every stored file; all earlier versions are readable
PARTIAL_PREFIX = ".partial-"


def check_format_version(version: object, source_name: str) -> None:
    """Raise InputError unless this release can read `version`."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source_name} has format version {version}, "
            f"and this dalideg reads up to {FORMAT_VERSION}; upgrade it"
        )


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("dalideg")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, sync it, and rename it to `path`."""
    temporary_path = path.with_name(PARTIAL_PREFIX + path.name[-200:])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content)
        with open(temporary_path, "rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # ENOSPC has no filename
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_json(content: Mapping[str, Any]) -> bytes:
    """Encode `content` as JSON with a `format_version` key."""
    return (json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n").encode()


def read_json(
    path: Path, *required: str, migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> dict[str, Any]:
    """Read a file written by `encode_json`, apply `migrate`, and validate the `required` keys."""
    try:
        content = dict(json.loads(path.read_text()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return validate_stored_content(path, migrate(content), required)


def encode_npz(**arrays: Any) -> bytes:
    """Encode `arrays` as a compressed .npz file with a `format_version` entry."""
    file = io.BytesIO()
    np.savez_compressed(file, format_version=FORMAT_VERSION, **arrays)
    return file.getvalue()


def read_arrays(path: Path, *required: str) -> dict[str, np.ndarray]:
    """Read a file written by `encode_npz`, and validate the `required` keys."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            arrays = dict(file)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return validate_stored_content(path, arrays, required)


def validate_stored_content(path: Path, content: dict[str, Any], required: Iterable[str]) -> dict[str, Any]:
    """Validate `format_version` and the `required` keys. Return `content` without `format_version`."""
    if "format_version" not in content:
        raise InputError(f"{path} is damaged, or was not written by dalideg: it has no format version")
    check_format_version(content.pop("format_version"), str(path))
    for key in required:
        if key not in content:
            raise InputError(f"{path} is damaged: it lacks the key {key}")
    return content


def escape_formula(cell: object) -> object:
    """Prefix a quote to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return file.getvalue().encode(errors="backslashreplace")


def encode_dataframe_csv(table: Any) -> bytes:
    """Encode a DataFrame as CSV in full precision, with empty cells for missing values."""
    cells = table.astype(object).where(table.notna(), None)
    return encode_csv([table.columns, *cells.to_numpy().tolist()])


def encode_bad_files_csv(bad_files: Mapping[str, str]) -> bytes:
    """Encode a mapping from path to error message as CSV."""
    return encode_csv([("path", "fault"), *sorted(bad_files.items())])


def encode_figure(file_format: str, figure: Any, **options: Any) -> bytes:
    """Encode a matplotlib figure. `options` are passed to `savefig`."""
    file = io.BytesIO()
    figure.savefig(file, format=file_format, **options)
    return file.getvalue()
