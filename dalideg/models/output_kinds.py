"""Detect whether a model returns logits or probabilities, and convert either to logits."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any

import torch

from dalideg.base.errors import InputError
from dalideg.models.outputs import get_main_output

_MIN_PROBABILITY = 1e-30  # keeps the logarithm of an exact zero finite


class OutputKind(StrEnum):
    LOGITS = "logits"  # log-probabilities are logits too
    PROBABILITIES = "probabilities"
    MULTI_LABEL_LOGITS = "multi-label logits"
    MULTI_LABEL_PROBABILITIES = "multi-label probabilities"
    EMBEDDING = "embedding"

    @property
    def is_multi_label(self) -> bool:
        return self in (OutputKind.MULTI_LABEL_LOGITS, OutputKind.MULTI_LABEL_PROBABILITIES)


def flatten_outputs(outputs: Any) -> torch.Tensor:
    """Return a model's main output as (N, C), from (N,) or from a shape such as (N, C, 1, 1)."""
    tensor = get_main_output(outputs)
    return tensor[:, None] if tensor.ndim == 1 else tensor.flatten(1)


def convert_to_logits(outputs: Any, kind: OutputKind) -> torch.Tensor:
    """Return (N, C) float32 logits. A single logit becomes that of class 1, beside a zero for class 0."""
    rows = flatten_outputs(outputs).float()
    if kind == OutputKind.PROBABILITIES:
        return rows.clamp(min=_MIN_PROBABILITY).log()
    if kind == OutputKind.MULTI_LABEL_PROBABILITIES:
        rows = rows.clamp(min=_MIN_PROBABILITY).log() - (1 - rows).clamp(min=_MIN_PROBABILITY).log()
    return (
        torch.nn.functional.pad(rows, (1, 0)) if rows.shape[1] == 1 and kind != OutputKind.EMBEDDING else rows
    )


def compute_probabilities(logits: torch.Tensor, kind: OutputKind) -> torch.Tensor:
    return logits.sigmoid() if kind.is_multi_label else logits.softmax(1)


def _run_probe(model: Callable[[torch.Tensor], Any], dummy_input: torch.Tensor, gain: float) -> torch.Tensor:
    """Return the outputs for two noisy images of opposite colors, or for zeros if the model rejects those."""
    noise = torch.rand(dummy_input.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    colors = torch.tensor([[1.0, 0.0, -1.0], [-1.0, 0.5, 1.0]])[:, :, None, None]
    try:
        outputs = model(dummy_input + gain * (noise + colors).to(dummy_input.device))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        outputs = model(dummy_input)
    return flatten_outputs(outputs).float()


@torch.no_grad()
def check_deterministic(model: Callable[[torch.Tensor], Any], dummy_input: torch.Tensor) -> None:
    """Raise InputError if two passes over the same images disagree, which would distort a sweep's scores."""
    first, second = (_run_probe(model, dummy_input, 1) for _ in range(2))
    if (first - second).abs().max() > 0.01 * first.abs().max():
        raise InputError(
            "two forward passes on the same images give different outputs; put the model in eval mode, "
            "and turn off its dropout or random masking"
        )


@torch.no_grad()
def detect_output_kind(
    model: Callable[[torch.Tensor], Any], dummy_input: torch.Tensor, declared_kind: str | None
) -> OutputKind:
    """Return `declared_kind`, or else infer the kind from the outputs on ordinary and on extreme inputs."""
    if declared_kind:
        return OutputKind(declared_kind)
    batches = []
    for gain in (1, -1, 1e2, -1e4):
        rows = _run_probe(model, dummy_input, gain)
        batches.append(rows[rows.isfinite().all(1)])
        if ((batches[-1] < 0) | (batches[-1] > 1)).any():
            return OutputKind.LOGITS
    rows = torch.cat(batches)
    if not len(rows):
        return OutputKind.LOGITS
    if rows.shape[1] > 1 and ((rows.sum(1) - 1).abs() < 0.02).all():
        return OutputKind.PROBABILITIES
    return OutputKind.LOGITS if (rows == rows[0]).all() else OutputKind.MULTI_LABEL_PROBABILITIES
