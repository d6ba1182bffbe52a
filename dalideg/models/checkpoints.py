"""Load state dicts from training checkpoints, without executing pickled code."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from dalideg.base.errors import InputError, check_name

StateDict = dict[str, torch.Tensor]
_MAX_NESTING_DEPTH = 3
_WRAPPER_PREFIX_PATTERN = re.compile(r"^(module\.)+|_orig_mod\.")  # added by DDP and torch.compile


class _PickleStub:
    """Replaces a pickled object. It accepts and discards any arguments and state."""

    def __init__(self, *_: object, **__: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _make_stub_class(name: str) -> type:
    """Return an inert class to unpickle in place of the global called `name`."""
    if name.startswith("numpy"):
        return type("Ignored", (_PickleStub,), {})
    # The object may be a dict subclass, and torch's unpickler sets items only on standard dict types.
    return type("Ignored", (), {"__new__": lambda *_, **__: OrderedDict()})


def load_checkpoint(path: Path) -> tuple[Any, list[str]]:
    """Return the checkpoint's content, and the names of the pickled globals that stubs replaced."""
    if not path.is_file():
        raise InputError(f"weights file {path} does not exist")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path), []
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(_make_stub_class(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True), sorted(names)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"{path} is not in the zip format of torch 1.6 and later, so it cannot be loaded safely; "
                "if you trust it, load it with weights_only=False and save it again"
            ) from error
        match = re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'>", str(error))
        detail = f" ({match[1] or match[2]})" if match else ""
        raise InputError(
            f"{path} contains more than tensors and primitive values{detail}, so it is unsafe to load; "
            "save only model.state_dict()"
        ) from error
    except (SafetensorError, RuntimeError, ValueError, TypeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{path} is corrupt or is not a weights file: {error}") from error


def _iterate_state_dicts(content: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    if not isinstance(content, Mapping) or len(keys) > _MAX_NESTING_DEPTH:
        return
    tensors = {
        _WRAPPER_PREFIX_PATTERN.sub("", str(name)): value
        for name, value in content.items()
        if torch.is_tensor(value)
    }
    if tensors:
        yield ".".join(keys), tensors
    for key, value in content.items():
        if isinstance(key, str):
            yield from _iterate_state_dicts(value, (*keys, key))


def read_state_dicts(file: str) -> dict[str, StateDict]:
    """Return every dict of tensors in `file`, keyed by its dotted path within the checkpoint."""
    content, stubbed_names = load_checkpoint(Path(file).expanduser())
    state_dicts = dict(_iterate_state_dicts(content))
    if not state_dicts and stubbed_names:
        raise InputError(
            f"{file} contains more than tensors and primitive values ({', '.join(stubbed_names[:3])}), "
            "and no state dict; save only model.state_dict()"
        )
    if not state_dicts:
        raise InputError(f"{file} contains no state dict")
    return state_dicts


def _find_candidates(state_dicts: Mapping[str, StateDict], expected: StateDict) -> dict[str, StateDict]:
    """Return `state_dicts`, plus the sub-dict under each prefix (such as `net.`) of an `expected` key."""
    candidates = {}
    suffix = "." + next(iter(expected), "")
    for key, state_dict in state_dicts.items():
        candidates[key] = {name: value for name, value in state_dict.items() if name != "n_averaged"}
        for prefix in [name.removesuffix(suffix) for name in state_dict if name.endswith(suffix)]:
            candidates[f"{key}.{prefix}".lstrip(".")] = {
                name.removeprefix(f"{prefix}."): value
                for name, value in state_dict.items()
                if name.startswith(f"{prefix}.")
            }
    return candidates


def _list_mismatches(expected: StateDict, actual: StateDict) -> list[str]:
    return [
        *(
            f"{key} is missing"
            for key in expected
            if key not in actual and not key.endswith("num_batches_tracked")
        ),
        *(f"{key} is not in the model" for key in actual if key not in expected),
        *(
            f"{key} has shape {tuple(actual[key].shape)}, but the model expects {tuple(expected[key].shape)}"
            for key in expected
            if key in actual and expected[key].shape != actual[key].shape
        ),
    ]


def load_weights(model: nn.Module, name: str, source: str) -> None:
    """Load the one state dict in a checkpoint whose keys and shapes match `model`.

    Args:
        model: The module to load into.
        name: The model's name, for error messages.
        source: FILE, or FILE:KEY to select among several state dicts.
    """
    file = source
    key = ""
    if ":" in source and not Path(source).expanduser().is_file():
        file, key = source.rsplit(":", 1)
    original_keys = {
        _WRAPPER_PREFIX_PATTERN.sub("", model_key): model_key for model_key in model.state_dict()
    }
    expected = {
        _WRAPPER_PREFIX_PATTERN.sub("", model_key): value
        for model_key, value in model.state_dict().items()
        if torch.is_tensor(value)
    }
    state_dicts = _find_candidates(read_state_dicts(file), expected)
    if key:
        check_name(f"key in {file}", key, state_dicts)
        state_dicts = {
            path: state_dict for path, state_dict in state_dicts.items() if f"{path}.".startswith(f"{key}.")
        }
    mismatches = {path: _list_mismatches(expected, state_dict) for path, state_dict in state_dicts.items()}
    matching_keys = [path for path, errors in mismatches.items() if not errors]
    if len(matching_keys) > 1:
        choices = " and ".join(matching_keys)
        raise InputError(f"{file} has weights under {choices}; choose one, as in {file}:{matching_keys[0]}")
    if not matching_keys:
        errors = min(mismatches.values(), key=len)
        remainder = f"; and {len(errors) - 4} more" if len(errors) > 4 else ""
        has_only_shape_mismatches = all("the model expects" in message for message in errors)
        hint = ". Set the output count with --num_classes" if has_only_shape_mismatches else ""
        raise InputError(f"{file} does not fit {name}: {'; '.join(errors[:4])}{remainder}{hint}")
    model.load_state_dict(
        {original_keys[model_key]: value for model_key, value in state_dicts[matching_keys[0]].items()},
        strict=False,
    )
