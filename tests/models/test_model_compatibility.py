"""Compatibility with external models: class order, outputs, preprocessing and checkpoints."""

import argparse
import collections
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from command_line import FAST_TRAINING_FLAGS, SUPPORT_DIRECTORY, main, run_expecting_error
from networks import ViewFlattenClassifier, create_color_classifier, create_dropout_model
from PIL import Image
from reference_logits import NORMALIZATION
from references import generate_color_classes, generate_images, save_class_directories
from safetensors.torch import save_file
from torch import nn

from dalideg import InputError, sweep
from dalideg.base.precision import resolve_precision
from dalideg.loading.resize import Resizer
from dalideg.models.checkpoints import load_weights
from dalideg.models.metadata import ModelMetadata


class GrayLevelClassifier(nn.Module):
    """Predicts the class whose index is the image's gray level."""

    def __init__(self, num_classes):
        super().__init__()
        self.num_classes = num_classes

    def forward(self, images):
        return nn.functional.one_hot(images[:, 0, 0, 0].round().long(), self.num_classes).float()


@pytest.mark.parametrize("numbers", [range(12), range(1, 6)])
def test_numbered_class_directories_require_class_order(tmp_path, numbers):
    from torchvision.datasets import ImageFolder

    paths = save_class_directories(tmp_path, generate_images(len(numbers), 4, 4), numbers)
    outputs = ImageFolder(tmp_path).class_to_idx
    for path in paths:
        Image.new("RGB", (4, 4), (outputs[path.parent.name],) * 3).save(path)
    options = {"split": "all", "mean": 0, "std": 1 / 255}
    with pytest.raises(InputError, match="class_order numeric or text"):
        sweep(GrayLevelClassifier(len(numbers)), tmp_path, "blur", [1], **options)
    assert (
        sweep(GrayLevelClassifier(len(numbers)), tmp_path, "blur", [1], class_order="text", **options)[
            "top1"
        ][0]
        == 1
    )


def test_single_logit_scores_class_1_against_class_0():
    data, model = generate_color_classes(10, classes=2), create_color_classifier(1)
    model[2].weight.data[0] = torch.tensor([1.0, -1, 0])
    options = {"mean": 0.5, "std": 0.5}
    assert sweep(model, data, "blur", [1], **options)["top1"].tolist() == [0, 0]
    model[2].weight.data *= -1
    assert sweep(nn.Sequential(model, nn.Flatten(0)), data, "blur", [1], **options)["top1"].tolist() == [1, 1]
    curves = [
        sweep(variant, data, "blur", [1], **options)
        for variant in (model, nn.Sequential(model, nn.Sigmoid()))
    ]
    pd.testing.assert_frame_equal(*curves, atol=1e-5)


def test_timm_metadata_is_trusted_only_with_published_weights(tmp_path):
    data, model = generate_color_classes(3), timm.create_model("test_resnet")
    with pytest.raises(InputError, match="mean and std"):
        sweep(model, data)
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    overlay = {"file": str(tmp_path / "w.safetensors")}
    published = timm.create_model("test_resnet", pretrained=True, pretrained_cfg_overlay=overlay)
    assert sweep(published, data, "blur", [1], class_map={"0": 0, "1": 1, "2": 2})["n"][0] == 3


def test_clean_pixels_match_timm_for_every_preprocessing_variant():
    configs = {}
    for name in timm.list_pretrained():
        config = timm.models.get_pretrained_cfg(name).to_dict()
        _, height, width = config["input_size"]
        kind = config["interpolation"], config["crop_mode"], np.sign(config["crop_pct"] - 1), height == width
        configs.setdefault(kind, config)
    images = [
        generate_images(1, *size)[0] for size in ((375, 500), (500, 333), (900, 280), (90, 700), (40, 31))
    ]
    for config in configs.values():
        reference_transform = timm.data.create_transform(
            **timm.data.resolve_data_config(pretrained_cfg=config), normalize=False
        )
        for resized, image in zip(
            Resizer(ModelMetadata.from_dict(config).crop_config, torch.device("cpu"))(images),
            images,
            strict=True,
        ):
            np.testing.assert_array_equal(
                resized, reference_transform(Image.fromarray(image)).permute(1, 2, 0), str(config)
            )


