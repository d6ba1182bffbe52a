"""A graphed function returns what the eager function returns, whether or not it can be captured."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from graph_emulator import EmulatedRecorder, enable_graphs
from torch import nn

from dalideg.base.errors import InputError
from dalideg.models.graphs import function
from dalideg.models.graphs.function import GraphedFunction
from dalideg.models.graphs.tracing import trace_operations

GLOBAL_STATE = {"call_count": 0}


@pytest.fixture(autouse=True)
def emulate_graphs(monkeypatch):
    enable_graphs(monkeypatch)


class Hazard(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function, self.call_count, self.total = forward, 0, torch.zeros(())
        self.generator = np.random.default_rng(0)

    def forward(self, values):
        return self.function(self, values)


def count_in_attribute(module, values):
    module.call_count += 1
    return values * (module.call_count > 6)


def count_in_global(module, values):
    GLOBAL_STATE["call_count"] += 1
    return values * (GLOBAL_STATE["call_count"] > 6)


def rebind_tensor(module, values):
    module.total = module.total + values.sum()
    return values + module.total


HAZARDS = {
    "branch": (lambda _, values: values * 2 if values.sum() > 20 else values, "reads tensor values"),
    "mask": (lambda _, values: values[values > 5].sum(), "reads tensor values"),
    "unique": (lambda _, values: values.unique().sum(), "reads tensor values"),
    "random": (lambda _, values: values * (random.random() > 0.001), "random numbers on the host"),
    "numpy": (lambda _, values: values * (np.random.rand() > 0.001), "random numbers on the host"),
    "generator": (lambda module, values: values * float(module.generator.random() > 0.001), "Python state"),
    "attribute": (count_in_attribute, "Python state"),
    "global": (count_in_global, "Python state"),
    "rebinding": (rebind_tensor, "Python state"),
    "outside torch": (lambda _, values: torch.from_numpy(values.cpu().numpy() * 2).to(values), "because"),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_unsafe_function_runs_eagerly_and_reports_the_reason(name, device, caplog):
    forward, reason = HAZARDS[name]
    results = []
    for mode in (False, "auto"):
        random.seed(0)
        np.random.seed(0)
        GLOBAL_STATE["call_count"] = 0
        model = Hazard(forward)
        graphed = GraphedFunction(model, model, torch.device(device), mode, "the model")
        results.append([graphed(torch.arange(3.0, device=device) + call).tolist() for call in range(9)])
    assert results[0] == results[1] and not graphed.replay_count
    (message,) = caplog.messages
    assert message.startswith("The model runs without a CUDA graph") and reason in message


def test_replays_match_eager_outputs_state_and_random_numbers_for_each_shape(device, caplog):
    eager = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device).requires_grad_(False)
    model = copy.deepcopy(eager)
    graphed = GraphedFunction(model, model, torch.device(device), True, "the model")
    outputs = {eager: [], graphed: []}
    for forward, results in outputs.items():
        torch.manual_seed(0)
        results += [forward(torch.randn(5 + call % 2, 3, device=device)) for call in range(12)]
    torch.testing.assert_close(outputs[graphed], outputs[eager], rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert graphed.replay_count == 6 and not caplog.messages


def test_required_graph_raises_with_the_reason(device):
    model = Hazard(HAZARDS["branch"][0])
    graphed = GraphedFunction(model, model, torch.device(device), True, "the model")
    with pytest.raises(InputError, match="cannot run as a CUDA graph, because it reads tensor values"):
        for _ in range(2):
            graphed(torch.ones(3, device=device))


def test_state_that_other_code_changes_disables_the_graph(monkeypatch, caplog):
    monkeypatch.setattr(function, "VERIFICATION_INTERVAL", 4)
    model = Hazard(lambda module, values: values * module.call_count)
    graphed = GraphedFunction(model, model, torch.device("cpu"), True, "the model")
    for _ in range(6):
        graphed(torch.ones(()))
    model.call_count = 5
    assert [graphed(torch.ones(())).item() for _ in range(3)] == [5, 5, 5]
    assert "after 3 replays, because its Python state changes between calls" in caplog.text


@pytest.mark.parametrize("fault", ["stale output", "lost update", "exception"])
def test_faulty_graph_is_discarded_and_leaves_the_state_correct(fault, monkeypatch, caplog):
    def record_faulty_graph(self, recorded_function, warm_up):
        if fault == "exception":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: torch.ones(2) * (fault == "lost update")

    def accumulate(module, values):
        module.total.add_(values.sum())
        return values

    monkeypatch.setattr(EmulatedRecorder, "record_graph", record_faulty_graph)
    model = Hazard(accumulate)
    graphed = GraphedFunction(model, model, torch.device("cpu"), "auto", "the model")
    assert [graphed(torch.ones(2)).tolist() for _ in range(5)] == [[1, 1]] * 5 and model.total == 10
    assert ("not permitted" if fault == "exception" else "differs from the eager result") in caplog.text


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (lambda values: torch.ones(3).to(values.device), "copies a tensor"),
        (lambda values: torch.ones(3).add_(1), "modifies a tensor on the host"),
        (lambda values: values[values.argsort()] * torch.tensor(2.0), None),
    ],
)
def test_trace_finds_work_on_the_host(operation, reason):
    values = torch.ones(3, device="meta")
    error = trace_operations(lambda: operation(values), values.device).capture_error
    assert error is None if reason is None else reason in error


@pytest.mark.cuda
def test_graph_survives_the_destruction_of_another_graph():
    model = nn.Linear(4096, 64).cuda().requires_grad_(False)
    values = torch.randn(64, 4096, device="cuda")
    kept, destroyed = (GraphedFunction(model, model, values.device, True, "the model") for _ in range(2))
    for _ in range(4):
        torch.testing.assert_close(kept(values), destroyed(values))
    del destroyed
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(kept(values), model(values))


@pytest.mark.cuda
def test_gpu_remains_usable_after_a_failed_capture(caplog):
    def synchronize(_, values):
        torch.cuda.current_stream().synchronize()
        return nn.functional.dropout(values, 0.5)

    for forward, replay_count in ((synchronize, 0), (lambda _, values: nn.functional.dropout(values), 2)):
        model = Hazard(forward)
        graphed = GraphedFunction(model, model, torch.device("cuda"), "auto", "the model")
        for _ in range(5):
            assert graphed(torch.ones(10_000, device="cuda")).mean().item() == pytest.approx(1, abs=0.1)
        assert graphed.replay_count == replay_count
    assert "capturing it failed" in caplog.text
