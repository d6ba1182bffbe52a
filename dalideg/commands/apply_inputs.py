"""Load the inputs of `predict` and `restore`: the image files and the run's model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.commands.apply_settings import ApplySettings
from dalideg.commands.stored_run import list_training_directories
from dalideg.data.listing import list_images
from dalideg.evaluation.inference import inference_context
from dalideg.models.metadata import get_metadata
from dalideg.runs.run_directory import load_model
from dalideg.tasks import find_task
from dalideg.tasks.task import Task


def find_images(input_paths: list[str]) -> dict[str, str]:
    """Map the path of each image in `input_paths` to its name relative to its input directory."""
    relative_names: dict[str, str] = {}
    for path in map(os.path.expanduser, input_paths):
        if not os.path.exists(path):
            raise InputError(f"there is no file or directory {path}")
        if not os.path.isdir(path):
            relative_names[os.path.normpath(path)] = os.path.basename(path)
        elif names := sorted(list_images(Path(path))[0]):
            relative_names |= {os.path.normpath(os.path.join(path, name)): name for name in names}
        else:
            raise InputError(f"{path} has no images")
    return relative_names


def list_input_directories(settings: ApplySettings) -> list[Path]:
    """Return the input and training data directories, in which the command must not write."""
    paths = [Path(path).expanduser() for path in settings.images]
    return [*filter(Path.is_dir, paths), *list_training_directories(settings.run)]


@contextmanager
def load_inference_model(
    task: type[Task], settings: ApplySettings, other_command: str
) -> Iterator[tuple[Any, torch.device]]:
    """Yield the run's model, in eval mode, and its device. Suggest `other_command` if its task differs."""
    model: Any = load_model(settings.run, settings.model, settings.checkpoint, trust_code=settings.trust_code)
    if not issubclass(find_task(get_metadata(model).task), task):
        raise InputError(f"{settings.run} was not trained to {task.name}; use dalideg {other_command}")
    with inference_context([model], resolve_device(settings.device), "32") as context:
        context.set_up_model(model, model.pretrained_cfg["input_size"])
        yield model, context.device
