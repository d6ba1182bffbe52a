"""Parse command-line flags and recipes into configuration layers. Later layers take precedence."""

import argparse
import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields
from decimal import Decimal
from functools import cache, reduce
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import docstring_parser
import yaml
from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter

from dalideg.base.data_options import DATA_OPTIONS
from dalideg.base.errors import InputError, check_name
from dalideg.base.recipes import expand_recipes
from dalideg.base.settings import iterate_flat_fields

ConfigLayer = dict[str, Any]

POSITIONAL_NAMES = ("what", "file", "run", "runs", "results", "images")  # in this order
IMPLICIT_FLAG_VALUES = {"rls": "on", "features": "last"}  # used when the flag has no value
# These come first in --help, where a command has many flags.
COMMON_FLAGS = (
    "data",
    "model",
    "degradation",
    "levels",
    "method",
    "epochs",
    "batch_size",
    "task",
    "limit",
    "out",
    "resume",
)
MAX_UNGROUPED_FLAGS = 20
MAX_RANGE_LENGTH = 10_000


def _expand_range(item: str) -> list[str]:
    """Expand FIRST:LAST[:STEP], inclusive and possibly descending. A single number is returned as is."""
    if ":" not in item:
        return [item]
    first, last, step = map(Decimal, item.split(":") if item.count(":") > 1 else [*item.split(":"), "1"])
    count = int(abs((last - first) / step)) + 1
    if count > MAX_RANGE_LENGTH:
        raise argparse.ArgumentTypeError(f"a range may have at most {MAX_RANGE_LENGTH:,} values")
    return [str(first + step.copy_sign(last - first) * index) for index in range(count)]


def _create_list_parser(item_type: type) -> Any:
    """Return an argparse type that parses comma-separated values and ranges of `item_type`."""

    def parse_list(value: Any) -> list[Any] | None:
        if value in (None, "null"):
            return None
        raw_items = value if isinstance(value, list) else str(value).strip("[] ").split(",")
        items = [str(item).strip() for item in raw_items if str(item).strip()]
        if item_type is str:
            return items
        try:
            return [item_type(number) for item in items for number in _expand_range(item)]
        except (ValueError, ArithmeticError) as error:
            raise argparse.ArgumentTypeError(
                f"invalid list of {'integers' if item_type is int else 'numbers'} {value!r}; "
                "write a list as 10,50,90 and a range as 10:90:20"
            ) from error

    return parse_list


def _get_flag_types(field: Field[Any]) -> list[Any]:
    """Return the members of the field's type that a flag can express."""
    types = get_args(field.type) if get_origin(field.type) in (UnionType, Union) else (field.type,)
    return [
        member
        for member in types
        if (get_origin(member) or member) in (str, int, float, bool, list, dict, NoneType)
    ]


def _parse_docstring(settings_class: Any) -> tuple[str, dict[str, str]]:
    """Return the summary line of `settings_class` and the help text of each field."""
    help_texts = {
        entry.arg_name: entry.description or ""
        for parent in reversed(settings_class.__mro__[:-1])
        for entry in docstring_parser.parse(parent.__doc__).params
    }
    return settings_class.__doc__.splitlines()[0], help_texts


