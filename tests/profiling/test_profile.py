"""`dalideg profile`, on generated scenes that Pillow and OpenCV degrade."""

import io
import json

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from command_line import SUPPORT_DIRECTORY, main, run_expecting_error
from networks import create_color_classifier
from PIL import Image
from references import apply_pillow_jpeg, save_class_directories

from dalideg.degradations.mixtures import resolve_mixture
from dalideg.kernels.ragged import RaggedBatch
from dalideg.profiling.accuracy import estimate_accuracy
from dalideg.profiling.coverage import format_covering_flags
from dalideg.profiling.jpeg_quality import read_table_quality
from dalideg.profiling.levels import estimate_image_levels
from dalideg.profiling.replay_check import ReplayCheck
from dalideg.profiling.similarity import Separability, measure_separability
from dalideg.report.profile_page import describe_profile


def generate_scene(seed, side=72):
    """Return overlapping disks, in which channel `seed` % 3 is the brightest."""
    generator = np.random.default_rng(seed)
    image = np.full((2 * side, 2 * side, 3), 100, np.uint8)
    for x, y, radius, gray in generator.integers(
        0, (2 * side, 2 * side, 30, 150), (side**2 // 60, 4)
    ).tolist():
        cv2.circle(image, (x, y), radius + 4, (30 + gray + generator.integers(0, 20, 3)).tolist(), -1)
    image[..., seed % 3] += 30
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)


def encode_jpeg(image, **options):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", **options)
    return file.getvalue()


def estimate_without_network(images, table_quality=np.nan, blur=0):
    def predict_constant(features, qualities):
        return torch.tensor([[blur, 0]]).expand(len(features), 2)

    return estimate_image_levels(
        predict_constant, RaggedBatch.from_images(images), np.full(len(images), table_quality), 9
    )


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")
    save_class_directories(root, [generate_scene(seed) for seed in range(45)], np.arange(45) % 3)
    return root


@pytest.fixture(scope="module")
def model_flags(tmp_path_factory):
    weights = tmp_path_factory.mktemp("model") / "weights.pt"
    torch.save(create_color_classifier(3).state_dict(), weights)
    factory = f"{SUPPORT_DIRECTORY}/networks.py:create_color_classifier"
    return ["--model", factory, "--weights", weights, "--mean", 0, "--std", 1]


