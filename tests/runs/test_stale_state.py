"""Stale or corrupt state is repaired or reported, and a killed command can be repeated."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import FAST_TRAINING_FLAGS, main, parse_settings, run_expecting_error
from filelock import FileLock
from references import generate_color_classes, save_class_directories

from dalideg.report.series import build_cohorts, read_runs
from dalideg.report.verdict import build_verdict
from dalideg.runs.run_directory import read_settings
from dalideg.training.trainer import Trainer

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format-1"


@pytest.mark.parametrize("deleted_index", [1, 2, -1])
def test_report_rejects_curve_with_missing_row(run, capsys, deleted_index):
    assert main("eval", run, "--levels", "10,50,90") == 0
    lines = (run / "curve.csv").read_text().splitlines()
    del lines[deleted_index]
    (run / "curve.csv").write_text("\n".join(lines))
    assert "curve.csv" in run_expecting_error(capsys, "report", run, "--out", run)


def test_resume_rejects_state_with_any_missing_key(run, capsys):
    state = torch.load(run / "state.pt")
    corrupt_states = [
        {key: value for key, value in state.items() if key != missing_key} for missing_key in state
    ]
    for missing_key in state["trainer"]:
        corrupt_states.append(
            state | {"trainer": {key: value for key, value in state["trainer"].items() if key != missing_key}}
        )
    for corrupt_state in corrupt_states:
        torch.save(corrupt_state, run / "state.pt")
        assert "state.pt is damaged" in run_expecting_error(capsys, "train", "--resume", "--out", run)


def test_resume_rebuilds_truncated_weights(run):
    original_content = (run / "model.safetensors").read_bytes()
    (run / "model.safetensors").write_bytes(original_content[:-10])
    assert (
        main("train", "--resume", "--out", run) == 0
        and (run / "model.safetensors").read_bytes() == original_content
    )


def test_defaults_follow_a_flag_that_overrides_a_stored_config(run):
    settings = parse_settings("train", "--config", run / "config.yaml", "--optimizer", "sgd")
    assert (settings.lr, settings.weight_decay, settings.batch_size) == (0.1, 5e-4, 16)
    assert parse_settings("train", "--data", "digits", "--task", "restore").model == "edsr-baseline"


def test_cpu_out_of_memory_gives_one_line_error(npz, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "--accumulate" in run_expecting_error(capsys, "train", "--data", npz, "--out", tmp_path)


def test_an_export_can_be_repeated_after_a_kill_or_a_full_disk(run, tmp_path, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["export", "model", run, "--formats", "pt2", "--out", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_disk_full)
        assert "No space left" in run_expecting_error(capsys, *command) and not (tmp_path / "out").exists()
    (tmp_path / "out" / ".partial-export").mkdir(parents=True)
    (tmp_path / "out" / ".partial-export" / "half").touch()
    assert main(*command) == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["model.json", "model.pt2", "preprocess.py"]


def test_a_stopped_run_of_format_1_resumes_with_its_old_defaults(tmp_path):
    run = Path(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "run"))
    assert "format_version: 1" in (run / "config.yaml").read_text()
    images, labels = generate_color_classes(30, classes=2)
    save_class_directories(tmp_path / "data", [*images, *images], [*labels, *labels])
    config = (run / "config.yaml").read_text().replace("colours.npz", str(tmp_path / "data"))
    for name in ("state.pt", "model.safetensors", "log.csv", "curve.csv", "sweep.json", "intervals.csv"):
        (run / name).unlink()
    (run / "config.yaml").write_text(config.replace("linear.py", str(run / "linear.py")))
    assert main("train", "--resume", "--out", run, "--trust_code", "--allow_overlap") == 0
    assert pd.read_csv(run / "log.csv")["n"].tolist() == [54, 54]  # format 1 held out by file name
    settings = read_settings(run)
    assert settings.optimizer.decay_all and not settings.data.hold_out_copies


def test_new_run_from_format_1_config_decays_all_parameters(npz, tmp_path):
    flags = [
        "--config",
        FORMAT_1_DIRECTORY / "config.yaml",
        "--data",
        npz,
        *FAST_TRAINING_FLAGS,
        "--epochs",
        1,
    ]
    assert main("train", *flags, "--out", tmp_path) == 0
    settings = read_settings(tmp_path)
    assert settings.run.format_version > 1 and settings.optimizer.decay_all


def test_levels_swept_before_confidence_was_recorded_give_no_nan(run):
    assert main("eval", run, "--levels", "1,50") == 0
    curve = pd.read_csv(run / "curve.csv")
    curve.loc[curve["level"] == 1, "confidence"] = np.nan
    curve.to_csv(run / "curve.csv", index=False)
    (cohort,) = build_cohorts(read_runs([run]))
    reason = build_verdict(cohort).answers[-1].reason
    assert reason.startswith("At quality 1 ") and "nan" not in reason


def test_eval_recomputes_missing_image_digests_unless_data_changed(tmp_path, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    images, labels = generate_color_classes(30)
    save_class_directories(data, images, labels)
    assert main("train", "--data", data, *FAST_TRAINING_FLAGS, "--out", run) == 0
    (run / "trained_on.npz").unlink()
    save_class_directories(tmp_path / "renumbered", images[::-1], labels[::-1])
    assert main("eval", run, "--data", tmp_path / "renumbered", "--levels", 5) == 0
    assert json.loads((run / "sweep.json").read_text())["data"]["images"] == 3
    save_class_directories(data, images[::-1], labels)
    assert "does not record enough" in run_expecting_error(capsys, "eval", run, "--out", tmp_path / "again")


def test_study_detects_changed_data_and_its_worker_exits_with_the_parent(npz, tmp_path, capsys):
    data = Path(shutil.copy(npz, tmp_path))
    (tmp_path / "s.yaml").write_text(
        f"train: {{data: {data}, model: tiny-cnn, epochs: 1}}\neval: {{levels: 5}}"
    )
    study = ["study", tmp_path / "s.yaml", "--out", tmp_path / "out"]
    assert main(*study) == main(*study, "--dry_run") == 0 and "1 are finished" in capsys.readouterr().out
    np.savez(data, **dict(np.load(npz)) | {"test_x": np.load(npz)["test_x"][::-1]})
    assert main(*study, "--dry_run") == 0 and "0 are finished" in capsys.readouterr().out

    endless_command = [*map(str, study), "--epochs", "1000000", "--out", str(tmp_path / "endless")]
    process = subprocess.Popen([sys.executable, "-m", "dalideg", *endless_command], start_new_session=True)
    try:
        while not (tmp_path / "endless" / "run" / "log.csv").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.kill()
        with FileLock(tmp_path / "endless" / "run" / ".lock", timeout=60):
            assert (tmp_path / "endless" / "run" / "state.pt").exists()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
