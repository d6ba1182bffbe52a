"""Import a user's Python files: model definitions, and plugins that register extensions."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from dalideg.base.errors import InputError


def get_absolute_path(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def import_file(file: str, kind: str) -> ModuleType:
    """Execute `file` as a module. `kind`, such as "model", names its role in errors."""
    path = Path(get_absolute_path(file))
    spec = importlib.util.spec_from_file_location(f"dalideg_{kind}_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise InputError(f"there is no {kind} file {path}" if spec else f"a {kind} is a .py file, not {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import sibling modules
    spec.loader.exec_module(module)
    return module


def load_plugins(files: Iterable[str] | None) -> None:
    for file in files or ():
        import_file(file, "plugin")