@pytest.fixture(scope="module")
def profiled(reference, model_flags, tmp_path_factory):
    """Return the output directory, and the true levels, of a profile of 45 degraded scenes."""
    root = tmp_path_factory.mktemp("profiled")
    (root / "uploads").mkdir()
    generator = np.random.default_rng(0)
    levels = generator.uniform((0.8, 5, 10), (2.5, 30, 45), (45, 3)) * np.eye(3)[np.arange(45) % 3]
    for index, (blur, noise, quality) in enumerate(levels):
        image = cv2.GaussianBlur(generate_scene(100 + index // 3), (0, 0), blur or 0.01)
        image = (image + generator.normal(0, noise, image.shape)).round().clip(0, 255).astype(np.uint8)
        image = apply_pillow_jpeg(image, int(quality)) if quality else image
        Image.fromarray(image).save(root / "uploads" / f"={index:02}<b>.png")
    (root / "uploads" / "broken.png").write_bytes(b"not an image")
    flags = ["--data", root / "uploads", "--reference", reference, "--split", "all", "--on_bad", "skip"]
    assert main("profile", *flags, *model_flags, "--fit_examples", 1440, "--out", root / "out") == 0
    return root / "out", levels


def test_profile_estimates_levels_applied_by_other_libraries(profiled):
    directory, expected = profiled
    table = pd.read_csv(directory / "levels.csv")
    assert table["path"].tolist() == [f"'={index:02}<b>.png" for index in range(45)]
    errors = np.abs(table[["blur", "noise", "jpeg"]].fillna(0).to_numpy() - expected)
    for column, tolerance in enumerate((0.25, 2, 2)):
        assert np.median(errors[expected[:, column] > 0, column]) < tolerance
        assert np.median(errors[expected[:, column] == 0, column]) == 0
    assert "broken.png" in (directory / "bad_files_in_profile.csv").read_text()


def test_expected_accuracy_matches_an_eval_of_the_replay(profiled, reference, model_flags, tmp_path):
    directory, _ = profiled
    summary = json.loads((directory / "profile.json").read_text())
    flags = [
        "--data",
        reference,
        "--split",
        "all",
        "--degradation",
        f"profile:{directory}",
        "--out",
        tmp_path,
    ]
    assert main("eval", *model_flags, *flags) == 0
    model = summary["model"]
    assert pd.read_csv(tmp_path / "curve.csv")["top1"].tolist() == [
        model["clean_accuracy"],
        model["replay_accuracy"],
    ]
    assert model["expected_accuracy"]["low"] < 1 == model["expected_accuracy"]["high"]
    assert not summary["replay_differs"]
    pages = (directory / "profile.html").read_text() + (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;.png" in pages and "<b>.png" not in pages and str(directory.parent) not in pages


def test_unmodeled_degradation_voids_the_expected_accuracy(reference, model_flags, tmp_path, capsys):
    images = [cv2.blur(generate_scene(seed), (9, 1)) for seed in range(100, 145)]
    save_class_directories(tmp_path / "uploads", images, "a" * 45)
    flags = [
        "--data",
        tmp_path / "uploads",
        "--reference",
        reference,
        "--split",
        "all",
        "--pictures",
        "false",
    ]
    assert main("profile", *flags, *model_flags, "--fit_examples", 64, "--out", tmp_path / "out") == 0
    assert "Expected accuracy: Unknown, since the replay differs" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "profile.json").read_text())["model"]["expected_accuracy"] is None
    assert "data:image/png" not in (tmp_path / "out" / "profile.html").read_text()


def test_profile_rejects_bad_input_before_fitting(reference, tmp_path, capsys):
    flags = ["profile", "--data", reference, "--reference", reference]
    assert "must not contain" in run_expecting_error(capsys, *flags, "--out", tmp_path / "a,b")
    assert "inside the data" in run_expecting_error(capsys, *flags, "--out", reference / "out")
    assert "require --model" in run_expecting_error(capsys, *flags, "--mean", 0, "--out", tmp_path)
    (tmp_path / "levels.csv").write_text("mine")
    assert "is not dalideg's" in run_expecting_error(capsys, *flags, "--out", tmp_path)


def test_table_quality_equals_the_saved_quality():
    image = generate_scene(0)
    assert [read_table_quality(encode_jpeg(image, quality=quality)) for quality in range(1, 101)] == [
        *range(1, 101)
    ]
    assert read_table_quality(encode_jpeg(image[..., 0], quality=40, progressive=True)) == 40
    assert np.isnan(read_table_quality(image))


def test_pixels_give_the_quality_of_a_cropped_or_resaved_jpeg():
    scene, qualities = generate_scene(0, 120), [5, 12, 30, 45]
    images = [apply_pillow_jpeg(scene, quality) for quality in qualities]
    assert estimate_without_network([image[3:, 6:] for image in images])[:, 2].tolist() == qualities
    resaved = [apply_pillow_jpeg(image, 95) for image in images]
    assert estimate_without_network(resaved, 95)[:, 2].tolist() == qualities


def test_uncompressed_images_of_any_size_have_no_quality():
    images = [generate_scene(1, 120), generate_scene(2)[:1, :5].copy(), np.zeros((50, 9, 3), np.uint8)]
    assert np.isnan(estimate_without_network(images)).all()


def test_large_blur_of_a_large_image_is_estimated_again_downscaled():
    images = [np.zeros((side, 800, 3), np.uint8) for side in (100, 800)]
    assert estimate_without_network(images, blur=4.5)[:, 0].tolist() == [4.5, 18]


def test_accuracy_interval_covers_a_shifted_production_set_at_its_stated_rate():
    generator, is_covered = np.random.default_rng(0), []
    for _ in range(1000):
        confidences, production = generator.beta(2, 2, 300), generator.beta(2, 3, 400)
        is_correct, truth = (
            generator.random(len(values)) < values**0.7 for values in (confidences, production)
        )
        estimate = estimate_accuracy(is_correct, confidences, production[:200], 400)
        is_covered.append(estimate.low <= truth.mean() <= estimate.high)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(("shift", "expected_auc"), [(0, 0.5), (3, 0.983)])
def test_separability_approaches_the_auc_of_two_gaussians(shift, expected_auc):
    is_production = np.arange(1000) >= 600
    features = np.random.default_rng(0).normal(size=(1000, 20))
    features[is_production, 0] += shift
    result = measure_separability(features, is_production)
    assert result.auc == pytest.approx(expected_auc, abs=0.04) and result.is_different == bool(shift)


def test_covering_mixture_has_a_weighted_chain_for_each_frequent_combination():
    rows = (
        [(np.nan, np.nan, 20 + index % 2) for index in range(60)]
        + [(1.23, np.nan, 80)] * 38
        + [(7, 9, np.nan)] * 2
    )
    levels = pd.DataFrame(rows, columns=["blur", "noise", "jpeg"]).assign(height=300, width=400)
    flags = format_covering_flags(levels, np.array([[300, 400]]))
    assert flags == "--degradation jpeg=20..21:60,blur=1.2..1.3+jpeg=80:38 --degrade_at native"
    text = format_covering_flags(levels, np.array([[900, 1200]])).removeprefix("--degradation ")
    assert resolve_mixture(text).chains[0].name == "max-side=400+jpeg=20..21"
    assert "blur=0.6..0.7+" in format_covering_flags(levels, np.array([[150, 200]]))


def test_high_auc_on_few_images_is_not_called_similar():
    levels = pd.DataFrame({"blur": [1.0], "noise": np.nan, "jpeg": np.nan, "height": 9, "width": 9})
    _, similarity = describe_profile(levels, ReplayCheck(Separability(0.82, False), None, [], []))
    assert similarity.is_warning and similarity.text.startswith("May differ")
