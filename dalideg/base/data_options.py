"""Flags that configure how `--data` is read. They are stored in its name, as in `val::labels=table.csv`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from dalideg.base.errors import InputError

DATA_OPTIONS = {
    "labels": "A table or list of labels for the images in the data directory.",
    "path_column": "The table column with each image's path or bytes. Default: inferred from the header.",
    "label_column": "The table column with each image's label.",
    "inputs": "For a restorer, the directory of inputs. The data is then their targets.",
    "intensity_window": "LOW,HIGH: the values of 16-bit or float gray images that become black and white.",
}
DECODERS = ("auto", "dali", "indexed")  # of JPEG files on a GPU
PATH_OPTIONS = ("labels", "inputs")
_OPTION = re.compile(f"::({'|'.join(DATA_OPTIONS)})=")


def split_options(data: str | os.PathLike[str]) -> tuple[str, dict[str, str]]:
    name, *remaining = _OPTION.split(os.fspath(data))
    return name, dict(zip(remaining[::2], remaining[1::2], strict=True))


def join_options(name: str, options: Mapping[str, Any]) -> str:
    return name + "".join(f"::{key}={options[key]}" for key in DATA_OPTIONS if options.get(key))


def merge_data_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    data_options = {key: value for key, value in settings.items() if key in DATA_OPTIONS and value}
    remaining = {key: value for key, value in settings.items() if key not in DATA_OPTIONS}
    if not data_options:
        return remaining
    if not remaining.get("data"):
        raise InputError(f"--{min(data_options)} configures how --data is read, so it requires --data")
    name, options = split_options(remaining["data"])
    return remaining | {"data": join_options(name, options | data_options)}
