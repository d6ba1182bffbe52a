"""Tasks. Each is a subclass of `Task`, and an entry of `TASKS`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dalideg.base.data_options import merge_data_options
from dalideg.base.errors import InputError, check_name
from dalideg.base.plugins import load_plugins
from dalideg.base.recipes import merge_configs
from dalideg.base.settings import get_flat_defaults, unflatten_settings
from dalideg.base.trust import check_trusted
from dalideg.runs import run_directory as runs
from dalideg.runs.migrations import migrate_recipe
from dalideg.runs.settings import OPTIMIZERS, TrainSettings
from dalideg.tasks.classify.task import Classification
from dalideg.tasks.detect.task import Detection
from dalideg.tasks.harden.task import Hardening
from dalideg.tasks.multilabel.task import MultiLabel
from dalideg.tasks.restore.task import Restoration
from dalideg.tasks.segment.task import Segmentation
from dalideg.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Restoration, Hardening, MultiLabel, Detection, Segmentation)
}


def register_task(task: type[Task]) -> None:
    """Make a task available as `--task NAME`.

    Args:
        task: A subclass of `Task` whose `name` no other task has. Loading a plug-in again is allowed.
    """
    existing = TASKS.get(task.name, task)
    if (existing.__module__, existing.__qualname__) != (task.__module__, task.__qualname__):
        raise InputError(f"{existing.__qualname__} is already the task {task.name!r}; choose another name")
    TASKS[task.name] = task


def find_task(name: str | None) -> type[Task]:
    """Return the task called `name`, or classification for None."""
    check_name("task", name or Classification.name, TASKS)
    return TASKS[name or Classification.name]


def load_train_settings(*layers: Mapping[str, Any]) -> TrainSettings:
    """Merge `layers` over the settings of a run that they resume, and import their plug-ins."""
    merged = merge_configs(*layers)
    directory = Path(merged.get("out") or "").expanduser()
    if merged.get("resume") and merged.get("out") and (directory / runs.CONFIG_FILE).is_file():
        layers = (runs.get_stored_settings(runs.read_settings(directory)), *layers)
    elif merged.get("resume") and "data" not in merged:
        raise InputError("the setting data is required, since --out has no run to resume")

    # Code named by a stored config.yaml needs a trust check; code that the user names does not.
    requested = merge_configs(*(layer for layer in layers if "format_version" not in layer))
    if not requested.get("trust_code"):
        stored_code = [
            name
            for name in runs.list_code_files(merge_configs(*layers))
            if name not in runs.list_code_files(requested)
        ]
        check_trusted("the run's config.yaml", stored_code)
    load_plugins(merge_configs(*layers).get("plugin"))  # one may register the task
    return build_train_settings(*layers)


def build_train_settings(*layers: Mapping[str, Any]) -> TrainSettings:
    """Merge `layers`, later ones winning, over the task's defaults. Return the validated settings."""
    configured = merge_configs(
        *(_remove_defaults(migrate_recipe(layer)) if "format_version" in layer else layer for layer in layers)
    )
    configured = merge_data_options(configured)
    task = find_task(configured.get("task"))
    flat = _get_task_defaults(configured) | {
        name: value for name, value in configured.items() if value is not None
    }
    flat_defaults = get_flat_defaults(TrainSettings)
    for other_task in TASKS.values():
        for name in set(other_task.specific_settings) - set(task.specific_settings):
            if flat.get(name, flat_defaults[name]) != flat_defaults[name]:
                raise InputError(
                    f"{name} is a setting of task {other_task.name}, and the task is {task.name}"
                )
    if "data" in flat:
        flat["data"] = task.get_data_name(flat)
    return unflatten_settings(TrainSettings, flat)


def _get_task_defaults(configured: Mapping[str, Any]) -> dict[str, Any]:
    """Return the task's defaults, with the lr and weight_decay of the configured optimizer."""
    task = find_task(configured.get("task"))
    optimizer = configured.get("optimizer") or get_flat_defaults(TrainSettings)["optimizer"]
    check_name("optimizer", optimizer, OPTIMIZERS)
    lr, weight_decay = task.get_optimizer_defaults(*OPTIMIZERS[optimizer])
    if configured.get("pretrained") or configured.get("init") or configured.get("weights"):
        lr /= 10
    return {**task.defaults, "lr": round(lr, 10), "weight_decay": weight_decay}


def _remove_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config without its default values, so that those follow later flags."""
    defaults = _get_task_defaults(stored)
    configured = {
        name: value for name, value in stored.items() if name not in defaults or value != defaults[name]
    }
    if configured.get("data") == find_task(stored.get("task")).get_data_name({**stored, "data": "digits"}):
        configured["data"] = "digits"
    return configured
