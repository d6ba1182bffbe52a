"""Fold each batch norm into the convolution before it, without modifying or copying the model."""

import inspect
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_CONVOLUTION_ARGUMENT_COUNT = 7  # as nn.Conv2d passes them: input, weight, bias and four options
_BATCH_NORM_SIGNATURE = inspect.signature(functional.batch_norm)


class _CallLog(TorchFunctionMode):
    """Records each convolution, and the calls that compute with each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions: list[tuple[Any, ...]] = []  # weight, bias and output
        self.consumers: dict[int, list[tuple[Any, ...]]] = defaultdict(list)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.conv2d and len(args) == _CONVOLUTION_ARGUMENT_COUNT:
            self.convolutions.append((*args[1:3], result))
        if result is None or any(isinstance(value, torch.Tensor) for value in tree_leaves(result)):
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, torch.Tensor):
                    self.consumers[id(value)].append((function, args, kwargs or {}))
        return result


class FoldedBatchNorms(TorchFunctionMode):
    """A context in which the model's convolutions have folded weights, and their batch norms do nothing.

    The model must run the same operations for every input.
    """

    def __init__(self, model: nn.Module, dummy_input: torch.Tensor, dtype: torch.dtype) -> None:
        """Find the pairs in a forward pass of the eval-mode `model`. Store their weights as `dtype`."""
        super().__init__()
        self._folded_parameters: dict[int, tuple[torch.Tensor, ...]] = {}  # by the id of the weight
        self._folded_mean_ids: set[int] = set()
        with torch.no_grad(), _CallLog() as log:
            outputs = model(dummy_input)
        use_counts = Counter({key: len(calls) for key, calls in log.consumers.items()})
        use_counts.update(map(id, tree_leaves(outputs)))
        stored_ids = set(map(id, [*model.parameters(), *model.buffers()]))
        for weight, bias, output in log.convolutions:
            if use_counts[id(output)] != 1 or not log.consumers[id(output)]:
                continue
            function, args, kwargs = log.consumers[id(output)][0]
            if function is not functional.batch_norm:
                continue
            call = _BATCH_NORM_SIGNATURE.bind(*args, **kwargs)
            call.apply_defaults()
            _, mean, variance, scale, shift, is_training, _, epsilon = call.args
            if not is_training and all(
                id(key) in stored_ids and use_counts[id(key)] == 1 for key in (weight, mean)
            ):
                folded = fuse_conv_bn_weights(weight, bias, mean, variance, epsilon, scale, shift)
                self._folded_parameters[id(weight)] = tuple(tensor.detach().to(dtype) for tensor in folded)
                self._folded_mean_ids.add(id(mean))

    @property
    def pair_count(self) -> int:
        return len(self._folded_parameters)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.batch_norm and id(args[1]) in self._folded_mean_ids:
            return args[0]
        if function is torch.conv2d and len(args) > 1 and id(args[1]) in self._folded_parameters:
            args = (args[0], *self._folded_parameters[id(args[1])], *args[3:])
        return function(*args, **kwargs or {})
