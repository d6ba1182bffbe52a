"""Measure a model's size and latency, which the report shows beside its scores."""

import time

import msgspec
import torch
from torch import nn

from dalideg.models.placement import create_dummy_input
from dalideg.runs.sweep_metadata import ModelCost, SweepMetadata

MIN_REPEATS, MAX_REPEATS = 3, 15
TIME_BUDGET_SECONDS = 0.5


def _measure_latency_seconds(model: nn.Module, image: torch.Tensor) -> float:
    """Return the shortest time of a forward pass on `image`, which other processes disturb least."""
    durations: list[float] = []
    while len(durations) <= MIN_REPEATS or (
        len(durations) <= MAX_REPEATS and sum(durations[1:]) < TIME_BUDGET_SECONDS
    ):
        start = time.perf_counter()
        model(image)
        if image.is_cuda:
            torch.cuda.synchronize(image.device)
        durations.append(time.perf_counter() - start)
    return min(durations[1:])


def add_model_cost(metadata: SweepMetadata, model: nn.Module, device: torch.device) -> SweepMetadata:
    """Return `metadata` with the parameter count and, for a fixed input size, the latency at batch size 1."""
    cost = ModelCost(sum(parameter.numel() for parameter in model.parameters()))
    if input_size := metadata.preprocessing.get("input_size"):
        latency = _measure_latency_seconds(model, create_dummy_input(tuple(input_size), device)[:1])
        thread_count = torch.get_num_threads()
        hardware = f"{thread_count} CPU thread{'s' * (thread_count > 1)}"
        if (metadata.model.device or device.type) == "cuda":
            hardware = torch.cuda.get_device_name(device)
        cost = ModelCost(cost.parameters, round(1000 * latency, 3), hardware)
    return msgspec.structs.replace(metadata, cost=cost)
