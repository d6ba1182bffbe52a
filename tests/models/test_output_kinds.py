"""Users' outputs are read as what they are, and an edited model is not taken for the old one."""

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import main, run_expecting_error
from references import generate_color_classes
from torch import nn

import dalideg
from dalideg.data.split import Split
from dalideg.degradations.user_code import digest_of_function
from dalideg.evaluation.metrics import StepMetrics
from dalideg.tasks.classify.classes import get_imagenet_synsets, match_classes_to_outputs

DATA = generate_color_classes(12)
OPTIONS = {"mean": 0.5, "std": 0.25, "device": "cpu"}


def compute_logits(batch):
    return 2 * batch.mean((2, 3))


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1),
        lambda logits: logits[:, :, None, None],
        lambda logits: logits.softmax(1)[:, None],
    ],
)
def test_probabilities_and_extra_axes_give_the_curve_of_logits(convert):
    expected = dalideg.sweep(compute_logits, DATA, "noise", [30], **OPTIONS)
    curve = dalideg.sweep(lambda batch: convert(compute_logits(batch)), DATA, "noise", [30], **OPTIONS)
    pd.testing.assert_frame_equal(curve, expected, atol=1e-5)


def test_multi_label_outputs_get_no_softmax():
    clean = dalideg.sweep(lambda batch: compute_logits(batch).sigmoid(), DATA, "blur", [1], **OPTIONS).iloc[0]
    probabilities = compute_logits((torch.tensor(DATA[0]).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).sigmoid()
    loss = nn.functional.binary_cross_entropy(probabilities, torch.eye(3)[DATA[1]], reduction="sum") / 12
    assert [clean["confidence"], clean["loss"]] == pytest.approx(
        [probabilities.amax(1).mean().item(), loss.item()], abs=1e-4
    )


def test_random_model_is_refused():
    with pytest.raises(dalideg.InputError, match="two forward passes"):
        dalideg.sweep(lambda batch: compute_logits(batch) + torch.randn(3), DATA, "blur", [1], **OPTIONS)


def export_two_outputs(path, names, sign=1):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(sign * torch.eye(3, 512))

        def forward(self, images):
            features = images.mean((2, 3)) @ self.weight
            return features, features[:, :3]

    torch.onnx.export(Network().eval(), (torch.zeros(1, 3, 16, 16),), path, output_names=names, verbose=False)


def test_onnx_outputs_are_chosen_by_name_and_external_weights_identify_the_model(
    npz, tmp_path, capsys, device
):
    path = tmp_path / "model.onnx"
    flags = ["--data", npz, "--mean", 0, "--std", 1, "--levels", 50, "--report", "false", "--device", device]
    flags += ["--classes", "red,green,=1+1", "--out", tmp_path / "out"]
    export_two_outputs(path, ["first", "second"])
    assert "choose one" in run_expecting_error(capsys, "eval", "--model", path, *flags)
    assert main("eval", "--model", f"{path}:second", *flags) == 0
    assert pd.read_csv(tmp_path / "out" / "curve.csv")["top3"][0] == 1
    graph = path.read_bytes()
    export_two_outputs(path, ["first", "second"], sign=-1)
    assert path.read_bytes() == graph
    assert (
        main("eval", "--model", f"{path}:second", *flags) == 2 and "another model" in capsys.readouterr().err
    )


def test_mean_applies_only_to_the_models_that_lack_one(npz, tmp_path):
    (tmp_path / "models.py").write_text(
        "from torch import nn\n"
        "def bare(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"
        "def described(): return bare(), {'mean': 0.1, 'std': 0.2, 'input_size': 16}\n"
    )
    models = ",".join(f"{tmp_path}/models.py:{name}" for name in ("bare", "described"))
    flags = ["--data", npz, "--classes", "red,green,=1+1", "--mean", 0.5, "--std", 1, "--levels", 50]
    assert main("eval", "--model", models, *flags, "--out", tmp_path / "out") == 0
    means = [
        pd.read_json(path, typ="series")["preprocessing"]["mean"]
        for path in sorted(tmp_path.glob("out/*/sweep.json"))
    ]
    assert means == [[0.5], [0.1]]
    assert str(tmp_path.name) not in (tmp_path / "out" / "report.html").read_text()


def test_digest_follows_structure_and_constants_in_other_modules(tmp_path, monkeypatch):
    assert digest_of_function(nn.Sequential(nn.ReLU())) == digest_of_function(nn.Sequential(nn.ReLU()).eval())
    assert (
        len({digest_of_function(layer) for layer in (nn.ReLU(), nn.Threshold(1, 0), nn.Threshold(2, 0))}) == 3
    )
    (tmp_path / "mask_constants.py").write_text("MASKS = (255, 254)")
    monkeypatch.syspath_prepend(tmp_path)
    import mask_constants

    def apply_mask(image):
        return image & mask_constants.MASKS[0]

    before = digest_of_function(apply_mask)
    mask_constants.MASKS = (0, 0)
    assert digest_of_function(apply_mask) != before


@pytest.mark.parametrize(
    ("data_classes", "model_classes", "expected"),
    [
        (
            ("n01440764", "n01443537"),
            ["background", "goldfish, Carassius auratus", "tench, Tinca tinca"],
            [2, 1],
        ),
        (("Golden_Retriever", "tabby"), ["tabby, tabby cat", "other", "golden retriever"], [2, 0]),
        (("goldfish", "tench"), None, [1, 0]),
    ],
)
def test_classes_match_by_name_at_any_number_of_outputs(data_classes, model_classes, expected):
    split = Split("test", None, np.arange(2), np.arange(2), data_classes)
    outputs, is_assumed = match_classes_to_outputs(
        split, len(model_classes or get_imagenet_synsets(1000)), model_classes, None, True
    )
    assert outputs.tolist() == expected and not is_assumed


def test_per_class_columns_are_named_by_class():
    class PerClass(nn.Module):
        def update(self, classes):
            self.classes = torch.tensor(classes)

        def compute(self):
            return {"map_per_class": self.classes / 10, "classes": self.classes}

        def reset(self):
            pass

    metrics = StepMetrics(PerClass(), 2, torch.device("cpu"))
    metrics.update(0, [3, 7], None)
    metrics.update(1, [1, 7], None)
    columns = metrics.compute_columns()
    assert columns["map_per_class_7"] == pytest.approx([0.7, 0.7]) and np.isnan(columns["map_per_class_1"][0])
