"""Exceptions for invalid input, and validators that raise them."""

import difflib
import os
from collections.abc import Collection
from importlib import import_module
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Invalid user input. The command line prints it on one line and exits with status 2."""


class StorageError(Exception):
    """Storage is unreachable, or an object changed. It is no OSError, so it never counts as a bad sample."""


class CheckFailed(Exception):
    """A rule of `dalideg check` did not pass. The command line exits with status 1."""


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise InputError naming the optional dependency group `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"this needs {package}, from dalideg's extra {extra}: pip install {package}"
        ) from error


def format_suggestion(name: str, choices: Collection[str]) -> str:
    """Return "; did you mean ...?" with the `choices` closest to `name`, or "" if none is close."""
    matches = difflib.get_close_matches(str(name).lower(), list(choices))
    return f"; did you mean {' or '.join(matches)}?" if matches else ""


def check_name(kind: str, name: str, choices: Collection[str]) -> None:
    """Raise InputError unless `name` is one of `choices`. `kind` names the parameter in the message."""
    if name not in choices:
        listing = f"; choose from {', '.join(choices)}" if len(choices) <= 12 else ""
        raise InputError(f"unknown {kind} {name!r}{format_suggestion(name, choices) or listing}")


def check_range(name: str, value: object, low: float, high: float = float("inf")) -> None:
    """Raise InputError unless `value`, of the parameter `name`, is a number in [low, high]."""
    if not (isinstance(value, Real) and low <= float(value) <= high):
        expected = f"at least {low:g}" if high == float("inf") else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be {expected}, not {value!r}")


def check_integer(name: str, value: object, low: int = 1, high: float = float("inf")) -> None:
    """Raise InputError unless `value`, of the parameter `name`, is an integer in [low, high]."""
    if not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    check_range(name, value, low, high)


def read_environment_number(name: str) -> float | None:
    """Return the non-negative number in the environment variable `name`, or None if it is unset."""
    if not (text := os.environ.get(name)):
        return None
    try:
        value = float(text)
    except ValueError:
        raise InputError(f"{name} must be a number, not {text!r}") from None
    check_range(name, value, 0)
    return value
