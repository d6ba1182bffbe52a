"""Exports, predictions, and the standard corruption benchmarks."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import main, run_expecting_error
from networks import create_color_classifier
from PIL import Image
from references import generate_color_classes, save_class_directories

import dalideg
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.tasks.classify.mce import ALEXNET_ERRORS


def test_exported_models_and_predict_match_the_loaded_model(run, tmp_path):
    import onnxruntime

    images = generate_color_classes(5)[0]
    model, pixels = dalideg.load_model(run), torch.from_numpy(images).permute(0, 3, 1, 2)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = model((pixels / 255 - mean) / std).detach()
    assert main("export", "model", run, "--out", tmp_path / "out") == 0
    (onnx_logits,) = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx").run(
        None, {"images": pixels.numpy()}
    )
    for logits in (
        torch.from_numpy(onnx_logits),
        torch.export.load(tmp_path / "out" / "model.pt2").module()(pixels),
        model(pixels),
    ):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert main("export", "model", run, "--out", tmp_path / "out") == 2

    paths = save_class_directories(tmp_path / "files", images, ["x"] * 5)
    preprocess = runpy.run_path(tmp_path / "out" / "preprocess.py")["preprocess"]
    np.testing.assert_array_equal(list(map(preprocess, paths)), pixels)
    assert main("predict", run, tmp_path / "files", "--out", tmp_path / "p.csv") == 0
    table = pd.read_csv(tmp_path / "p.csv")
    assert table["path"].tolist() == list(map(str, paths))
    assert table["class"].tolist() == [["red", "green", "'=1+1"][label] for label in expected.argmax(1)]
    np.testing.assert_allclose(table["probability"], expected.softmax(1).amax(1), atol=1e-4)


def test_exported_data_matches_the_sweep_inputs(run, npz, tmp_path, monkeypatch):
    monkeypatch.setitem(DEGRADATIONS, "box", None)
    (tmp_path / "plug.py").write_text(
        "import dalideg\ndalideg.register_filter('box', lambda n: [1] * int(n), [3, 5])"
    )
    flags = [
        run,
        "--degradation",
        "box+noise",
        "--levels",
        0.9,
        "--limit",
        9,
        "--seed",
        4,
        "--plugin",
        tmp_path / "plug.py",
    ]
    assert main("export", "data", *flags, "--out", tmp_path / "set") == main("eval", *flags) == 0
    directory = tmp_path / "set" / "box+noise-0.9"
    manifest = pd.read_csv(directory / "manifest.csv")
    expected = dalideg.degrade(
        np.load(npz)["test_x"][manifest["id"]], "box+noise", (5, 45), seed=4, ids=manifest["id"]
    )
    np.testing.assert_array_equal([Image.open(directory / name) for name in manifest["path"]], expected)
    repeated_sweep = dalideg.sweep(dalideg.load_model(run), directory / "manifest.csv", "blur", [0])
    assert repeated_sweep["loss"][0] == pytest.approx(pd.read_csv(run / "curve.csv")["loss"][1], rel=1e-3)

    assert main("eval", *flags[:3], "--grid", 2, *flags[5:]) == 0
    del DEGRADATIONS["box"]  # a report needs no plugin
    assert main("report", run, "--out", run) == 0 and (run / "plots" / "box+noise-grid1.svg").is_file()
    assert len(pd.read_csv(run / "grid.csv")) == 5 and len(pd.read_csv(run / "curve.csv")) == 2


def generate_misclassified_images(severity):
    """Return ten images and their labels; the first `severity` have the other class's color."""
    images, labels = generate_color_classes(10, classes=2)
    images[:severity] = images[:severity, ..., [1, 0, 2]]
    return images, labels


def test_cifar_c_reports_mce_only_with_every_corruption(run, tmp_path, capsys):
    data = tmp_path / "CIFAR-10-C"
    data.mkdir()
    images, labels = map(np.concatenate, zip(*map(generate_misclassified_images, range(1, 6)), strict=True))
    np.save(data / "labels.npy", labels.astype(np.uint8))
    for name in (*ALEXNET_ERRORS, "spatter"):
        np.save(data / f"{name}.npy", images if name != "spatter" else images[..., [1, 0, 2]])
    assert main("eval", run, "--data", data) == 0 and "mCE 30.0" in capsys.readouterr().out
    errors = pd.read_csv(run / "CIFAR-10-C" / "corruptions.csv")
    assert errors["error"][:5].tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5])
    assert set(errors.query("trained_on")["corruption"]) == {"jpeg_compression"}
    assert "already holds" in run_expecting_error(capsys, "eval", run, "--data", data)
    for name in list(ALEXNET_ERRORS)[1:]:
        (data / f"{name}.npy").unlink()
    assert main("eval", run, "--data", data, "--out", tmp_path / "part") == 0
    assert "No mCE, since these are missing: shot_noise; impulse" in capsys.readouterr().out
    assert json.loads((tmp_path / "part" / "corruptions.json").read_text())["mce"] is None


def test_imagenet_c_is_relative_to_alexnet_and_is_not_cropped_again(tmp_path, monkeypatch):
    import timm

    model = torch.nn.Sequential(*create_color_classifier(1000))
    model.pretrained_cfg = {"mean": [0] * 3, "std": [1] * 3, "input_size": [3, 16, 16], "crop_pct": 0.25}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    for severity in range(1, 6):
        images, labels = generate_misclassified_images(severity)
        images[:, 5:11, 5:11] = (0, 0, 255)  # all that a second crop would keep
        images = images.repeat(14, axis=1).repeat(14, axis=2)
        save_class_directories(
            tmp_path / "one" / str(severity), images, np.array(["n01440764", "n01443537"])[labels], ".jpg"
        )
    (tmp_path / "c" / "blur").mkdir(parents=True)
    for name in ALEXNET_ERRORS:
        (tmp_path / "c" / ("blur" if "blur" in name else "") / name).symlink_to(tmp_path / "one")
    assert (
        main("eval", "--model", "timm/test_resnet", "--data", tmp_path / "c", "--out", tmp_path / "out") == 0
    )
    mce = json.loads((tmp_path / "out" / "corruptions.json").read_text())["mce"]
    assert mce == pytest.approx(100 * np.mean([0.3 / error for error in ALEXNET_ERRORS.values()]))
