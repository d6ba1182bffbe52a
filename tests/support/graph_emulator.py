"""CUDA graphs on a CPU: record operators with their tensors and scalars, and replay them without Python."""

from importlib import import_module

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.initial_contents = {}  # of each storage, by address

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in list_tensors((args, kwargs)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.initial_contents:
                self.initial_contents[storage.data_ptr()] = storage, storage.clone()
        result = operator(*args, **kwargs)
        if (
            operator.namespace == "aten"
            and not operator.is_view
            and torch.Tag.inplace_view not in operator.tags
        ):
            self.calls.append((operator, args, kwargs, result))
        return result


class EmulatedRecorder:
    """A replacement for CudaRecorder. As with CUDA, recording has no effect, and addresses are fixed."""

    def __init__(self, device):
        pass

    def record_graph(self, function, warm_up):
        warm_up()
        with torch.random.fork_rng([]), _OperatorLog() as log:
            output = function()
        for storage, content in log.initial_contents.values():
            storage.copy_(content)

        @torch.no_grad()
        def replay():
            with torch.autocast("cpu", enabled=False):
                for operator, args, kwargs, recorded in log.calls:
                    results = operator(*args, **kwargs)
                    for buffer, result in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                        if isinstance(buffer, torch.Tensor) and isinstance(result, torch.Tensor):
                            buffer.data.copy_(result)
            return output

        return replay


def enable_graphs(monkeypatch):
    """Give a CPU the graphs and the optimizers of a GPU."""
    from dalideg.models.graphs import function
    from dalideg.training import optimizers

    monkeypatch.setitem(function.RECORDERS, "cpu", EmulatedRecorder)
    monkeypatch.setattr(optimizers, "FUSED_DEVICE_TYPES", ("cpu", "cuda"))
    monkeypatch.setattr("timm.optim._helpers._get_capturable_supported_devices", lambda **_: ["cpu", "cuda"])
    monkeypatch.setattr(import_module("timm.optim.nadamw"), "_resolve_foreach", lambda *_, **__: True)
