"""The report must not claim more than its images show."""

import numpy as np
import pandas as pd
import pytest
import torch
from networks import create_color_classifier
from references import generate_color_classes

import dalideg
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.report import tables
from dalideg.report.gallery import build_confusion_table
from dalideg.report.series import build_cohorts, read_runs
from dalideg.report.verdict import build_model_table, build_verdict, sort_cohort
from dalideg.runs.examples import write_failures
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweep_metadata import SweepMetadata
from dalideg.runs.sweep_writing import write_sweep
from dalideg.runs.sweeps import CLEAN_KEY, ImageResults

QUALITIES = (90.0, 50.0, 10.0)


def write_scores(directory, columns, per_image=None, name="jpeg"):
    levels = QUALITIES[:: 1 if name == "jpeg" else -1]
    rows = pd.DataFrame(
        {"degradation": name, "step": range(4), "level": [np.nan, *levels], "n": 150, **columns}
    )
    metadata = {
        "model": {"name": directory.name},
        "preprocessing": {},
        "data": {"split": "test", "images": 150, "fingerprint": "a"},
    }
    keys = [CLEAN_KEY, *((name, level) for level in levels)]
    labels, values = per_image or (np.zeros(150, int), np.zeros((4, 150)))
    results = ImageResults(
        np.arange(len(labels)),
        labels,
        list(map(str, range(labels.max() + 1))),
        dict(zip(keys, values, strict=True)),
    )
    write_sweep(
        OutputDirectory(directory),
        SweepMetadata.from_dict(metadata),
        rows,
        results,
        {name: DEGRADATIONS[name]},
    )
    return directory


def write_accuracies(directory, correct_counts, count=150, class_count=10, name="jpeg"):
    """Write a sweep of a pretrained model, in which the first `correct_counts` images are correct."""
    is_correct = np.arange(count) < np.array(correct_counts)[:, None]
    return write_scores(
        directory, {"top1": is_correct.mean(1)}, (np.arange(count) % class_count, is_correct), name
    )


def read_cohort(*directories):
    (cohort,) = build_cohorts(read_runs(directories))
    return sort_cohort(cohort)


def get_answers(*directories):
    return {answer.question: answer for answer in build_verdict(read_cohort(*directories)).answers}


@pytest.mark.parametrize(
    ("correct_counts", "count", "expected"),
    [
        ((119, 107, 60, 20), 150, "undecided, at best jpeg quality 90"),  # a tenth of an image below 90%
        ((11_900, 10_000, 6000, 2000), 15_000, "not even jpeg quality 90, the mildest swept"),
        ((120, 120, 106, 20), 150, "jpeg quality 90, possibly 50"),
        ((150, 150, 150, 150), 150, "jpeg quality 10, the worst swept"),
        ((10, 10, 10, 10), 10, "undecided, at best jpeg quality 10, the worst swept"),
        ((17, 17, 17, 17), 150, "None: the model is at chance"),
    ],
)
def test_threshold_states_only_what_its_interval_shows(tmp_path, correct_counts, count, expected):
    answers = get_answers(write_accuracies(tmp_path, correct_counts, count))
    assert answers["Robustness threshold"].text == expected


def test_constant_prediction_on_imbalanced_classes_is_at_chance(tmp_path):
    labels = (np.arange(150) >= 140).astype(int)
    write_scores(tmp_path, {"top1": 140 / 150}, (labels, np.tile(labels == 0, (4, 1))))
    answers = get_answers(tmp_path)
    assert answers["Robustness threshold"].is_warning and "What breaks it" not in answers


def test_harmless_degradation_is_not_named_as_breaking_the_model(tmp_path):
    write_accuracies(tmp_path, (120, 120, 120, 119))
    assert get_answers(tmp_path)["What breaks it"].text == "Nothing that these images show"
    write_accuracies(tmp_path, (120, 120, 120, 60), name="noise")
    assert get_answers(tmp_path)["What breaks it"].text == "noise"


def test_restorer_below_its_input_gets_a_warning(tmp_path):
    inputs = [100, 35, 30, 25]
    good = write_scores(tmp_path / "good", {"psnr": [45, 36, 31, 27], "input_psnr": inputs})
    bad = write_scores(tmp_path / "bad", {"psnr": [40, 33, 29, 26], "input_psnr": inputs})
    assert "Worse than its input" not in get_answers(good)
    warning = get_answers(good, bad)["Worse than its input"]
    assert warning.text == "bad" and "2 of 3 levels, by up to 2.00 dB" in warning.reason


def test_tables_follow_the_plots_and_keep_one_order_of_models(tmp_path):
    for name, jpeg_counts, noise_counts in (
        ("second", (120, 120, 110, 100), (120, 20, 10, 0)),
        ("first", (120, 110, 100, 90), (120, 110, 100, 90)),
    ):
        write_accuracies(tmp_path / name, jpeg_counts)
        write_accuracies(tmp_path / name, noise_counts, name="noise")
    jpeg, noise = (tables.build_section_tables(section)[0] for section in read_cohort(tmp_path).sections)
    assert jpeg.header == ["", "clean", "90", "50", "10", "all swept"]
    assert noise.header == ["", "clean", "10", "50", "90", "all swept"]
    assert jpeg.rows[0] == ["first", "80.0", "73.3", "66.7", "60.0", "70.0"] and noise.rows[0][0] == "first"


@pytest.mark.parametrize(("class_count", "has_table"), [(15, True), (150, False)])
def test_class_table_omits_small_classes(tmp_path, class_count, has_table):
    (section,) = read_cohort(
        write_accuracies(tmp_path, (120, 120, 100, 60), class_count=class_count)
    ).sections
    assert bool(tables.build_class_table(section)) == has_table


def test_model_table_has_each_models_size_and_latency(tmp_path):
    large = torch.nn.Sequential(create_color_classifier(3), torch.nn.LayerNorm(3))
    for name, model in (("small", create_color_classifier(3)), ("large", large)):
        images = list(generate_color_classes(6)[0])
        dalideg.sweep(model, images, "noise", [5], mean=0, std=1, device="cpu", out=tmp_path / name)
    (cohort,) = build_cohorts(read_runs([tmp_path / "small", tmp_path / "large"], ["small", "large"]))
    numbers = build_model_table(build_verdict(cohort)).numbers.set_index("series")
    assert numbers["parameters"].to_dict() == {"small": 9, "large": 15}
    assert (numbers["latency_ms"] > 0).all() and numbers["hardware"].str.contains("CPU").all()


def test_confusion_table_omits_rare_pairs_and_shortens_names_between_words(tmp_path):
    (section,) = read_cohort(write_accuracies(tmp_path, (120, 120, 100, 60))).sections
    failures = {
        "id": range(4),
        "degradation": "jpeg",
        "level": 10.0,
        "true_class": ["n01440764 " + "freshwater " * 7] * 3 + ["cat"],
        "predicted_class": "dog",
        "clean_probability": 1.0,
    }
    write_failures(OutputDirectory(tmp_path), section.series[0].runs[0].sweep, pd.DataFrame(failures))
    assert [row[1:] for row in build_confusion_table(section).rows] == [
        [("freshwater " * 5).strip() + "…", "dog", "3"]
    ]
