"""Allow a run to execute only Python files that this user has trained with, unchanged.

The records are in the user's cache directory, because a run directory's contents could be forged.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dalideg.base.errors import InputError
from dalideg.base.files import get_cache_directory
from dalideg.base.plugins import get_absolute_path


def _split_specifier(name: str) -> tuple[Path, str]:
    """Return the path and factory name of `name`, which is FILE or FILE.py:FACTORY."""
    file, _, factory = name.rpartition(":")
    return (
        (Path(get_absolute_path(file)), factory)
        if file.endswith(".py")
        else (Path(get_absolute_path(name)), "")
    )


def _get_record_path(name: str) -> Path:
    file, factory = _split_specifier(name)
    digest = hashlib.sha256(ascii((str(file.resolve()), factory)).encode() + file.read_bytes())
    return get_cache_directory() / "trusted" / digest.hexdigest()


def record_trusted_files(names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):  # without a writable cache, the run will need --trust_code
            record = _get_record_path(name)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def check_trusted(run: object, names: Iterable[str]) -> None:
    """Raise InputError if a file in `names` has no trust record. `run` labels the error."""
    for name in names:
        file, _ = _split_specifier(name)
        if file.is_file() and not _get_record_path(name).exists():  # import_file reports a missing file
            raise InputError(
                f"{run} would run {file}, which you have not trained with here, or which has changed since. "
                "Read it, and then add --trust_code (in Python, trust_code=True)"
            )
