"""Multi-label training and scoring, and the ranking scores of binary classifiers."""

import numpy as np
import onnx
import pandas as pd
import pytest
import scenes
import torch
from command_line import SUPPORT_DIRECTORY, main
from onnx import helper
from torchmetrics.functional import classification as reference

import dalideg
from dalideg.evaluation import ranking
from dalideg.evaluation.bootstrap import sample_bootstrap_weights

IMAGES, OBJECTS = scenes.generate_scenes(30)
IMAGES = np.array([image[:32, :32] for image in IMAGES])
TARGETS = np.array(
    [
        [any(entry[0] == label and entry[1] < 32 for entry in entries) for label in range(3)]
        for entries in OBJECTS
    ]
)
FACTORY = f"{SUPPORT_DIRECTORY}/scenes.py:create_tagger"


@pytest.fixture(scope="module")
def table_file(tmp_path_factory):
    root = tmp_path_factory.mktemp("tags")
    scenes.save_images(root, IMAGES)
    rows = [
        f"{index:03}.png,{'|'.join(np.array(scenes.CLASSES)[row])}\n" for index, row in enumerate(TARGETS)
    ]
    (root / "labels.csv").write_text("path,labels\n" + "".join(rows))
    return root / "labels.csv"


def test_scores_equal_torchmetrics_and_the_task_is_inferred(table_file, device):
    table = dalideg.sweep(
        dalideg.create_model(FACTORY), table_file, "noise", [60], split="all", device=device
    )
    targets = torch.tensor(TARGETS)
    for row, level in zip(table.itertuples(), (None, 60), strict=True):
        logits = scenes.ColorTagger()(
            torch.tensor(dalideg.degrade(IMAGES, "noise", level, seed=0)).permute(0, 3, 1, 2) / 255
        )
        assert row.map == pytest.approx(
            reference.multilabel_average_precision(logits.double(), targets.long(), 3).item()
        )
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, targets.float(), reduction="sum"
        )
        assert row.loss == pytest.approx(losses.item() / 30, rel=1e-4)
    assert table["f1"].iloc[0] == 1 > table["map"].iloc[1]
    from_arrays = dalideg.sweep(
        dalideg.create_model(FACTORY), (IMAGES, TARGETS), "noise", [60], device=device
    )
    pd.testing.assert_frame_equal(from_arrays, table)


def test_training_learns_and_its_run_is_scored_on_held_out_images(table_file, tmp_path, capsys):
    model = f"{SUPPORT_DIRECTORY}/networks.py:create_model_without_batch_norm"
    flags = [
        "--model",
        model,
        "--method",
        "clean",
        "--pad",
        0,
        "--epochs",
        25,
        "--lr",
        0.05,
        "--device",
        "cpu",
        "--precision",
        32,
    ]
    assert main("train", "--task", "multilabel", "--data", table_file, "--out", tmp_path, *flags) == 0
    log = pd.read_csv(tmp_path / "log.csv")
    assert log["train_f1"].iloc[-1] > 0.8 > log["train_f1"].iloc[0]
    table = dalideg.sweep(dalideg.load_model(tmp_path), table_file, "jpeg", [10])
    assert table["n"].iloc[0] == 3 and table["f1"].iloc[0] == pytest.approx(log["test_f1"].iloc[-1])
    capsys.readouterr()
    assert main("predict", tmp_path, table_file.parent, "--out", tmp_path / "classes.csv") == 0
    predictions = pd.read_csv(tmp_path / "classes.csv")
    assert (predictions["rank"] > 1).any() and (predictions.query("rank > 1")["probability"] > 0.5).all()


