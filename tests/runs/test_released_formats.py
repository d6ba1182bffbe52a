"""Runs, sweeps and a pack that the release of format 2 stored give the results that it gave."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import main, run_expecting_error
from PIL import Image
from released_formats import (
    EXTENSION_COMMANDS,
    ROOT_PLACEHOLDER,
    compute_outputs,
    generate_image,
    load_pack,
    replace_root,
    write_inputs,
)
from stored_runs import TIMING_COLUMNS

FORMAT_2_DIRECTORY = Path(__file__).parents[1] / "format-2"
EXPECTED_DIRECTORY = FORMAT_2_DIRECTORY / "expected"
EXPECTED_ARRAYS = dict(np.load(EXPECTED_DIRECTORY / "arrays.npz"))
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}  # processors order float32 sums differently


@pytest.fixture(autouse=True)
def stored_artifacts(tmp_path, monkeypatch):
    """Recreate the working directory in which the release ran."""
    shutil.copytree(FORMAT_2_DIRECTORY, tmp_path, dirs_exist_ok=True)
    replace_root(tmp_path, ROOT_PLACEHOLDER, tmp_path)
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_csv_matches(path, expected_name):
    """Compare every column that the release wrote, except timings."""
    expected = pd.read_csv(EXPECTED_DIRECTORY / expected_name).drop(columns=TIMING_COLUMNS, errors="ignore")
    pd.testing.assert_frame_equal(pd.read_csv(path)[expected.columns], expected, **TOLERANCES)


@pytest.mark.parametrize(
    ("name", "checkpoint", "key"),
    [
        ("classifier", "last", "classifier"),
        ("classifier", "best", "classifier_best"),
        ("hardened", "last", "hardened"),
        ("restorer", "last", "restorer"),
    ],
)
def test_stored_weights_give_the_released_outputs(name, checkpoint, key):
    np.testing.assert_allclose(compute_outputs(name, checkpoint), EXPECTED_ARRAYS[key], **TOLERANCES)


def test_hardened_fixture_routes_images_to_both_sets_of_weights():
    is_unchanged = np.isclose(EXPECTED_ARRAYS["hardened"], EXPECTED_ARRAYS["classifier"], **TOLERANCES)
    assert is_unchanged.all(axis=1).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("name", EXTENSION_COMMANDS)
def test_new_level_merges_into_stored_sweep(name):
    stored_results = dict(np.load(f"{name}/images.npz"))
    assert main(*shlex.split(EXTENSION_COMMANDS[name]), "--report", "false") == 0
    assert_csv_matches(f"{name}/curve.csv", f"{name}-curve.csv")
    merged_results = np.load(f"{name}/images.npz")
    assert merged_results["level"].tolist() == [*stored_results["level"], 30]
    np.testing.assert_allclose(merged_results["values"][:-1], stored_results["values"], **TOLERANCES)


def test_stored_sweep_without_code_digest_rejects_a_model_with_changed_scores(capsys):
    model_file = Path("model.py")
    model_file.write_text(model_file.read_text().replace("bias=False))", "bias=False), nn.Tanh())"))
    assert "the model has changed" in run_expecting_error(capsys, *shlex.split(EXTENSION_COMMANDS["audit"]))


@pytest.mark.parametrize(
    ("name", "table_name", "metric"), [("classifier", "jpeg-top1", "top1"), ("restorer", "jpeg-psnr", "psnr")]
)
def test_report_shows_stored_scores_and_images(name, table_name, metric):
    assert main("report", name, "--out", "report") == 0
    reported = pd.read_csv(f"report/tables/{table_name}.csv", index_col="interval").query("seeds == 1")
    stored = pd.read_csv(f"{name}/curve.csv", dtype={"level": str}).fillna({"level": "clean"})
    assert reported.loc[stored["level"], metric].tolist() == pytest.approx(stored[metric].tolist())
    assert "data:image/" in Path("report/report.html").read_text()


def test_check_applies_thresholds_to_stored_scores():
    assert main("check", "restorer", "--at", "jpeg=10", "--min", 27.6) == 0
    assert main("check", "restorer", "--at", "jpeg=10", "--min", 27.8) == 1


def test_stored_sweep_serves_as_baseline_for_new_sweep():
    assert main("eval", "classifier", "--levels", "90,50,5", "--report", "false", "--out", "new") == 0
    assert main("check", "new", "--baseline", "classifier", "--tolerance", 0) == 0


def test_stopped_run_resumes_to_the_released_weights(capsys):
    assert main("train", "--resume", "--out", "stopped", "--trust_code") == 0
    assert "from batch 3 of epoch 2" in capsys.readouterr().out
    assert_csv_matches("stopped/log.csv", "stopped-log.csv")
    np.testing.assert_allclose(compute_outputs("stopped"), EXPECTED_ARRAYS["stopped"], **TOLERANCES)


@pytest.mark.parametrize("name", ["classifier", "hardened", "restorer"])
def test_resume_rebuilds_deleted_weights_from_stored_state(name):
    Path(name, "model.safetensors").unlink()
    assert main("train", "--resume", "--out", name) == 0
    np.testing.assert_allclose(compute_outputs(name), EXPECTED_ARRAYS[name], **TOLERANCES)


def test_pack_yields_the_released_pixels_with_or_without_its_source():
    with_source = load_pack("pack")
    shutil.rmtree("pack-source")
    for images, labels in (with_source, load_pack("pack")):
        np.testing.assert_array_equal(images, EXPECTED_ARRAYS["pack_images"])
        np.testing.assert_array_equal(labels, EXPECTED_ARRAYS["pack_labels"])


def test_pack_is_rejected_after_its_source_changes(capsys):
    Image.fromarray(generate_image(99, 24, 24)).save("pack-source/class0/00.bmp")
    assert "pack it again" in run_expecting_error(capsys, "train", "--data", "pack", "--out", "new")
