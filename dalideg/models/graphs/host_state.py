"""Snapshot the Python state that a model can read. A graph runs no Python, so it would freeze that state."""

import random
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.degradations.user_code import is_user_code

MAX_CONTAINER_ITEMS = 10_000  # of a longer container, only the length and the first items are compared


def _list_referents(value: Any) -> Iterable[Any]:
    """Return the values that `value` refers to, without entering the code of installed libraries."""
    if isinstance(value, Mapping | list | tuple | set | deque):
        items = value.values() if isinstance(value, Mapping) else value
        return [len(value), *islice(items, MAX_CONTAINER_ITEMS)]
    if isinstance(value, torch.Generator):
        return [value.get_state().numpy().tobytes()]
    if isinstance(value, random.Random):
        return [hash(value.getstate())]
    if isinstance(value, np.random.RandomState):
        return [value.get_state()]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.ndarray):
        return [value.flat[:MAX_CONTAINER_ITEMS].tobytes()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        if not is_user_code(value):
            return []
        referents = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                referents.append(cell.cell_contents)
        return referents
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if is_user_code(value) else []
    if isinstance(value, nn.Module | SimpleNamespace) or is_dataclass(value) or is_user_code(type(value)):
        return [type(value), *getattr(value, "__dict__", {}).values()]
    return []


def snapshot_host_generators(device: torch.device) -> "HostState":
    """Return the states of the global random generators, other than that of `device`."""
    torch_generator = None if device.type == "cpu" else torch.default_generator
    return HostState([hash(random.getstate()), np.random.get_state(), torch_generator])


class HostState:
    """The values that `root` reaches through attributes, and through its code's globals and closures."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._values: list[Any] = []
        visited: dict[int, Any] = {}  # holds each object, so that its id is not reused
        pending = [root]
        while pending:
            value = pending.pop()
            if isinstance(value, int | float | str | bytes | np.generic):
                self._values.append(repr(value))
            elif id(value) not in visited:
                visited[id(value)] = value
                if isinstance(value, torch.Tensor):
                    self.tensors.append(value)
                    self._values.append((id(value), value.layout == torch.strided and value.data_ptr()))
                else:
                    pending += _list_referents(value)

    def equals(self, other: "HostState") -> bool:
        """Return whether every value is equal, and every tensor is the same object at the same address."""
        return self._values == other._values
