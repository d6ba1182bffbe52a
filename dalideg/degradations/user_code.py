"""Hash a user's function or model with the code and constants that it reaches, to notice an edit."""

import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

DIGEST_LENGTH = 20
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib") + "/", str(Path(__file__).parents[1]) + "/")
_PRIMITIVE_TYPES = (str, bytes, int, float, type(None))


def _is_user_file(path: str) -> bool:
    return not path.startswith(_LIBRARY_DIRECTORIES) and not re.search(
        r"(site|dist)-packages/|^<frozen", path
    )


def is_user_code(value: Any) -> bool:
    """Return whether a function, class or module is defined outside dalideg and the installed libraries."""
    try:
        return _is_user_file(inspect.getfile(value))
    except (TypeError, OSError):  # a built-in, or a class from a notebook or from a file imported by path
        return isinstance(value, type) and value.__module__.startswith(("__main__", "dalideg_"))


def _list_global_names(code: CodeType) -> list[str]:
    nested = [
        name for value in code.co_consts if isinstance(value, CodeType) for name in _list_global_names(value)
    ]
    return [*code.co_names, *nested]


def _list_function_parts(function: FunctionType) -> list[Any]:
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is not filled yet
            parts.append(cell.cell_contents)
    for name in _list_global_names(function.__code__):
        if name in function.__globals__:
            parts.append(function.__globals__[name])
        elif "." not in name:  # perhaps a module that the function imports when it runs
            with suppress(ValueError, ImportError):
                spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
                if spec and spec.has_location and spec.origin and _is_user_file(spec.origin):
                    parts.append(Path(spec.origin))
    return parts


def _list_module_state(module: torch.nn.Module) -> list[Any]:
    """Return a network's structure, weights and hyperparameters, without its mode or its device."""
    attributes = {
        name: value
        for name, value in vars(module).items()
        if name not in ("training", "pretrained_cfg", "execution_device")
        and not name.startswith("_")
        and (
            isinstance(value, (*_PRIMITIVE_TYPES, tuple, FunctionType, partial)) or is_user_code(type(module))
        )
    }
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return [type(module), attributes, hooks, tensors, dict(module.named_children())]


def _list_parts(value: Any) -> list[Any]:
    """Return the values that determine how `value` behaves."""
    if isinstance(value, torch.Tensor):
        return [value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()]
    if isinstance(value, torch.nn.Module):
        return _list_module_state(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, Path):
        return [hashlib.sha256(value.read_bytes()).digest() if value.is_file() else value.name]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, FunctionType) and is_user_code(value):
        return _list_function_parts(value)
    if isinstance(value, ModuleType | type) and is_user_code(value):
        members = {name: item for name, item in vars(value).items() if callable(item) or name[:2] != "__"}
        return [members, getattr(value, "__bases__", ())]
    if hasattr(value, "__wrapped__") and not isinstance(value, ModuleType):  # under a library's decorator
        return [value.__wrapped__]
    if isinstance(value, FunctionType | ModuleType | type):
        return [value.__name__]
    if is_user_code(type(value)):
        return [type(value), getattr(value, "__dict__", None)]
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return [
            array.shape,
            array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest(),
        ]
    return [re.sub(r"0x[0-9a-fA-F]+", "", repr(value))]  # its attributes may hold a generator's state


def _iterate_tokens(value: Any, visited: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, _PRIMITIVE_TYPES):
        yield repr(value)
    elif isinstance(value, tuple):  # whether equal tuples are one object is up to the interpreter
        for part in value:
            yield from _iterate_tokens(part, visited)
    elif id(value) not in visited:
        visited[id(value)] = value  # holding the value keeps its id from being reused
        for part in _list_parts(value):
            yield from _iterate_tokens(part, visited)


def digest_of_function(function: Any) -> str:
    text = "\0".join(_iterate_tokens(function, {}))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:DIGEST_LENGTH]
