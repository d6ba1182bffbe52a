"""Find and read the YAML files of recipes and studies, and resolve `extends`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dalideg.base.errors import InputError, check_name

_BUILTIN_DIRECTORIES = {"recipe": ("pipelines", "models"), "study": ("studies",)}
MAX_EXTENDS_DEPTH = 16
MAX_YAML_VALUES = 100_000


class _StrictLoader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, and reads 5:50:5 as a string instead of a base-60 number."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag.endswith((":int", ":float")) and ":" in node.value:
            return node.value
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"duplicate key {key.value}", problem_mark=key.start_mark
                    )
                seen.add(str(key.value))
        return super().construct_object(node, deep)


def list_builtin_configs(kind: str) -> dict[str, Path]:
    """Return the paths of the built-in files of `kind` ("recipe" or "study"), by name."""
    root = Path(__file__).parents[1] / "recipes"
    return {
        path.stem: path
        for directory in _BUILTIN_DIRECTORIES[kind]
        for path in sorted((root / directory).glob("*.yaml"))
    }


def find_config_file(name: str, kind: str, base_directory: Path = Path()) -> Path:
    """Resolve `name` as a path relative to `base_directory`, or else as a built-in file of `kind`."""
    path = base_directory / Path(name).expanduser()
    if path.is_file() or Path(name).name != name or Path(name).suffix:
        return path
    check_name(kind, name, list_builtin_configs(kind))
    return list_builtin_configs(kind)[name]


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping. An empty file yields an empty dict."""
    try:
        with open(path, "rb") as file:
            content = yaml.load(file, _StrictLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must be a mapping of settings (name: value)")
    pending: list[Any] = [content]
    count = 0
    while pending:  # YAML aliases can expand exponentially
        value = pending.pop()
        count += 1
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        if count + len(pending) > MAX_YAML_VALUES:
            raise InputError(f"{path} has more than {MAX_YAML_VALUES:,} values after expanding aliases")
    return content or {}


def merge_configs(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers`, with later ones taking precedence. Dict values are merged key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both_are_dicts = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merged[name] | value if both_are_dicts else value
    return merged


def expand_recipes(settings: Mapping[str, Any], base_directory: Path, depth: int = 0) -> list[dict[str, Any]]:
    """Return the layers of the recipes named by `extends`, recursively, followed by `settings` itself."""
    if depth > MAX_EXTENDS_DEPTH:
        raise InputError(f"recipes in {base_directory} have circular `extends` references")
    overrides = dict(settings)
    names = overrides.pop("extends", None) or []
    layers = []
    for name in names if isinstance(names, list) else [names]:
        path = find_config_file(str(name), "recipe", base_directory)
        layers += expand_recipes(read_yaml(path), path.parent, depth + 1)
    return [*layers, overrides] if overrides else layers