def test_fine_tuning_at_negligible_lr_preserves_crop_head_and_scores(tmp_path, monkeypatch):
    original_create_model = timm.create_model

    def create_seeded_model(name, pretrained, **options):
        with torch.random.fork_rng():
            torch.manual_seed(options.get("num_classes") or 1000)
            model = original_create_model(name, **options)
            nn.init.normal_(model.fc.weight, std=10)
        return model

    monkeypatch.setattr(timm, "create_model", create_seeded_model)
    for split in ("train", "test"):
        images = [generate_images(1, 50 + index, 70, index + 9 * len(split))[0] for index in range(4)]
        save_class_directories(tmp_path / "data" / split, images, ["n01484850", "n01491361_tiger_shark"] * 2)
    flags = ["--model", "timm/test_resnet", "--data", tmp_path / "data"]
    assert main("eval", *flags, "--levels", 50, "--out", tmp_path / "before") == 0
    assert (
        main("train", *flags, "--pretrained", "--epochs", 2, "--lr", 1e-12, "--out", tmp_path / "after") == 0
    )
    assert (
        main("eval", tmp_path / "after", "--levels", 50)
        == main("train", "--resume", "--out", tmp_path / "after")
        == 0
    )
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / name / "curve.csv") for name in ("before", "after"))
    )


class AttributeDict(dict):
    pass


class CallOnUnpickle:
    def __init__(self, function, path):
        self.call = function, (str(path),)

    def __reduce__(self):
        return self.call


def test_load_weights_reads_trainer_checkpoints_without_executing_code(tmp_path):
    trained_model, marker_path = create_dropout_model(3), tmp_path / "marker"
    weights = trained_model.state_dict()
    extras = {
        "hyper_parameters": AttributeDict(lr=0.1, root=Path("data")),
        "best": np.float64(0.9),
        "history": np.arange(3),
        "args": argparse.Namespace(a=1),
        "counts": collections.defaultdict(list, a=[1]),
        "optimizer_states": [torch.optim.AdamW(trained_model.parameters()).state_dict()],
        "marker": CallOnUnpickle(np.savez, marker_path),
    }
    for content in (
        {
            "state_dict": {f"net.{key}": value for key, value in weights.items()}
            | {"loss.weight": torch.ones(3)},
            **extras,
        },
        torch.optim.swa_utils.AveragedModel(trained_model).state_dict(),
        {"state": {"model": {f"model._orig_mod.{key}": value for key, value in weights.items()}}},
    ):
        torch.save(content, tmp_path / "w.ckpt")
        load_weights(model := create_dropout_model(3), "net", str(tmp_path / "w.ckpt"))
        torch.testing.assert_close(model.state_dict(), weights)
    torch.save({"model": weights, "marker": CallOnUnpickle(os.mkdir, marker_path)}, tmp_path / "w.ckpt")
    with pytest.raises(InputError, match=r"posix\.mkdir"):
        load_weights(model, "net", str(tmp_path / "w.ckpt"))
    assert [path.name for path in tmp_path.iterdir()] == ["w.ckpt"]


def test_model_that_flattens_with_view_trains_and_sweeps(npz, tmp_path):
    model = ViewFlattenClassifier(3)
    assert sweep(model, generate_color_classes(4), "blur", [1], **NORMALIZATION)["n"][0] == 4
    assert not model._forward_pre_hooks and model.convolution.weight.is_contiguous()
    assert (
        main(
            "train",
            "--data",
            npz,
            *FAST_TRAINING_FLAGS,
            "--model",
            f"{SUPPORT_DIRECTORY}/networks.py:ViewFlattenClassifier",
            "--out",
            tmp_path,
        )
        == 0
    )
    assert main("eval", tmp_path, "--levels", 5) == 0


def test_train_rejects_bf16_where_cpu_gradients_are_wrong(npz, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dalideg.base.precision.has_cpu_feature", lambda name: True)
    assert resolve_precision("auto", torch.device("cpu")) == "32"
    flags = ["--data", npz, "--model", "timm/test_resnet", "--precision", "bf16", "--device", "cpu"]
    assert "--precision 32" in run_expecting_error(capsys, "train", *flags, "--out", tmp_path)


def test_concurrent_sweeps_agree_and_restore_state():
    model, data = create_dropout_model(3), generate_color_classes(60)
    before = torch.backends.cudnn.allow_tf32
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(
            lambda _: sweep(model, data, "noise", batch_size=8, **NORMALIZATION), range(3)
        )
    assert all(first.equals(other) for other in others)
    assert model.training and torch.backends.cudnn.allow_tf32 == before


def test_sweep_rejects_inapplicable_and_misspelled_options():
    for options, message in (
        ({"tile": -4}, "tile is for models that restore"),
        ({"spilt": "all"}, "did you mean split"),
    ):
        with pytest.raises(InputError, match=message):
            sweep(create_color_classifier(3), generate_color_classes(3), **options, **NORMALIZATION)
