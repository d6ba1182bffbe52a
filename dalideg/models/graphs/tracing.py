"""Record the operators that a function dispatches, and find those that a graph cannot replay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COPY_OPERATORS = (aten._to_copy, aten.copy_)


class Trace(NamedTuple):
    operations: list[str]  # each operator with its tensors' shapes and its other arguments
    capture_error: str | None  # why a graph cannot replay them


def _list_tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_data_dependent(operator: Any, arguments: tuple[Any, ...]) -> bool:
    if operator.overloadpacket not in _INDEXING_OPERATORS:
        return bool(_DATA_DEPENDENT_TAGS.intersection(operator.tags))
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in _list_tensors(arguments[1]))
    is_masked_fill = operator.overloadpacket is not aten.index and arguments[2].numel() == 1
    return has_mask and not is_masked_fill


def _describe_argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    return value if isinstance(value, int | float | str | torch.dtype) else None


class _Tracer(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_type = device.type
        self.operations: list[str] = []
        self.capture_errors: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        self.operations.append(f"{operator}{list(map(_describe_argument, tree_leaves((args, kwargs))))}")
        is_on_device = {
            tensor.device.type == self.device_type for tensor in _list_tensors((args, kwargs, result))
        }
        # `lift_fresh` receives the result of torch.tensor(), whose copy from the host is not dispatched.
        is_upload = operator.overloadpacket is aten.lift_fresh and not result.is_cpu
        if _is_data_dependent(operator, args):
            self.capture_errors.append(f"it reads tensor values on the host ({operator})")
        elif is_upload or (len(is_on_device) > 1 and operator.overloadpacket in _COPY_OPERATORS):
            self.capture_errors.append(f"it copies a tensor between the host and the device ({operator})")
        elif is_on_device == {False} and operator._schema.is_mutable:
            self.capture_errors.append(f"it modifies a tensor on the host ({operator})")
        return result


def trace_operations(function: Callable[[], Any], device: torch.device) -> Trace:
    """Call `function`, which computes on `device`, and return its trace."""
    with torch.compiler.set_stance("force_eager"), _Tracer(device) as tracer:
        function()
    return Trace(tracer.operations, next(iter(tracer.capture_errors), None))
