"""Evaluation of models without a run: class matching, checkpoints, FGSM and feature SSIM."""

import argparse
import json

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import SUPPORT_DIRECTORY, main, run_expecting_error
from hypothesis import given
from hypothesis import strategies as st
from networks import create_color_classifier
from PIL import Image
from reference_logits import NORMALIZATION, compute_reference_logits
from references import compute_reference_ssim, generate_color_classes, generate_images, save_class_directories
from torch import nn

from dalideg import InputError, degrade, sweep
from dalideg.data.split import Split
from dalideg.evaluation.samples import sample_stratified_ids

CUSTOM_MODEL_FLAGS = [
    "--model",
    f"{SUPPORT_DIRECTORY}/networks.py:create_color_classifier",
    "--mean",
    0.5,
    "--std",
    0.5,
    "--levels",
    50,
    "--split",
    "all",
]


@pytest.fixture(autouse=True)
def disable_report_plots(monkeypatch):
    monkeypatch.setattr("dalideg.report.page.build_section_plots", lambda *_: ())


@pytest.fixture
def data_flags(tmp_path):
    images, labels = generate_color_classes(12, classes=2)
    save_class_directories(tmp_path / "data", images, np.array(["a red", "b green"])[labels])
    return ["--data", tmp_path / "data"]


class FixedImageNetModel(nn.Module):
    """Has ImageNet metadata, and always ranks tench (0), great white shark (2), then tiger shark (3)."""

    pretrained_cfg = {"mean": [0.5] * 3, "std": [0.5] * 3, "input_size": [3, 8, 8], "num_classes": 1000}  # noqa: RUF012

    def forward(self, images):
        logits = images.new_zeros(len(images), 1000)
        logits[:, [0, 2, 3]] = logits.new_tensor([3, 2, 1])
        return logits


def test_synsets_map_to_outputs_and_unmatched_classes_are_rejected(tmp_path):
    def sweep_top1_top3(names, **options):
        save_class_directories(
            directory := tmp_path / "".join(names), generate_images(len(names), 8, 8), names
        )
        return (
            sweep(FixedImageNetModel(), directory, "blur", [1], split="all", **options)
            .loc[0, ["top1", "top3"]]
            .tolist()
        )

    sharks = ["n01484850", "n01491361_tiger_shark"]
    assert sweep_top1_top3(sharks) == [0, 1] and sweep_top1_top3(sharks, restrict_classes=True) == [0.5, 1]
    assert sweep_top1_top3(["cat", "dog", "eel"], class_map={"cat": 0, "dog": 0, "eel": 500}) == [
        2 / 3,
        2 / 3,
    ]
    assert sweep_top1_top3(["fish"], class_map={"fish": "n01440764"}) == [1, 1]
    for names, message in (
        (["cat", "dog"], "cannot be matched"),
        (["0", "1"], "numbered 0 to 1"),
        (["n00000001"], "beyond"),
    ):
        with pytest.raises(InputError, match=message):
            sweep_top1_top3(names)
    with pytest.raises(InputError, match="lacks 1 of"):
        sweep_top1_top3(["cat", "dog"], class_map={"cat": 1})


def test_eval_loads_wrapped_checkpoints_and_rejects_mismatched_ones(data_flags, tmp_path, capsys):
    state_dict = create_color_classifier(2).state_dict()
    swapped = {key: value.flip(0) for key, value in state_dict.items()}
    saved = {
        "wrapped": {
            "state_dict": {f"module.{key}": value for key, value in state_dict.items()},
            "args": argparse.Namespace(a=1),
        },
        "two": {"model": state_dict, "ema": swapped},
        "renamed": {"fc.weight": state_dict["2.weight"]},
        "more": create_color_classifier(3).state_dict(),
        "whole": create_color_classifier(2),
        "swapped": swapped,
    }
    for name, content in saved.items():
        torch.save(content, tmp_path / name)
    (tmp_path / "map.csv").write_text("Classes\n\nFolder;Output\na red;1.0\nb green;0\n")

    def build_eval_arguments(name, *flags):
        return [
            "eval",
            *CUSTOM_MODEL_FLAGS,
            *data_flags,
            "--weights",
            tmp_path / name,
            "--out",
            tmp_path / f"out {name}",
            *flags,
        ]

    for name, message in {
        "two": "under model and ema",
        "renamed": "2.weight is missing; fc.weight is not in the model",
        "more": "2.weight has shape (3, 3), but the model expects (2, 3)",
        "whole": "more than tensors",
        "swapped": "no better than chance",
    }.items():
        assert (
            message in run_expecting_error(capsys, *build_eval_arguments(name))
            and not (tmp_path / f"out {name}" / "curve.csv").exists()
        )
    for name, *flags in (["wrapped"], ["two:ema", "--class_map", tmp_path / "map.csv"]):
        assert main(*build_eval_arguments(name, *flags)) == 0
        assert pd.read_csv(tmp_path / f"out {name}" / "curve.csv")["top1"].tolist() == [1, 1]


