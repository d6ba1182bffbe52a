"""Hugging Face and ONNX models, factories that load weights, custom metrics, and unlabeled data."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
import transformers
from command_line import main, run_expecting_error
from PIL import Image
from references import generate_images, save_class_directories
from torch import nn

import dalideg
from dalideg.models.metadata import get_metadata

PHOTOS = [generate_images(1, 41 + 6 * index, 90 - 3 * index, index)[0] for index in range(9)]
CLASSES = ["owl", "cat", "dog"]


def save_tiny_vit(directory, model_class):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        image_size=32,
        initializer_range=0.5,
        id2label=dict(enumerate(CLASSES)),
    )
    model_class(config).save_pretrained(directory)
    transformers.BitImageProcessor(
        size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}
    ).save_pretrained(directory)
    return directory


def test_local_hugging_face_model_matches_pipeline_and_trains(tmp_path):
    model = save_tiny_vit(tmp_path / "vit", transformers.ViTForImageClassification)
    for split, photos in (("test", PHOTOS[:6]), ("train", PHOTOS[6:])):
        save_class_directories(tmp_path / "data" / split, photos, (CLASSES * 2)[: len(photos)])
    flags = ["--model", model, "--data", tmp_path / "data"]
    assert main("eval", *flags, "--levels", 9, "--out", tmp_path / "out", "--report", "false") == 0
    results = transformers.pipeline("image-classification", str(model), device="cpu")(
        list(map(Image.fromarray, PHOTOS[:6]))
    )
    probabilities = [
        next(entry["score"] for entry in predictions if entry["label"] == name)
        for predictions, name in zip(results, CLASSES * 2, strict=True)
    ]
    loss = pd.read_csv(tmp_path / "out" / "curve.csv")["loss"][0]
    assert loss == pytest.approx(-np.log(probabilities).mean(), abs=1e-5)
    assert main("train", *flags, "--pretrained", "--lr", 1e-12, "--epochs", 1, "--out", tmp_path / "run") == 0
    model.rename(tmp_path / "moved")
    assert dalideg.sweep(dalideg.load_model(tmp_path / "run"), tmp_path / "data", "jpeg", [9])["loss"][
        0
    ] == pytest.approx(loss, abs=0.02)


def test_hugging_face_custom_code_requires_trust_code(tmp_path, capsys):
    model = save_tiny_vit(tmp_path / "vit", transformers.ViTForImageClassification)
    config = json.loads((model / "config.json").read_text()) | {
        "model_type": "mine",
        "auto_map": {"AutoConfig": "code.Config"},
    }
    (model / "config.json").write_text(json.dumps(config))
    (model / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust_code" in run_expecting_error(
        capsys, "eval", "--model", model, "--data", "digits", "--out", tmp_path / "out"
    )
    assert not (tmp_path / "ran").exists()


def test_unlabeled_data_is_scored_by_agreement_or_embedding_cosine(tmp_path):
    save_class_directories(tmp_path, PHOTOS, ["uploads"] * 9)
    for name, model_class, score in (
        ("a", transformers.ViTForImageClassification, "agreement"),
        ("b", transformers.ViTModel, "cosine"),
    ):
        model = dalideg.create_model(str(save_tiny_vit(tmp_path / name, model_class)), pretrained=True).eval()
        table = dalideg.sweep(model, tmp_path / "uploads", "blur", [3], out=tmp_path / "out" / name)
        cropped = np.array([get_metadata(model).crop_config.processor(photo) for photo in PHOTOS])
        mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        clean, blurred = (
            model((torch.tensor(batch).permute(0, 3, 1, 2) / 255 - mean) / std)
            for batch in (cropped, dalideg.degrade(cropped, "blur", 3))
        )
        expected = (
            clean.argmax(1) == blurred.argmax(1)
            if score == "agreement"
            else torch.cosine_similarity(clean, blurred)
        )
        assert list(table)[4] == score and table[score].tolist() == pytest.approx(
            [1, expected.float().mean().item()], abs=1e-5
        )
    assert main("report", tmp_path / "out", "--out", tmp_path / "page") == 0


@pytest.mark.parametrize(("shape", "order"), [((4, 16, 16, 3), (1, 2)), (("n", 3, 16, 16), (2, 3))])
def test_onnx_model_matches_torch_in_either_layout_and_batch_size(shape, order, npz, tmp_path):
    import onnx

    size = ",".join(map(str, shape))
    text = f'<ir_version: 8, opset_import: ["": 13]> g (float[{size}] x) => (float[{shape[0]},3] y)'
    text += f"{{ y = ReduceMean <axes = {list(order)}, keepdims = 0> (x) }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    actual = dalideg.sweep(
        dalideg.create_model(str(tmp_path / "m.onnx"), pretrained=True),
        npz,
        "noise",
        [99],
        mean=0.5,
        std=0.2,
        batch_size=7,
    )
    expected = dalideg.sweep(lambda x: (x.mean((2, 3)), None), npz, "noise", [99], mean=0.5, std=0.2)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


def test_factory_with_loaded_weights_and_metadata_needs_no_weights_flag(npz, tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "from torch import nn\n"
        "def untrained(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), "
        "nn.Linear(3, 3, bias=False))\n"
        "def loaded():\n    model = untrained()\n    nn.init.eye_(model[2].weight)\n"
        "    model[2].weight.data[2, :2] = 0.6\n"
        "    return model, dict(mean=[0.4], std=[0.2], input_size=16, crop_pct=1, "
        "label_names=['red', 'green', '=1+1'])\n"
    )
    flags = ["--data", npz, "--levels", 50, "--out", tmp_path / "out", "--report", "false"]
    assert "needs --weights" in run_expecting_error(
        capsys, "eval", "--model", f"{tmp_path}/m.py:untrained", *flags
    )
    assert main("eval", "--model", f"{tmp_path}/m.py:loaded", *flags) == 0
    assert pd.read_csv(tmp_path / "out" / "curve.csv")["top1"][0] > 0.6


def test_torchvision_weights_metadata_reproduces_torchvision_crop():
    from torchvision.models import ResNet50_Weights

    from dalideg.loading.resize import Resizer
    from dalideg.models.metadata import parse_factory_metadata

    weights = ResNet50_Weights.IMAGENET1K_V2
    (resized,) = Resizer(parse_factory_metadata(weights).crop_config, torch.device("cpu"))(PHOTOS[:1])
    transform = weights.transforms(mean=[0], std=[1])
    assert np.abs(resized - 255 * transform(Image.fromarray(PHOTOS[0])).permute(1, 2, 0).numpy()).max() < 1.01


def test_custom_metric_scores_images_at_native_size(tmp_path):
    data = [(photo, Image.fromarray(np.uint8(photo[..., 0] > 128))) for photo in PHOTOS]
    metric = torchmetrics.MetricCollection(
        {"iou": torchmetrics.JaccardIndex("binary"), "right": torchmetrics.Accuracy("binary")}
    )
    table = dalideg.sweep(
        lambda x: {"out": (x[:, 0] > 128.5 / 255).int(), "aux": None},
        data,
        "jpeg",
        [5],
        metric=metric,
        out=tmp_path,
    )
    actual, target = (
        np.concatenate([dalideg.degrade(photo, "jpeg", level)[..., 0].ravel() > 128 for photo in PHOTOS])
        for level in (5, None)
    )
    assert table["iou"].tolist() == pytest.approx([1, (actual & target).sum() / (actual | target).sum()])
    assert (
        main("report", tmp_path, "--out", tmp_path)
        == main("check", tmp_path, "--metric", "right", "--min", 0.5)
        == 0
    )


def test_custom_accuracy_metric_equals_top1(npz):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    table = dalideg.sweep(
        model, npz, "noise", [200], mean=0, std=1, metric=torchmetrics.Accuracy("multiclass", num_classes=3)
    )
    np.testing.assert_allclose(table["multiclass_accuracy"], table["top1"], atol=1e-6)
