"""No command replaces a user's file, writes inside the data, or runs untrusted code."""

import shutil

import numpy as np
import pandas as pd
import pytest
from command_line import FAST_TRAINING_FLAGS, SUPPORT_DIRECTORY, main, run_expecting_error
from references import generate_color_classes, save_class_directories

import dalideg
from dalideg.runs.output_directory import OutputDirectory


def test_only_unchanged_manifest_files_are_replaced(tmp_path):
    directory = OutputDirectory(tmp_path)
    for content in range(1010):
        directory.write("a", b"%d" % content)
    assert OutputDirectory(tmp_path).is_owned("a") and (tmp_path / ".dalideg-files").stat().st_size < 2000
    (tmp_path / "a").write_text("edited")
    (tmp_path / "b").write_text("mine")
    for name, expected_message in (("a", "has changed"), ("b", "is not dalideg's")):
        with pytest.raises(dalideg.InputError, match=expected_message):
            directory.write(name, b"")
        directory.remove(name)
    assert [(tmp_path / name).read_text() for name in "ab"] == ["edited", "mine"]


@pytest.mark.parametrize("name", ["images.npz", "intervals.csv", "curve.png", "sweep.json", "grid.csv"])
def test_eval_does_not_overwrite_user_files(run, name, capsys):
    (run / name).write_text("mine")
    assert name in run_expecting_error(capsys, "eval", run, "--levels", 5)
    assert (run / name).read_text() == "mine" and not (run / "curve.csv").exists()


def test_train_and_report_do_not_overwrite_user_files(npz, tmp_path, capsys):
    user_files = [
        tmp_path / "tensorboard" / "events.mine",
        tmp_path / "tables" / "jpeg-top1.csv",
        tmp_path / "b" / "log.csv",
    ]
    for path in user_files:
        path.parent.mkdir()
        path.write_text("mine")
    assert main("train", "--data", npz, *FAST_TRAINING_FLAGS, "--tensorboard", "--out", tmp_path) == 0
    assert main("eval", tmp_path, "--levels", 5, "--report", "false") == 0
    assert "jpeg-top1.csv is not dalideg's" in run_expecting_error(
        capsys, "report", tmp_path, "--out", tmp_path
    )
    assert "log.csv is not dalideg's" in run_expecting_error(
        capsys, "train", "--data", npz, "--out", tmp_path / "b"
    )
    assert [path.read_text() for path in user_files] == ["mine"] * 3


def test_no_command_writes_inside_the_data(tmp_path, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    save_class_directories(data, *generate_color_classes(30))
    assert (
        main("train", "--data", data, *FAST_TRAINING_FLAGS, "--out", run)
        == main("eval", run, "--levels", 5)
        == 0
    )
    (tmp_path / "link").symlink_to(data)
    before = sorted(data.rglob("*"))
    for command in (
        ["train", "--data", data],
        ["eval", run],
        ["report", run],
        ["preview", "--data", data],
        ["export", "data", run],
        ["export", "model", run],
        ["predict", run, data],
        ["bench", "--data", data],
        ["study", "endo-cpu", "--data", data],
    ):
        assert "inside the data" in run_expecting_error(
            capsys, *command, "--out", tmp_path / "link" / "new.png"
        )
    assert sorted(data.rglob("*")) == before


def test_untrusted_run_code_requires_trust_code(npz, tmp_path, capsys, monkeypatch):
    run, file = tmp_path / "run", tmp_path / "net.py"
    shutil.copy(SUPPORT_DIRECTORY / "networks.py", file)
    assert (
        main(
            "train",
            "--data",
            npz,
            *FAST_TRAINING_FLAGS,
            "--model",
            f"{file}:create_dropout_model",
            "--out",
            run,
        )
        == 0
    )
    assert main("eval", run, "--levels", 5) == 0
    (image_path,) = save_class_directories(tmp_path / "files", np.load(npz)["test_x"][:1], ["a"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    for command in (
        ["eval", run],
        ["predict", run, image_path],
        ["restore", run, image_path, "--out", tmp_path / "a"],
        ["export", "model", run, "--out", tmp_path / "b"],
        ["train", "--resume", "--out", run],
        ["train", "--config", run / "config.yaml", "--out", tmp_path / "c"],
    ):
        assert "--trust_code" in run_expecting_error(capsys, *command)
    with pytest.raises(dalideg.InputError, match="trust_code=True"):
        dalideg.load_model(run)
    assert main("eval", run, "--levels", 6, "--trust_code") == 0
    assert pd.read_csv(run / "curve.csv")["level"].tolist()[1:] == [6, 5]


@pytest.mark.parametrize(
    "arguments",
    [
        "demo",
        "bench",
        "train --data missing",
        "harden --model timm/missing --data missing",
        "eval --model timm/missing --data missing",
        "preview --data missing",
        "study endo-cpu",
        "eval blocked/run",
        "report missing --out blocked/out",
        "check missing --min 0.5 --json blocked/out.json",
        "predict missing missing.jpg --out blocked/out.csv",
        "restore missing missing.jpg --out blocked/out",
        "export model missing --out blocked/out",
        "pack --data missing --out blocked/out",
    ],
)
def test_every_command_checks_its_output_path_before_its_inputs(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DALIDEG_RUNS", "blocked/runs")
    (tmp_path / "blocked").touch()  # a file in a directory's position is unwritable for root too
    assert f"{tmp_path / 'blocked'} is not writable" in run_expecting_error(capsys, *arguments.split())
    assert [path.name for path in tmp_path.iterdir()] == ["blocked"]
