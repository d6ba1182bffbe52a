"""Let the loader's GPU path run on a CPU: "cuda" tensors are host tensors, and streams do nothing."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from dalideg.engines.dali.runner import PipelineRunner, convert_to_pixels, copy_to_torch


class Stream:
    """A stream, or an event. The host has finished all work before it is asked to wait."""

    def wait_stream(self, stream):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def to_host(value):
    return torch.device("cpu") if isinstance(value, torch.device) else value


def redirect_to_host(function):
    def call(*arguments, pin_memory=False, **options):
        return function(*map(to_host, arguments), **{name: to_host(value) for name, value in options.items()})

    return call


def patch_cuda_device(monkeypatch, launch, total_memory=1 << 33):
    """Make `torch.device("cuda", 0)` usable by the loader, with `launch` in place of `gpu.launch`."""
    monkeypatch.setattr("dalideg.kernels.gpu.launch", launch)
    monkeypatch.setattr("dalideg.loading.loader.resolve_device", torch.device)
    monkeypatch.setattr("dalideg.base.transfer._get_prefetch_stream", lambda device: Stream())
    for owner, name in ((torch, "empty"), (torch, "tensor"), (torch.Tensor, "to")):
        monkeypatch.setattr(owner, name, redirect_to_host(getattr(owner, name)))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=total_memory)
    )

    class HostRunner(PipelineRunner):
        """DALI's CPU back end, whose output for a GPU is marked to become a tensor."""

        def __init__(self, graph, device):
            super().__init__(graph, torch.device("cpu"))
            self.is_for_gpu = device.type == "cuda"

        def __call__(self, **inputs):
            images = super().__call__(**inputs)
            convert = (
                partial(copy_to_torch, device=torch.device("cpu")) if self.is_for_gpu else convert_to_pixels
            )
            return SimpleNamespace(
                shape=images.shape, as_reshaped_tensor=lambda shape: convert(images.as_reshaped_tensor(shape))
            )

    monkeypatch.setattr("dalideg.engines.dali.runner.PipelineRunner", HostRunner)
    monkeypatch.setattr("dalideg.engines.dali.runner.convert_to_pixels", lambda pixels: pixels)
