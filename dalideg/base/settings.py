"""Convert between nested settings dataclasses and the flat keys of flags and YAML files.

A nested field called `name` takes its group's name: `settings.model.name` is `--model`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from dalideg.base.errors import InputError, check_name


def _get_flag_name(field: Field[Any], group: str) -> str:
    return group if field.name == "name" else field.name


def iterate_flat_fields(settings_class: Any, group: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Yield each flag's name, its dataclass field, and the class that declares it."""
    for field in fields(settings_class):
        if is_dataclass(field.type):
            yield from iterate_flat_fields(field.type, field.name)
        else:
            yield _get_flag_name(field, group), field, settings_class


def get_flat_defaults(settings_class: Any) -> dict[str, Any]:
    return {
        name: field.default
        for name, field, _ in iterate_flat_fields(settings_class)
        if field.default is not MISSING
    }


def flatten_settings(settings: Any, group: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for field in fields(settings):
        value = getattr(settings, field.name)
        flat |= (
            flatten_settings(value, field.name)
            if is_dataclass(field.type)
            else {_get_flag_name(field, group): value}
        )
    return flat


def unflatten_settings[Settings](settings_class: type[Settings], flat: Mapping[str, Any]) -> Settings:
    """Build `settings_class` from `flat`. Raise InputError for an unknown or missing key."""
    fields_by_flag = {name: field for name, field, _ in iterate_flat_fields(settings_class)}
    for name in flat:
        check_name("setting", name, fields_by_flag)
    for name, field in fields_by_flag.items():
        if field.default is MISSING and flat.get(name) is None:
            raise InputError(f"the setting {name} is required; see --help")
    return _build_settings(settings_class, flat, "")


def _build_settings(settings_class: Any, flat: Mapping[str, Any], group: str) -> Any:
    values = {}
    for field in fields(settings_class):
        if is_dataclass(field.type):
            values[field.name] = _build_settings(field.type, flat, field.name)
        elif _get_flag_name(field, group) in flat:
            values[field.name] = flat[_get_flag_name(field, group)]
    return settings_class(**values)


def replace_settings[Settings](settings: Settings, **flat: Any) -> Settings:
    """Return a copy of `settings` with the values of the flat keys replaced."""
    return unflatten_settings(type(settings), flatten_settings(settings) | flat)
