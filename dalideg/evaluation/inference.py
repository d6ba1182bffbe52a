"""Put models in eval mode on a device for the duration of a context, then restore their state."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from dalideg.base.precision import autocast, disable_tf32
from dalideg.models.placement import create_dummy_input, move_to_device

_INFERENCE_LOCK = threading.RLock()  # threads share a model's training flag and torch's TF32 flags

# Pixels per forward pass. A CPU thread's activations should fit its cache, and a GPU needs many images.
BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 256 * 224**2}  # on a CPU, per thread
MAX_BATCH_SIZES = {"cpu": 128, "cuda": 2048}
FULL_BATCH_GPU_BYTES = 30 << 30  # a GPU with less memory gets a proportionally smaller batch


class InferenceContext(NamedTuple):
    """The device and precision of an evaluation. `cleanup` unwinds when the evaluation ends."""

    device: torch.device
    precision: str
    cleanup: ExitStack

    def set_up_model(self, model: nn.Module, shape: tuple[int, ...]) -> torch.Tensor:
        """Select the model's memory format. Return a dummy batch of images of (C, H, W) `shape`."""
        dummy_input = create_dummy_input(shape, self.device)
        torch.clear_autocast_cache()
        hook = move_to_device(model, dummy_input)
        torch.clear_autocast_cache()  # it may hold weights in the memory format tried first
        if hook:
            self.cleanup.callback(hook.remove)
        return dummy_input

    def select_batch_size(self, requested: int | None, size: tuple[int, ...]) -> int:
        """Return `requested`, or else a power of two that suits the device and images of (H, W) `size`."""
        if requested:
            return requested
        image_count = BATCH_PIXELS[self.device.type] / math.prod(size)
        if self.device.type == "cuda":
            memory_bytes = torch.cuda.get_device_properties(self.device).total_memory
            image_count *= min(memory_bytes / FULL_BATCH_GPU_BYTES, 1)
        else:
            image_count *= max(torch.get_num_threads(), 2)
        return min(2 ** int(math.log2(max(image_count, 1))), MAX_BATCH_SIZES[self.device.type])

    def compile_model(self, model: nn.Module, batch_size: int) -> Callable[[torch.Tensor], Any]:
        """Return a forward function compiled for `batch_size`. Other batch sizes run eagerly."""
        from torch._inductor import config

        # Frozen weights are constants of the compiled code, which must not outlive them.
        torch.compiler.reset()
        self.cleanup.callback(torch.compiler.reset)
        self.cleanup.enter_context(config.patch(freezing=True))
        compiled_model = torch.compile(model, dynamic=False)
        return lambda images: (compiled_model if len(images) == batch_size else model)(images)


@contextmanager
def inference_context(
    models: Iterable[nn.Module], device: torch.device, precision: str
) -> Iterator[InferenceContext]:
    """Run `models` on `device` in eval mode, with autocast to `precision` and without gradients or TF32."""
    with _INFERENCE_LOCK, torch.no_grad(), disable_tf32(), ExitStack() as cleanup:
        for model in models:
            cleanup.enter_context(_temporary_eval_mode(model, device))
        with autocast(device, precision):
            yield InferenceContext(device, precision, cleanup)


@contextmanager
def _temporary_eval_mode(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move `model` to `device` in eval mode. On exit, restore its parameters, buffers and training flags."""
    training_flags = [(module, module.training) for module in model.modules()]
    parameters = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters()]
    # Clone the buffers, because a layer may ignore eval mode and update its running statistics.
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        model.zero_grad()
        model.to(device).eval()
        yield
    finally:
        for parameter, data, gradient in parameters:
            parameter.data = data
            parameter.grad = gradient
        for module, name, buffer, saved_value in buffers:
            if not torch.equal(buffer, saved_value):
                buffer.copy_(saved_value)
            setattr(module, name, buffer)
        for module, training in training_flags:
            module.training = training
