"""Read and write a run directory's settings and weights."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from dalideg.base.errors import InputError, check_name
from dalideg.base.files import FORMAT_VERSION, check_format_version
from dalideg.base.settings import flatten_settings, unflatten_settings
from dalideg.base.trust import check_trusted
from dalideg.models.create import create_model
from dalideg.models.metadata import ModelMetadata, NormalizeUint8
from dalideg.models.sources.user_file import is_user_file
from dalideg.runs.migrations import migrate_run_config
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.settings import TrainSettings

CONFIG_FILE = "config.yaml"
WEIGHTS_FILE = "model.safetensors"
BEST_WEIGHTS_FILE = "best.safetensors"
STATE_FILE = "state.pt"
LOG_FILE = "log.csv"
BAD_FILES_CSV = "bad_files.csv"
HELD_OUT_FILE = "held_out.json"
STUDY_FILE = "study.json"
IMAGE_DIGESTS_FILE = "trained_on.npz"


def check_no_existing_run(directory: OutputDirectory) -> None:
    """Raise InputError if `directory` has a run, or foreign files that a run would overwrite."""
    file_names = (
        CONFIG_FILE,
        WEIGHTS_FILE,
        BEST_WEIGHTS_FILE,
        STATE_FILE,
        LOG_FILE,
        HELD_OUT_FILE,
        IMAGE_DIGESTS_FILE,
        BAD_FILES_CSV,
        "sweep.json",
        "curve.csv",
    )
    if any(map(directory.is_owned, file_names)):
        raise InputError(
            f"{directory.path} already holds a run; choose another --out, or add --resume to continue it"
        )
    directory.check_replaceable(*file_names)


def get_stored_settings(settings: TrainSettings) -> dict[str, Any]:
    """Return the flat settings that config.yaml stores."""
    return {
        name: value
        for name, value in flatten_settings(settings).items()
        if name not in ("out", "resume", "trust_code")
    }


def write_settings(directory: OutputDirectory, settings: TrainSettings) -> None:
    """Write config.yaml, unless it already has these settings."""
    config = get_stored_settings(settings)
    if not (directory / CONFIG_FILE).exists() or get_stored_settings(read_settings(directory.path)) != config:
        directory.write(CONFIG_FILE, yaml.safe_dump(config, sort_keys=False).encode())


def read_settings(directory: Path) -> TrainSettings:
    """Read a run's config.yaml, migrated to the current format."""
    if not (directory / CONFIG_FILE).is_file():
        raise InputError(f"{directory} is not a run directory: it has no {CONFIG_FILE}")
    try:
        settings = dict(yaml.safe_load((directory / CONFIG_FILE).read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{directory / CONFIG_FILE} is damaged: {error}") from error
    check_format_version(settings.get("format_version"), str(directory / CONFIG_FILE))
    return parse_stored_settings(settings, directory / CONFIG_FILE)


def parse_stored_settings(config: Mapping[str, Any], path: Path) -> TrainSettings:
    """Migrate and validate a stored `config`. `path` is the file that it was read from."""
    try:
        return unflatten_settings(TrainSettings, migrate_run_config(config, lambda: _read_scale(path.parent)))
    except (InputError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read_scale(run_directory: Path) -> int | None:
    """Return a restorer's scale, from its weights or else from its state."""
    with suppress(InputError):
        return read_weights(run_directory)[0].scale
    with suppress(OSError, RuntimeError, KeyError):
        return torch.load(run_directory / STATE_FILE, "cpu", weights_only=True)["card"]["scale"]
    return None


def list_code_files(settings: Mapping[str, Any]) -> list[str]:
    """Return the Python files that these flat settings would execute."""
    names = [str(settings.get(key) or "") for key in ("model", "teacher", "transform")]
    return [*filter(is_user_file, names), *(settings.get("plugin") or ())]


def copy_state_dict_to_cpu(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return contiguous CPU copies, since safetensors rejects channels-last and shared tensors."""
    return {
        key: value.cpu().clone(memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }


def encode_safetensors(weights: dict[str, torch.Tensor], metadata: ModelMetadata) -> bytes:
    return save(weights, {"dalideg": json.dumps({"format_version": FORMAT_VERSION, **metadata.to_dict()})})


def find_weights_file(run: str | os.PathLike[str], checkpoint: str = "last") -> Path:
    """Return the path of the `last` or `best` weights. Raise InputError if it does not exist."""
    check_name("checkpoint", checkpoint, ("last", "best"))
    path = Path(run).expanduser() / (WEIGHTS_FILE if checkpoint == "last" else BEST_WEIGHTS_FILE)
    if not path.parent.is_dir():
        raise InputError(f"run directory {run} does not exist")
    if not path.is_file():
        cause = (
            "its training did not finish"
            if checkpoint == "last"
            else "checkpoint 'best' needs a validation split"
        )
        raise InputError(f"{run} has no {path.name}; {cause}")
    return path


def read_weights(
    run: str | os.PathLike[str], checkpoint: str = "last"
) -> tuple[ModelMetadata, dict[str, torch.Tensor]]:
    """Return the metadata and the state dict of a run's checkpoint."""
    path = find_weights_file(run, checkpoint)
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["dalideg"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        version = header["format_version"]
    except (SafetensorError, KeyError, ValueError) as error:
        hint = (
            f". To rebuild it, run dalideg train --resume --out {run}"
            if path.with_name(STATE_FILE).exists()
            else ""
        )
        raise InputError(f"{path} is damaged, or was not written by dalideg: {error}{hint}") from error
    check_format_version(version, str(path))
    return ModelMetadata.from_dict(header), tensors


def load_model(
    run: str | os.PathLike[str],
    model: str | None = None,
    checkpoint: str = "last",
    *,
    trust_code: bool = False,
) -> nn.Module:
    """Load a run's trained model.

    Args:
        run: The run directory.
        model: A model name that overrides the stored one, such as a moved `file.py:factory`.
        checkpoint: `last`, or `best` by validation score.
        trust_code: Import the run's `file.py` even if it was not used for training on this machine.

    Returns:
        The model, on the CPU and in eval mode, with its preprocessing in `pretrained_cfg`. It accepts
        normalized images, or uint8 images, which it normalizes.
    """
    metadata, tensors = read_weights(run, checkpoint)
    if not (metadata.model and metadata.input_size and metadata.mean and metadata.std):
        raise InputError(
            f"{find_weights_file(run, checkpoint)} is damaged: it lacks model, input_size, mean or std"
        )
    if not model and not trust_code:
        check_trusted(run, list_code_files({"model": metadata.model}))
    name = model or metadata.model
    options: dict[str, Any] = metadata.model_options | {"trust_code": trust_code}
    with torch.random.fork_rng(devices=[]):
        network: Any = create_model(
            name,
            metadata.num_outputs or len(metadata.label_names or ()) or None,
            image_size=metadata.input_size[1:],
            **options,
        )
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"the weights in {run} do not match the model {name}: {error}") from error
    network.register_forward_pre_hook(NormalizeUint8(metadata.mean, metadata.std))
    if (Path(run).expanduser() / CONFIG_FILE).is_file():  # so that `sweep` matches `dalideg eval`
        metadata = replace(
            metadata, run_directory=str(Path(run).expanduser().absolute()), checkpoint=checkpoint
        )
    network.pretrained_cfg = metadata.to_dict()
    return network.eval()
