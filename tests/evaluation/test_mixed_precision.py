"""A mixed-precision sweep equals the 32-bit sweep, with folded batch norm, padding and graphs."""

import logging

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from graph_emulator import enable_graphs
from hypothesis import given
from hypothesis import strategies as st
from references import generate_images
from torch import nn

from dalideg import sweep
from dalideg.evaluation import acceleration
from dalideg.evaluation.inference import InferenceContext
from dalideg.models.folding import FoldedBatchNorms
from dalideg.models.graphs.function import _Graph
from dalideg.tasks.classify.recomputation import Decisions

LEVELS = list(range(2, 62, 3))
OPTIONS = {"mean": [0.5] * 3, "std": [0.25] * 3, "batch_size": 48, "pictures": False}
EXACT_COLUMNS = ["top1", "top3", "top5", "agreement"]


@pytest.fixture
def images():
    return generate_images(100, 8, 8)


@pytest.fixture
def model():
    """Return a classifier whose logits share an offset, so that fp16 rounds them coarsely."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 8))
    model[1].running_var.uniform_(0.2, 1)
    model[4].bias.data.fill_(10)
    return model.eval()


def create_data(model, images):
    """Label each image with its first, third or fifth most likely class, so that every top-k is close."""
    with torch.no_grad():
        logits = model((torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    indices = np.arange(len(images))
    return images, logits.argsort(1, descending=True).numpy()[indices, np.maximum(indices % 6 - 1, 0)]


def test_mixed_sweep_reproduces_32_bit_outcomes_that_fp16_changes(
    model, images, device, tmp_path, monkeypatch, caplog
):
    enable_graphs(monkeypatch)
    monkeypatch.setitem(acceleration.MIN_PADDED_BATCH_SIZES, "cpu", 16)
    replays, run_graph = [], _Graph.run
    monkeypatch.setattr(_Graph, "run", lambda *arguments: replays.append(1) or run_graph(*arguments))
    caplog.set_level(logging.INFO, "dalideg")
    data, options = create_data(model, images), OPTIONS | {"device": device}
    exact = sweep(
        model, data, "noise", LEVELS, precision=32, cuda_graph=False, out=tmp_path / "32", **options
    )
    fp16 = sweep(model, data, "noise", LEVELS, precision="fp16", cuda_graph=False, **options)
    mixed = sweep(model, data, "noise", LEVELS, precision="mixed", out=tmp_path / "mixed", **options)
    assert not fp16[EXACT_COLUMNS].equals(exact[EXACT_COLUMNS]) and not mixed["loss"].equals(exact["loss"])
    pd.testing.assert_frame_equal(mixed[EXACT_COLUMNS], exact[EXACT_COLUMNS], check_exact=True)
    assert (mixed.pop("ece") - exact.pop("ece")).abs().max() < 0.02  # an image may change its bin
    pd.testing.assert_frame_equal(mixed, exact, atol=0.002)
    failures = [pd.read_csv(tmp_path / name / "failures.csv") for name in ("32", "mixed")]
    pd.testing.assert_frame_equal(*failures, atol=1e-5)
    assert len(failures[0]) > 5 and len(replays) > 30
    assert '"precision": "mixed"' in (tmp_path / "mixed" / "sweep.json").read_text()
    assert "Recomputed" in caplog.text and "WARNING" not in caplog.text


def test_mixed_sweep_without_labels_reproduces_agreement_at_native_size(model, device):
    data = generate_images(60, 12, 12), np.zeros(60, int)
    options = OPTIONS | {"ignore_labels": True, "degrade_at": "native", "image_size": 8, "device": device}
    exact, mixed = (
        sweep(model, data, "noise", LEVELS, precision=precision, crop="resized", **options)
        for precision in (32, "mixed")
    )
    assert mixed["agreement"].equals(exact["agreement"]) and not mixed["loss"].equals(exact["loss"])


@pytest.mark.parametrize("fault", ["overflows", "changes its loss", "fails in fp16"])
def test_model_that_fp16_cannot_run_falls_back_to_32_bits(model, images, fault, caplog):
    def reject_fp16(_, inputs):
        assert inputs[0].dtype == torch.float32

    if fault == "fails in fp16":
        model[4].register_forward_pre_hook(reject_fp16)
    else:
        model[4].bias.data.fill_(1e5 if fault == "overflows" else 3000)
        model[4].weight.data *= 100
    data = create_data(model, images)
    exact, mixed = (
        sweep(model, data, "noise", LEVELS[:5], precision=precision, device="cpu", **OPTIONS)
        for precision in (32, "mixed")
    )
    pd.testing.assert_frame_equal(mixed, exact, atol=0.01)
    assert mixed[EXACT_COLUMNS].equals(exact[EXACT_COLUMNS]) and fault in caplog.text


@pytest.mark.parametrize(("has_batch_statistics", "expected_sizes"), [(False, [10, 32, 8]), (True, [10] * 5)])
def test_batches_span_levels_unless_the_model_uses_batch_statistics(
    model, images, has_batch_statistics, expected_sizes
):
    model[1] = nn.BatchNorm2d(4, track_running_stats=not has_batch_statistics)
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    data, options = (images[:10], np.arange(10) % 8), OPTIONS | {"batch_size": 32, "device": "cpu"}
    together = sweep(model, data, "noise", LEVELS[:4], **options)
    assert [size for size in sizes if size > 2] == expected_sizes
    alone = sweep(model, data, "noise", LEVELS[2:3], **options)
    assert together["loss"][3] == pytest.approx(alone["loss"][1], rel=1e-5)


@pytest.mark.parametrize(("min_flops", "is_compiled"), [(1, True), (1e12, False)])
def test_long_sweep_compiles_and_survives_a_compiler_failure(
    model, images, min_flops, is_compiled, monkeypatch, caplog
):
    def fail_to_compile(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(InferenceContext, "compile_model", fail_to_compile)
    monkeypatch.setattr(acceleration, "MIN_COMPILED_PASS_COUNT", 0)
    monkeypatch.setitem(acceleration.MIN_COMPILED_FLOPS, "cpu", min_flops)
    table = sweep(model, create_data(model, images), "noise", [5], precision="mixed", device="cpu", **OPTIONS)
    assert table["top5"][0] == 1 and ("no C++ compiler" in caplog.text) == is_compiled


@given(st.integers(0, 10**6), st.integers(2, 9))
def test_errors_below_the_margin_change_no_outcome(seed, class_count):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(200, class_count, generator=generator, dtype=torch.float64)
    labels, clean_predictions = torch.randint(class_count, (2, 200), generator=generator)
    signs = torch.randint(2, logits.shape, generator=generator)

    def compute_outcomes(values):
        hits = values.argsort(1, descending=True) == labels[:, None]
        return torch.stack([*(hits[:, :k].any(1) for k in (1, 3, 5)), values.argmax(1) == clean_predictions])

    margins = Decisions.from_logits(logits, labels, clean_predictions).margins[:, None]
    assert torch.equal(compute_outcomes(logits + 0.99 * margins * signs), compute_outcomes(logits))
    assert not torch.equal(compute_outcomes(logits + 1.01 * margins * signs), compute_outcomes(logits))


class BranchedBlock(nn.Module):
    """Only `folded` feeds nothing but its batch norm, and is called once."""

    def __init__(self):
        super().__init__()
        self.folded, self.branched, self.repeated = (nn.Conv2d(3, 3, 1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

    def forward(self, images):
        features = self.branched(self.norms[0](self.folded(images)))
        return self.repeated(self.norms[2](self.repeated(self.norms[1](features) + features)))


@pytest.mark.parametrize(("name", "pair_count"), [("branched", 1), ("test_efficientnet", None)])
def test_folding_preserves_the_outputs(name, pair_count):
    torch.manual_seed(0)
    model = (BranchedBlock() if name == "branched" else timm.create_model(name)).eval()
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for tensor in (
        tensor for norm in norms for tensor in (*norm.parameters(), norm.running_var, norm.running_mean)
    ):
        tensor.data.uniform_(0.5, 1.5)
    images = torch.randn(2, 3, 16, 16)
    folding = FoldedBatchNorms(model, torch.zeros_like(images), torch.float32)
    with folding:
        actual = model(images)
    torch.testing.assert_close(actual, model(images), rtol=1e-4, atol=1e-4)
    assert folding.pair_count == (pair_count or len(norms))
