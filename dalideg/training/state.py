"""The contents of state.pt, from which a run resumes."""

import io
import pickle
from pathlib import Path
from typing import Any

import msgspec
import torch

from dalideg.base.errors import InputError
from dalideg.base.files import FORMAT_VERSION, validate_stored_content
from dalideg.models.metadata import ModelMetadata
from dalideg.runs.run_directory import STATE_FILE

_LOAD_ERRORS = (RuntimeError, EOFError, OSError, TypeError, ValueError, LookupError, pickle.UnpicklingError)


class Progress(msgspec.Struct, array_like=True):
    epoch: int
    batch: int
    seconds: float  # spent in this epoch
    data_wait_seconds: float


class TrainerState(msgspec.Struct, kw_only=True, rename={"progress": "place", "optimizer": "optimiser"}):
    progress: Progress
    totals: Any  # this epoch's sums of loss, score and samples
    model: Any  # this and the rest are torch's state dicts
    optimizer: Any
    scaler: Any
    average: Any = msgspec.UNSET


class RunState(msgspec.Struct, kw_only=True, rename={"model_metadata": "card", "thread_count": "threads"}):
    identity: dict[str, Any]  # the values beyond the settings that must be unchanged on resume
    model_metadata: ModelMetadata
    thread_count: int
    trainer: TrainerState
    log: list[dict[str, Any]]
    bad_files: dict[str, str]
    best: dict[str, Any] | None  # the best validation score, and its `weights`


def _convert_to_builtins(value: Any) -> Any:
    """Convert structs to dicts and lists. Tensors and state dicts pass through."""
    if isinstance(value, Progress):
        return list(msgspec.structs.astuple(value))
    if isinstance(value, msgspec.Struct):
        return {
            field.encode_name: _convert_to_builtins(getattr(value, field.name))
            for field in msgspec.structs.fields(value)
            if getattr(value, field.name) is not msgspec.UNSET
        }
    return value.to_dict() if isinstance(value, ModelMetadata) else value


def encode_state(state: RunState) -> bytes:
    content = io.BytesIO()  # Python writes the file, so that a full disk is a plain OSError
    torch.save({"format_version": FORMAT_VERSION, **_convert_to_builtins(state)}, content)
    return content.getvalue()


def read_state(run_directory: Path) -> RunState | None:
    path = run_directory / STATE_FILE
    if not path.exists():
        return None
    try:
        content = dict(torch.load(path, map_location="cpu", weights_only=True))
    except _LOAD_ERRORS as error:
        raise InputError(f"{path} is damaged, or was not written by dalideg") from error
    try:
        state = msgspec.convert(validate_stored_content(path, content, ()), RunState)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not (state.model_metadata.mean and state.model_metadata.std and state.model_metadata.input_size):
        raise InputError(f"{path} is damaged: it lacks mean, std or input_size")
    return state
