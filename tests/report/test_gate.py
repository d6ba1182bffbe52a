"""`dalideg check`, and the report's verdict and failure lists."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import main, run_expecting_error
from references import generate_images, save_class_directories
from scipy import stats
from test_report import write_fake_sweep

import dalideg
from dalideg.report.baseline import compare_changes
from dalideg.report.series import build_cohorts, read_runs
from dalideg.report.verdict import build_verdict


def test_check_exit_status_distinguishes_pass_fail_and_invalid_input(tmp_path, capsys):
    new = write_fake_sweep(tmp_path / "new", levels=[90, 50, 10])  # 50 of 60, and 34 at quality 10
    assert main("check", new, "--at", "jpeg=50,clean", "--min", 50 / 60) == 0
    assert main("check", new, "--at", "jpeg=10..50", "--min", 0.7, "--json", tmp_path / "out.json") == 1
    assert "| new | jpeg=10 | top1 0.5667 | min 0.7 | **FAIL** |" in capsys.readouterr().out
    assert [outcome["passed"] for outcome in json.loads((tmp_path / "out.json").read_text())["checks"]] == [
        True,
        False,
    ]
    for flags, expected_message in (
        (["--at", "jpeg=30", "--min", 0], "not swept at jpeg=30"),
        (["--at", "blur=1", "--min", 0], "unknown degradation"),
        (["--min", 70], "from 0 to 1"),
        (["--min", "nan"], "min"),
        (["--at", "jpeg=50"], "needs min"),
        (["--baseline", write_fake_sweep(tmp_path / "other", images="b", levels=[50])], "other images"),
        (["--baseline", write_fake_sweep(tmp_path / "more", levels=[50, 20])], "jpeg=20"),
    ):
        assert expected_message in run_expecting_error(capsys, "check", new, *flags)


def test_check_applies_yaml_rules_and_baselines(tmp_path, capsys):
    old, worse = (
        write_fake_sweep(tmp_path / "old", levels=[50]),
        write_fake_sweep(tmp_path / "worse", levels=[50], correct_count=35),
    )
    rules = tmp_path / "rules.yaml"
    rules.write_text(f"rules:\n- {{at: clean, min: 0.5}}\n- {{baseline: {old}, tolerance: 0.01}}")
    assert [main("check", directory, "--rules", rules) for directory in (old, worse)] == [0, 1]
    assert (
        main("check", old, "--baseline", worse)
        == main("check", worse, "--baseline", old, "--tolerance", 0.4)
        == 0
    )
    rules.write_text("rules: [{at: clean, minimum: 0.5}]")
    assert "did you mean min" in run_expecting_error(capsys, "check", old, "--rules", rules)


def simulate_gate(random, fall, image_count, level_count=101):
    """Return the status for two models whose errors are correlated across levels and with each other."""
    difficulty, *model_effects = random.normal(size=(3, image_count))
    thresholds = np.linspace(1.0, 0.0, level_count)[:, None]
    old, new = (0.97 * difficulty + 0.24 * effect < thresholds for effect in model_effects)
    new &= random.random(image_count) >= fall / old.mean()
    changes = new.astype(float) - old
    pooled = compare_changes(changes.mean(0), 0.005, 1, margin=0.02)
    half_widths = stats.t.ppf(1 - 0.025 / level_count, image_count - 1) * stats.sem(changes, axis=1)
    return "fail" if (changes.mean(1) + half_widths < -0.005).any() else pooled.status


@pytest.mark.parametrize(
    ("fall", "image_count", "bounds"),
    [
        (0, 300, {"fail": 0.05}),
        (0, 2000, {"fail": 0.05, "inconclusive": 0.05}),
        (0.02, 300, {"pass": 0.05}),
        (0.046, 300, {"pass": 0}),
    ],
)
def test_gate_keeps_its_false_alarm_and_miss_rates(fall, image_count, bounds):
    random = np.random.default_rng(0)
    counts = Counter(simulate_gate(random, fall, image_count) for _ in range(400))
    assert all(counts[status] / 400 <= bound for status, bound in bounds.items())


def test_too_few_images_are_inconclusive_but_the_same_model_passes(tmp_path, capsys):
    old, new = (
        write_fake_sweep(tmp_path / "old", levels=[50]),
        write_fake_sweep(tmp_path / "new", levels=[50], correct_count=49),
    )
    assert main("check", old, "--baseline", old) == 0
    assert main("check", new, "--baseline", old, "--json", tmp_path / "gate.json") == 1
    assert "**Inconclusive**" in capsys.readouterr().out
    assert json.loads((tmp_path / "gate.json").read_text())["checks"][-1]["images_needed"] > 60
    assert main("check", new, "--baseline", old, "--margin", 0.1, "--json", tmp_path / "gate.json") == 0
    for flags in (["--baseline", ""], ["--rules", "", "--min", 0], ["--at", "", "--min", 0]):
        assert "is empty" in run_expecting_error(
            capsys, "check", new, *flags, "--json", tmp_path / "gate.json"
        )
        assert not (tmp_path / "gate.json").exists()


def test_constant_model_neither_passes_nor_wins_without_labels(tmp_path):
    models = {"useful": lambda batch: batch[:, :, 0, 0], "constant": lambda batch: 0 * batch[:, :, 0, 0]}
    for name, model in models.items():
        dalideg.sweep(
            model, list(generate_images(60, 16, 16)), "noise", [50], mean=0, std=1, out=tmp_path / name
        )
    assert [main("check", tmp_path / name, "--baseline", tmp_path / "useful") for name in models] == [0, 1]
    (cohort,) = build_cohorts(read_runs([tmp_path / name for name in models], list(models)))
    assert build_verdict(cohort).pick.label == "useful"


def test_verdict_names_best_model_threshold_and_worst_degradation(tmp_path):
    directories = [
        write_fake_sweep(tmp_path / "a", correct_count=20),
        write_fake_sweep(tmp_path / "b", "--epochs", 9),
        write_fake_sweep(tmp_path / "c", "--epochs", 8, correct_count=49),
    ]
    (cohort,) = build_cohorts(read_runs(directories[:2], ["plain", "boxes"]))
    best_model, threshold, weakest = build_verdict(cohort).answers
    assert (best_model[1], threshold[1], weakest[1]) == (
        "boxes",
        "jpeg quality 31",
        "jpeg",
    ) and "one seed" in best_model[2]
    (cohort,) = build_cohorts(read_runs(directories[1:]))
    assert "cannot tell them apart" in build_verdict(cohort).answers[0][1]


def test_verdict_states_whether_its_mean_includes_clean_images(tmp_path):
    (cohort,) = build_cohorts(read_runs([write_fake_sweep(tmp_path / "labelled", levels=[20])]))
    best_model, threshold, *_ = build_verdict(cohort).answers
    assert "70.0% over clean images and all levels" in best_model[2]  # 50 and 34 of 60
    assert threshold[1] == "not even jpeg quality 20, the mildest swept"

    table = dalideg.sweep(
        lambda x: x[:, :, 0, 0],
        list(generate_images(4, 16, 16)),
        "noise",
        [50],
        mean=0,
        std=1,
        split="all",
        out=tmp_path / "unlabelled",
    )
    (cohort,) = build_cohorts(read_runs([tmp_path / "unlabelled"]))
    assert f"{table['agreement'].iloc[1]:.1%} over all levels." in build_verdict(cohort).answers[0][2]


def test_failures_and_calibration_match_a_reference(tmp_path):
    images, labels = generate_images(40, 16, 16), (np.arange(40) % 4 == 0).astype(int)
    paths = save_class_directories(tmp_path / "data", images, np.array(["=cat", "dog"])[labels])
    weights = torch.randn(768, 2, generator=torch.Generator().manual_seed(0)) / 3

    def model(batch):
        return {"logits": (batch - 0.5).flatten(1) @ weights}

    for levels in ([5], [40]):
        table = dalideg.sweep(
            model,
            tmp_path / "data",
            "jpeg",
            levels,
            mean=0,
            std=1,
            classes=["=cat", "dog"],
            split="all",
            out=tmp_path / "out",
        )
    clean, mild, worst = (
        model(torch.tensor(dalideg.degrade(images, "jpeg", level)).permute(0, 3, 1, 2) / 255)["logits"]
        .softmax(1)
        .numpy()
        for level in (None, 40, 5)
    )
    expected = {}
    for level, probabilities in ((5, worst), (40, mild)):
        for index in np.flatnonzero((clean.argmax(1) == labels) & (probabilities.argmax(1) != labels)):
            expected[str(paths[index].relative_to(tmp_path / "data"))] = pytest.approx(
                (level, probabilities[index].max()), abs=1e-5
            )
    failures = pd.read_csv(tmp_path / "out" / "failures.csv")
    assert {
        row.path.lstrip("'"): (row.level, row.predicted_probability) for row in failures.itertuples()
    } == expected
    assert len(expected) > 3 and set(failures["true_class"]) <= {"'=cat", "dog"}
    hits, confidences = mild.argmax(1) == labels, mild.max(1)
    bins = [(confidences > low) & (confidences <= low + 1 / 15) for low in np.arange(15) / 15]
    reference = {
        "agreement": (mild.argmax(1) == clean.argmax(1)).mean(),
        "confidence": confidences.mean(),
        "ece": sum(
            in_bin.mean() * abs(hits[in_bin].mean() - confidences[in_bin].mean())
            for in_bin in bins
            if in_bin.any()
        ),
        "balanced_accuracy": (hits[labels == 0].mean() + hits[labels == 1].mean()) / 2,
        "auc": (mild[labels == 1, 1][:, None] > mild[labels == 0, 1]).mean(),
    }
    assert table.iloc[1][list(reference)].to_dict() == pytest.approx(reference, abs=1e-5)
    for includes_images in (True, False):
        assert main("report", tmp_path / "out", "--out", tmp_path / "out", "--pictures", includes_images) == 0
        assert ("data:image/png" in (tmp_path / "out" / "report.html").read_text()) == includes_images


def test_eval_and_format_1_sweeps_produce_a_report(run, tmp_path):
    assert main("eval", run, "--levels", 5, "--pictures", "false", "--report") == 0
    assert "after the resize" in (run / "report.html").read_text() and not (run / "pictures.npz").exists()
    old = shutil.copytree(Path(__file__).parents[1] / "format-1", tmp_path / "old")
    assert main("report", old, "--out", tmp_path / "page") == main("check", old, "--min", 0) == 0
