"""Speed up a model's forward pass: fp16, folded batch norm, compilation and CUDA graphs."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dalideg.base.errors import InputError
from dalideg.evaluation.inference import InferenceContext
from dalideg.models.folding import FoldedBatchNorms
from dalideg.models.graphs.function import GraphedFunction
from dalideg.models.graphs.tracing import trace_operations
from dalideg.models.outputs import get_main_output

logger = logging.getLogger("dalideg")

Forward = Callable[[torch.Tensor], Any]

# Each new batch size costs a GPU a kernel selection and a graph, so short batches are padded to few sizes.
MIN_PADDED_BATCH_SIZES = {"cuda": 16}
# The work from which a sweep compiles by default: 2.4 million passes of ResNet-50 at 224 px.
MIN_COMPILED_FLOPS = {"cuda": 2e16}
MIN_COMPILED_PASS_COUNT = 10_000  # below it, the operations are not counted


def _create_noise_images(dummy_input: torch.Tensor) -> torch.Tensor:
    noise = torch.rand(dummy_input.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return dummy_input + noise.to(dummy_input.device)


def are_samples_independent(model: nn.Module, dummy_input: torch.Tensor) -> bool:
    """Return whether an image's outputs are unaffected by the other images of its batch."""
    images = _create_noise_images(dummy_input)
    try:
        first = get_main_output(model(images.clone()))[0].float().clone()
        images[1] = 1 - 3 * images[1]
        second = get_main_output(model(images))[0].float()
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return bool((first - second).abs().max() <= 1e-4 * first.abs().max())


def has_fast_fp16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7


def repays_compilation(model: nn.Module, dummy_input: torch.Tensor, pass_count: int) -> bool:
    """Return whether `pass_count` forward passes of one image are enough work to repay torch.compile."""
    if dummy_input.device.type not in MIN_COMPILED_FLOPS or pass_count < MIN_COMPILED_PASS_COUNT:
        return False
    with FlopCounterMode(display=False) as counter:
        model(dummy_input)
    total_flops = counter.get_total_flops() / len(dummy_input) * pass_count
    return total_flops >= MIN_COMPILED_FLOPS[dummy_input.device.type]


def build_fp16_forward(
    model: nn.Module,
    dummy_input: torch.Tensor,
    inference: InferenceContext,
    batch_size: int,
    compiles: bool | None,
    pass_count: int,
) -> Forward | None:
    """Return the forward pass under fp16 autocast, or None if the model fails in it or ignores it.

    With `compiles` None, compile if `pass_count` passes repay it and the compiler works.
    """

    def wrap_in_autocast(forward: Forward, folding: FoldedBatchNorms | None = None) -> Forward:
        def run_in_fp16(images: torch.Tensor) -> Any:
            with torch.autocast(images.device.type, torch.float16), folding or nullcontext():
                return get_main_output(forward(images))

        return run_in_fp16

    try:
        is_static = not trace_operations(lambda: model(dummy_input), inference.device).capture_error
        folding = FoldedBatchNorms(model, dummy_input, torch.float16) if is_static else None
        eager_forward = wrap_in_autocast(model, folding if folding and folding.pair_count else None)
        images = _create_noise_images(dummy_input)
        if torch.equal(eager_forward(images.clone()).float(), get_main_output(model(images)).float()):
            return None
    except Exception as error:
        logger.warning("The sweep runs in 32 bits, because the model fails in fp16: %s", _summarize(error))
        return None
    if compiles is False:
        return eager_forward
    try:
        if not (compiles or (is_static and repays_compilation(model, dummy_input, pass_count))):
            return eager_forward
        compiled_forward = wrap_in_autocast(inference.compile_model(model, batch_size))  # this folds too
        compiled_forward(_pad_batch(dummy_input[:1], batch_size))
    except Exception as error:
        if compiles:
            raise InputError(f"torch.compile failed: {_summarize(error)}") from error
        logger.warning("The sweep is not compiled, because torch.compile failed: %s", _summarize(error))
        return eager_forward
    return lambda images: (compiled_forward if len(images) == batch_size else eager_forward)(images)


def _summarize(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


def _pad_batch(images: torch.Tensor, size: int) -> torch.Tensor:
    """Append copies of the last image, in channels-last format."""
    rows = images.permute(0, 2, 3, 1)
    return torch.cat([rows, rows[-1:].expand(size - len(rows), -1, -1, -1)]).permute(0, 3, 1, 2)


def pad_short_batches(forward: Forward, device: torch.device, batch_size: int) -> Forward:
    """Round each batch up to a power of two or to `batch_size`. The samples must be independent."""
    if device.type not in MIN_PADDED_BATCH_SIZES:
        return forward

    def run_padded(images: torch.Tensor) -> Any:
        size = min(max(1 << (len(images) - 1).bit_length(), MIN_PADDED_BATCH_SIZES[device.type]), batch_size)
        if size <= len(images):
            return forward(images)
        return get_main_output(forward(_pad_batch(images, size)))[: len(images)]

    return run_padded


def capture_forward(
    forward: Forward, model: nn.Module, device: torch.device, mode: str | bool, description: str
) -> Forward:
    """Return `forward` as a GraphedFunction, under the `cuda_graph` setting `mode`."""

    def run_without_cast_cache(images: torch.Tensor) -> torch.Tensor:
        # A graph must not read autocast's cached weights, which are freed when the cache is cleared.
        was_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(was_enabled and not graphed.is_enabled)
        try:
            return get_main_output(forward(images))
        finally:
            torch.set_autocast_cache_enabled(was_enabled)

    graphed = GraphedFunction(run_without_cast_cache, model, device, mode, description)
    return graphed if graphed.is_enabled else forward