def test_multi_model_eval_decodes_once_and_matches_timm_preprocessing(tmp_path, monkeypatch):
    import timm

    from dalideg.data.decoder import Decoder

    models = {
        name: timm.create_model(name).eval() for name in ("test_resnet", "test_byobnet", "test_efficientnet")
    }
    for model, overrides in zip(
        models.values(), ({}, {"mean": (0.1,) * 3}, {"crop_mode": "squash", "crop_pct": 0.9}), strict=True
    ):
        model.pretrained_cfg = models["test_resnet"].pretrained_cfg | {"input_size": (3, 32, 32)} | overrides
        nn.init.normal_(model.get_classifier().weight, std=10)
    monkeypatch.setattr(timm, "create_model", lambda name, **_: models[name])
    images = [generate_images(1, 40 + 9 * index, 60, index)[0] for index in range(6)]
    save_class_directories(tmp_path / "data", images, ["n01440764"] * 3 + ["n01484850"] * 3)
    decoded, decode = [], Decoder.decode
    monkeypatch.setattr(
        Decoder, "decode", lambda self, files, parts: decoded.extend(files.ids) or decode(self, files, parts)
    )
    # Saving the report's example images would decode them again.
    monkeypatch.setattr("dalideg.tasks.classify.scorer.save_example_images", lambda *_: None)
    names = ",".join(f"timm/{name}" for name in models)
    flags = [
        "--data",
        tmp_path / "data",
        "--levels",
        9,
        "--limit",
        4,
        "--device",
        "cpu",
        "--out",
        tmp_path / "out",
    ]
    assert main("eval", "--model", names, *flags) == 0 and len(decoded) == 4
    for name, model in models.items():
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        logits = model(torch.stack([transform(Image.fromarray(images[sample_id])) for sample_id in decoded]))
        assert pd.read_csv(tmp_path / "out" / name / "curve.csv")["loss"][0] == pytest.approx(
            nn.functional.cross_entropy(logits, torch.tensor([0, 0, 2, 2])).item(), rel=1e-3
        )
    assert (
        json.loads((tmp_path / "out" / name / "sweep.json").read_text())["data"]["stratified_sample_of"] == 6
    )
    assert "a stratified sample of 6" in (tmp_path / "out" / "report.html").read_text()


@given(
    counts=st.lists(st.integers(1, 30), min_size=1, max_size=9),
    limit=st.integers(1, 120),
    seed=st.integers(0, 9),
)
def test_limit_samples_each_class_proportionally(counts, limit, seed):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    ids = sample_stratified_ids(Split("", None, np.arange(len(labels)), labels, ()), limit, seed)
    assert len(set(ids)) == len(ids) == min(limit, len(labels))
    expected_counts = np.array(counts) * len(ids) / len(labels)
    assert (np.abs(np.bincount(labels[ids], minlength=len(counts)) - expected_counts) < 1).all()


def test_fgsm_and_feature_ssim_match_reference(model, data, device):
    images, labels = torch.from_numpy(data[0]).permute(0, 3, 1, 2), torch.from_numpy(data[1])
    table = sweep(model, data, "fgsm", [2], features="last", batch_size=20, device=device, **NORMALIZATION)
    assert all(parameter.grad is None for parameter in model.parameters())
    mean, std = (torch.tensor(values)[:, None, None] for values in NORMALIZATION.values())
    inputs = ((images / 255 - mean) / std).requires_grad_()
    nn.functional.cross_entropy(model.eval()(inputs), labels).backward()
    attacked = (images + 2 * inputs.grad.sign()).clamp(0, 255)
    logits = compute_reference_logits(model, attacked.byte().permute(0, 2, 3, 1).numpy())
    assert table["top1"].tolist() == [1, pytest.approx((logits.argmax(1) == labels).float().mean().item())]
    assert table["top1"][1] < 0.9
    errors = (attacked - images).square().mean((1, 2, 3))
    assert table["psnr"][1] == pytest.approx((10 * (255**2 / errors).log10()).mean().item(), abs=1e-3)

    table = sweep(model, data, "noise", [40], features="0", batch_size=20, device=device, **NORMALIZATION)
    clean, noisy = (
        compute_reference_logits(model[0], batch).numpy()
        for batch in (data[0], degrade(data[0], "noise", 40, seed=0))
    )
    expected = [
        compute_reference_ssim(a, b, np.ones(7), np.ptp(b)) for a, b in zip(noisy, clean, strict=True)
    ]
    assert table["feature_ssim"].tolist() == pytest.approx([1, np.mean(expected)], abs=1e-4)


def test_sweep_restores_buffers_of_layers_that_ignore_eval_mode(model, data):
    model[1].train = lambda mode: None
    sweep(model, data, "blur", [1], **NORMALIZATION)
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()


def test_chain_is_swept_by_severity_or_over_grid(model, data):
    def compute_expected_loss(levels):
        logits = compute_reference_logits(model, degrade(data[0], "blur+jpeg", levels))
        return pytest.approx(nn.functional.cross_entropy(logits, torch.from_numpy(data[1])).item(), rel=1e-3)

    assert sweep(model, data, "blur+jpeg", [0.2], **NORMALIZATION)["loss"][1] == compute_expected_loss(
        (1, 81)
    )
    grid = sweep(model, data, "blur+jpeg", grid=2, **NORMALIZATION)
    assert grid[["level", "level2"]][1:].values.tolist() == [[2.5, 51], [2.5, 1], [5, 51], [5, 1]]
    assert grid["loss"][2] == compute_expected_loss((2.5, 1))