class _HelpFormatter(DefaultHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """A formatter with one entry per flag and no type annotations."""

    def __init__(self, prog: str, **options: Any) -> None:
        options.update(max_help_position=24, width=110)
        super().__init__(prog, **options)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return ", ".join(action.option_strings) or action.dest.upper()

    def _expand_help(self, action: argparse.Action) -> str:
        hides_default = action.default in (None, argparse.SUPPRESS) or action.default is False
        return (action.help or "") + ("" if hides_default else f" Default: {action.default}.")


@cache
def _build_parser(command: str, settings_class: Any) -> ArgumentParser:
    examples = [
        example.description or "" for example in docstring_parser.parse(settings_class.__doc__).examples
    ]
    parser = ArgumentParser(
        prog=f"dalideg {command}",
        description="\n\n".join(
            [_parse_docstring(settings_class)[0], *(textwrap.indent(example, "  ") for example in examples)]
        ),
        exit_on_error=False,
        formatter_class=_HelpFormatter,
    )
    parser.add_argument(
        "--config", help="A recipe's name or a YAML file of these settings. Later ones and later flags win."
    )
    fields_by_flag = {name: (field, owner) for name, field, owner in iterate_flat_fields(settings_class)}
    command_help_texts = _parse_docstring(settings_class)[1]
    groups: dict[Any, Any] = {settings_class: parser}
    if len(fields_by_flag) > MAX_UNGROUPED_FLAGS:
        groups = {COMMON_FLAGS: parser.add_argument_group("Common")}
    positionals = "".join(f" {name.upper()}" for name in POSITIONAL_NAMES if name in fields_by_flag)
    parser.usage = f"dalideg {command}{positionals} [--FLAG VALUE ...]"
    for name in sorted(fields_by_flag, key=lambda name: (*POSITIONAL_NAMES, name).index(name)):
        field, owner = fields_by_flag[name]
        title, help_texts = _parse_docstring(owner)
        types = _get_flag_types(field)
        if types == [NoneType]:  # available only in the Python API
            continue
        is_list = get_origin(types[0]) is list
        if name in POSITIONAL_NAMES:
            parser.add_argument(name, nargs="*" if is_list else "?", help=help_texts[field.name])
            continue
        options = {"type": _create_list_parser(*get_args(types[0])) if is_list else reduce(or_, types)}
        if bool in types or name in IMPLICIT_FLAG_VALUES:
            options |= {"nargs": "?", "const": IMPLICIT_FLAG_VALUES.get(name, True)}
        default = argparse.SUPPRESS if field.default in (MISSING, None) else field.default
        if name in COMMON_FLAGS and COMMON_FLAGS in groups:
            owner = COMMON_FLAGS
        if owner not in groups:
            groups[owner] = parser.add_argument_group(
                "More" if owner is settings_class else title.removesuffix(".")
            )
        help_text = help_texts[field.name]
        if name in getattr(settings_class, "hidden_flags", ()):
            help_text = argparse.SUPPRESS
        elif name in command_help_texts and field not in fields(
            settings_class
        ):  # the command has another default
            help_text, default = command_help_texts[name], argparse.SUPPRESS
        groups[owner].add_argument(f"--{name}", help=help_text, default=default, **options)
    if "data" in fields_by_flag:
        group = parser.add_argument_group("Reading the data")
        for name, text in DATA_OPTIONS.items():
            group.add_argument(f"--{name}", help=text, default=argparse.SUPPRESS)
    return parser


def _parse_layer(
    command: str, settings_class: Any, arguments: Sequence[str] | Mapping[str, Any]
) -> ConfigLayer:
    """Parse command-line words or a mapping. Return only the settings that `arguments` specifies."""
    parser = _build_parser(command, settings_class)
    names = [name for name, _, _ in iterate_flat_fields(settings_class)]
    names += list(DATA_OPTIONS) * ("data" in names)
    keys = (
        arguments
        if isinstance(arguments, Mapping)
        else [word[2:] for word in arguments if word.startswith("--")]
    )
    for key in keys:
        if key not in ("", "help", "config"):
            check_name("setting", key.partition("=")[0].partition(".")[0], names)
    try:
        if isinstance(arguments, Mapping):
            values = parser.parse_object(dict(arguments), defaults=False)
        else:
            values = parser.parse_args(list(arguments), defaults=False)
    except (ArgumentError, argparse.ArgumentTypeError, yaml.YAMLError) as error:
        raise InputError(str(error)) from error
    return {
        name: values[name]
        for name in names
        if name in values and (values[name] or name not in POSITIONAL_NAMES)
    }


def validate_config(command: str, settings_class: Any, settings: Mapping[str, Any]) -> ConfigLayer:
    """Validate `settings` read from YAML, and convert each value to its field's type."""
    serializable = json.loads(json.dumps(settings, default=str))
    for name, value in IMPLICIT_FLAG_VALUES.items():
        if serializable.get(name) is True:  # YAML reads a bare `on` as true
            serializable[name] = value
    return _parse_layer(command, settings_class, serializable)


def _join_repeated_flags(settings_class: Any, words: list[str]) -> list[str]:
    """Turn `--model A --model B` into `--model A,B` for every setting of type list[str]."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name, field, _ in iterate_flat_fields(settings_class):
        if name not in POSITIONAL_NAMES and _get_flag_types(field)[0] == list[str]:
            parser.add_argument(f"--{name}", action="append", nargs="?", const="")
    values_by_flag = vars(parser.parse_known_args(words)[0])
    repeated = {name: values for name, values in values_by_flag.items() if values and len(values) > 1}
    return words + [f"--{name}={','.join(values)}" for name, values in repeated.items()]


def parse_flags(command: str, settings_class: Any, arguments: Sequence[str]) -> list[ConfigLayer]:
    """Return the layers of `arguments` in order: each --config recipe, and the flags between them."""
    words: list[str] = []
    recipes: list[str] = []
    recipes_before: dict[str, int] = {}  # by flag name
    remaining = list(arguments)
    while remaining:
        word = remaining.pop(0)
        name, equals, value = word.partition("=")
        if name == "--config" and (equals or remaining):
            recipes.append(value if equals else remaining.pop(0))
        else:
            words.append(word)
            if name.startswith("--"):
                recipes_before[name.removeprefix("--").partition(".")[0]] = len(recipes)
    flags = _parse_layer(command, settings_class, _join_repeated_flags(settings_class, words))
    layers = []
    for index in range(len(recipes) + 1):
        layers.append(
            {name: flags[name] for name in flags if recipes_before.get(name, len(recipes)) == index}
        )
        if index < len(recipes):
            layers += [
                validate_config(command, settings_class, layer)
                for layer in expand_recipes({"extends": recipes[index]}, Path())
            ]
    return layers
