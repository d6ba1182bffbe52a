"""Expand a study file and its overrides into a list of runs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from dalideg.base.data_options import merge_data_options
from dalideg.base.errors import InputError, check_name
from dalideg.base.flags import ConfigLayer, parse_flags, validate_config
from dalideg.base.recipes import expand_recipes, merge_configs, read_yaml
from dalideg.base.settings import unflatten_settings
from dalideg.commands.eval.flags import EvalSettings
from dalideg.degradations.syntax import split_mixture
from dalideg.runs.settings import TrainSettings
from dalideg.tasks import load_train_settings

MAX_RUNS = 10_000
Axis = dict[str, dict[str, Any]]  # each variant's name and settings


@dataclass
class StudyCell:
    """One training run of a study's grid, with the sweeps to evaluate it on."""

    name: str
    training: TrainSettings
    label: str | None = None  # for the report, if the grid names its variants
    sweeps: list[EvalSettings] = field(default_factory=list)  # the worker sets their run directory


def _require_mapping(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f"{name} must be a mapping of settings (name: value)")
    return value or {}


def _parse_axis(name: str, variants: Any, base_directory: Path) -> Axis:
    """Parse a list of values of the setting `name`, or a mapping from variant names to settings."""
    if not variants or not isinstance(variants, list | dict):
        raise InputError(f"the grid's {name} must be a list of values, or a mapping from names to settings")
    if isinstance(variants, list):
        labels = [Path(str(value)).stem if name == "extends" else value for value in variants]
        labels = [
            label
            if isinstance(label, str) and name in ("extends", "method", "degradation", "model")
            else f"{name}-{label}".lower()
            for label in labels
        ]
        pairs = [(label, {name: value}) for label, value in zip(labels, variants, strict=True)]
    else:
        pairs = [
            (str(label), _require_mapping(settings, f"the grid's {label}"))
            for label, settings in variants.items()
        ]
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"the grid's {name} has a duplicate value")
    return {label: merge_configs(*expand_recipes(settings, base_directory)) for label, settings in pairs}


def read_study(path: Path, overrides: Sequence[tuple[str, str]]) -> tuple[str, list[StudyCell]]:
    """Return the study's title and cells. Combinations with identical training share one cell."""
    content = read_yaml(path)
    for key in content:
        check_name(f"key in {path.name}", key, ("title", "train", "grid", "eval"))
    grid = dict(_require_mapping(content.get("grid"), "grid"))
    train_arguments = []
    eval_arguments = []
    for name, value in overrides:
        if name in ("resume", "eval.out", "eval.run", "eval.model"):
            raise InputError(f"a study sets {name} itself; remove it from the file")
        if name.startswith("eval."):
            eval_arguments.append(f"--{name.removeprefix('eval.')}={value}")
        elif isinstance(grid.get(name), dict):
            for label in value.split(","):
                check_name(name, label, list(map(str, grid[name])))
            grid[name] = {
                label: variant for label, variant in grid[name].items() if str(label) in value.split(",")
            }
        elif name in grid or name == "seed":
            grid[name] = value.split(",")
        else:
            train_arguments.append(f"--{name}={value}")
    axes = {name: _parse_axis(name, variants, path.parent) for name, variants in grid.items()}
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise InputError(f"a study may have at most {MAX_RUNS:,} runs")
    base = expand_recipes(_require_mapping(content.get("train"), "train"), path.parent)
    eval_entries = content["eval"] if isinstance(content.get("eval"), list) else [content.get("eval")]
    sweeps = [_require_mapping(sweep_config, "eval") for sweep_config in eval_entries]

    reserved_keys = {"out", "run", "model"} & {key for sweep_config in sweeps for key in sweep_config}
    training_flags = parse_flags("train", TrainSettings, train_arguments)
    sweep_flags = parse_flags("eval", EvalSettings, eval_arguments)

    cells: dict[str, StudyCell] = {}
    for combination in product(*(axis.items() for axis in axes.values())):
        layers = [
            validate_config("train", TrainSettings, layer)
            for layer in (*base, *(variant for _, variant in combination))
        ]
        reserved_keys |= {"out", "resume"} & merge_configs(*layers).keys()
        if reserved_keys:
            raise InputError(f"a study sets each run's {min(reserved_keys)} itself; remove that key")
        settings = load_train_settings(*layers, *training_flags)
        experiment = settings.get_experiment_settings()
        # `clean` is the same run under every degradation, so its name has none.
        labels = [
            label
            for label, variant in combination
            if "degradation" in experiment or not variant or variant.keys() - {"degradation", "levels"}
        ]
        words = (re.sub(r"[^\w+.-]+", "-", label.removeprefix("timm/")).strip(".-") for label in labels)
        name = "_".join(words)[:200] or "run"
        varying_labels = [
            label
            for axis, (label, variant) in zip(axes, combination, strict=True)
            if label in labels
            and variant.keys() != {"seed"}
            and (len(axes[axis]) > 1 or isinstance(grid[axis], dict))
        ]
        is_named = any(isinstance(variants, dict) for variants in grid.values())
        cell = cells.setdefault(
            repr(experiment), StudyCell(name, settings, ", ".join(varying_labels) if is_named else None)
        )
        for variant in sweeps:
            sweep = _build_eval_settings(
                settings, validate_config("eval", EvalSettings, variant), *sweep_flags
            )
            if sweep not in cell.sweeps:
                cell.sweeps.append(sweep)
    _check_unique_names(cells)
    return str(content.get("title") or path.stem), list(cells.values())


def _build_eval_settings(training: TrainSettings, *layers: ConfigLayer) -> EvalSettings:
    inherited = {
        "run": "RUN",
        "device": training.run.device,
        "engine": training.degradation.engine,
        "report": False,
    }
    if training.degradation.name != "auto":
        inherited["degradation"] = split_mixture(training.degradation.name)
    return unflatten_settings(EvalSettings, merge_data_options(merge_configs(inherited, *layers)))


def _check_unique_names(cells: Mapping[str, StudyCell]) -> None:
    seen = {"logs", "plots", "tables"}
    for cell in cells.values():
        if cell.name.lower() in seen:
            raise InputError(
                f"the run directory name {cell.name} is reserved or duplicated; rename the grid's variants"
            )
        seen.add(cell.name.lower())