def test_new_head_starts_at_the_class_frequencies(table_file, tmp_path):
    flags = ["--model", "tiny-cnn", "--epochs", 1, "--lr", 0, "--device", "cpu", "--precision", 32]
    assert main("train", "--task", "multilabel", "--data", table_file, "--out", tmp_path, *flags) == 0
    bias = list(dalideg.load_model(tmp_path).parameters())[-1]
    np.testing.assert_allclose(bias.detach().sigmoid(), TARGETS.mean(0)[::-1], atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_ranking_scores_equal_torchmetrics_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    is_positive = random.random(60) < 0.4
    scores = (random.integers(8, size=60) + 2 * is_positive) / 10
    weights = sample_bootstrap_weights(60)[:, :3]
    for counts, actual in zip(
        weights.T, ranking.compute_average_precisions(scores, is_positive, weights), strict=True
    ):
        pair = (torch.tensor(np.repeat(values, counts.astype(int))) for values in (scores, is_positive * 1))
        assert actual == pytest.approx(reference.binary_average_precision(*pair).item())
    false_rates, true_rates, _ = reference.binary_roc(torch.tensor(scores), torch.tensor(is_positive * 1))
    for rate in (0, 0.1, 0.33, 1):
        assert ranking.compute_true_positive_rate(scores, is_positive, rate) == pytest.approx(
            true_rates[false_rates <= rate].max().item()
        )


@pytest.mark.parametrize(
    ("classes", "options", "positive"),
    [
        (["fake", "real"], {}, 0),
        (["0_real", "1_fake"], {}, 1),
        (["cat", "dog"], {"positive_class": "cat"}, 0),
    ],
)
def test_binary_sweep_ranks_the_positive_class(classes, options, positive):
    def classify(images):
        return images.mean((2, 3))[:, :2] - 2

    labels = TARGETS[:, 1] * 1
    table = dalideg.sweep(
        classify,
        (IMAGES, labels),
        "blur",
        [1],
        mean=0,
        std=1,
        classes=classes,
        false_positive_rate=[0.2],
        **options,
    )
    probabilities = classify(torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255).softmax(1)[:, positive]
    targets = torch.tensor(labels == positive).long()
    false_rates, true_rates, _ = reference.binary_roc(probabilities, targets)
    assert table["average_precision"].iloc[0] == pytest.approx(
        reference.binary_average_precision(probabilities, targets).item()
    )
    assert table["tpr_at_fpr_0.2"].iloc[0] == pytest.approx(true_rates[false_rates <= 0.2].max().item())


@pytest.mark.parametrize("evidence", ["property", "config", "sigmoid", "flag"])
def test_onnx_multi_label_logits_get_a_sigmoid(evidence, tmp_path):
    nodes = [helper.make_node("GlobalMaxPool", ["images"], ["logits"])]
    nodes += [helper.make_node("Sigmoid", ["logits"], ["probabilities"])] * (evidence == "sigmoid")
    images, *outputs = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 3, side, side])
        for name, side in [("images", 32), *((node.output[0], 1) for node in nodes)]
    )
    graph = helper.make_model(
        helper.make_graph(nodes, "tagger", [images], outputs),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 17)],
    )
    if evidence == "property":
        helper.set_model_props(graph, {"output_kind": "multi-label logits"})
    if evidence == "config":
        (tmp_path / "config.json").write_text('{"problem_type": "multi_label_classification"}')
    onnx.save(graph, tmp_path / "tagger.onnx")
    model = dalideg.create_model(str(tmp_path / "tagger.onnx"), pretrained=True)
    options = {"output_kind": "multi-label-logits"} if evidence == "flag" else {}
    table = dalideg.sweep(model, (IMAGES, np.arange(30) % 3), "blur", [1], mean=0.5, std=0.25, **options)
    logits = torch.tensor(IMAGES.max((1, 2, 3)) / 255 - 0.5) / 0.25
    assert table["confidence"].iloc[0] == pytest.approx(logits.sigmoid().mean().item())


def test_clean_predictions_that_are_all_positive_are_no_reference():
    model, model.pretrained_cfg = scenes.create_tagger()
    with pytest.raises(dalideg.InputError, match="mAP would always be 1"):
        dalideg.sweep(model, [np.full((32, 32, 3), 255, np.uint8)] * 3, "blur", [1], task="multilabel")
