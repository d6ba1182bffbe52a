"""Resuming stopped runs and sweeps, and the trainer's options."""

import errno
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import SUPPORT_DIRECTORY, main, run_expecting_error
from references import generate_color_classes, generate_images, save_class_directories
from safetensors.torch import load_file
from stored_runs import assert_same_run, build_train_flags

import dalideg
from dalideg.evaluation.partial import PartialResults
from dalideg.runs import run_directory as runs
from dalideg.runs.output_directory import OutputDirectory
from dalideg.training.trainer import Trainer


@pytest.fixture
def data(tmp_path):
    images, labels = generate_color_classes(50)
    for split, indices in (("train", np.s_[:41]), ("test", np.s_[41:])):
        save_class_directories(tmp_path / "data" / split, images[indices], labels[indices])
    return tmp_path / "data"


def terminate_at_step(monkeypatch, step_count):
    step, completed_steps = Trainer.step, []

    def step_then_terminate(*arguments):
        completed_steps.append(step(*arguments))
        if len(completed_steps) == step_count:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Trainer, "step", step_then_terminate)


@pytest.mark.parametrize("storage", ["cached", "streamed"])
def test_repeatedly_killed_run_matches_uninterrupted_run(data, tmp_path, storage):
    command = [
        *build_train_flags(data),
        "--epochs",
        6,
        "--save_every",
        0,
        "--val_share",
        0.2,
        "--degradation",
        "noise",
    ]
    if storage == "streamed":
        save_class_directories(data / "train" / "0", generate_images(3, 31, 20), ["larger"] * 3)[
            0
        ].write_bytes(b"")
        command += ["--image_size", 16, "--on_bad", "skip", "--optimizer", "sgd", "--precision", "fp16"]
    assert main("train", *command, "--out", tmp_path / "uninterrupted") == 0
    script = [
        sys.executable,
        SUPPORT_DIRECTORY / "kill_and_resume.py",
        len(storage),
        *command,
        "--out",
        tmp_path / "killed",
    ]
    process = subprocess.run(list(map(str, script)), capture_output=True, text=True, timeout=250)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout.split()[-1]) >= 3
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")


@pytest.mark.parametrize("steps", [2, 5, 15])
def test_sigterm_saves_state_and_resume_needs_no_training_flags(
    data, tmp_path, monkeypatch, capsys, steps, device
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command = [*build_train_flags(data), "--ema", 0.9, "--tensorboard", "--deterministic", "--device", device]
    assert main("train", *command, "--out", tmp_path / "uninterrupted") == 0
    terminate_at_step(monkeypatch, steps)
    run = tmp_path / "run"
    assert main("train", *command, "--out", run) == 143 and "--resume" in capsys.readouterr().err
    assert not (run / "model.safetensors").exists()
    moved = shutil.move(data, tmp_path / "moved")
    for _ in range(2):  # repeating the command on a finished run changes nothing
        assert main("train", "--resume", "--out", run, "--data", moved, "--cache_gb", 0) == 0
        assert_same_run(run, tmp_path / "uninterrupted")
    points = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train_loss")
    assert [point.step for point in points] == [1, 2, 3]
    torch.use_deterministic_algorithms(False)


def test_run_stopped_by_bad_file_resumes_with_on_bad_skip(data, tmp_path, capsys):
    next((data / "test").rglob("*.png")).write_bytes(b"")
    run = tmp_path / "run"
    assert "bad image" in run_expecting_error(
        capsys, "train", *build_train_flags(data), "--save_every", 0, "--out", run
    )
    moved = shutil.move(data, tmp_path / "moved")
    assert main("train", "--resume", "--out", run, "--on_bad", "skip", "--data", moved) == 0
    assert "from batch 5 of epoch 1" in capsys.readouterr().out
    assert main("eval", run, "--levels", 5) == 0 and pd.read_csv(run / "curve.csv")["n"][0] == 8


def test_resume_rejects_and_names_changed_settings_or_data(data, tmp_path, monkeypatch, capsys):
    terminate_at_step(monkeypatch, 2)
    command = ["train", *build_train_flags(data), "--precision", 32, "--out", tmp_path / "run", "--resume"]
    assert main(*command) == 143
    state = (tmp_path / "run" / "state.pt").read_bytes()
    assert "lr was 0.003 and is now 0.1; seed was 0 and is now 1" in run_expecting_error(
        capsys, *command, "--lr", 0.1, "--seed", 1
    )
    assert "precision was 32 and is now bf16" in run_expecting_error(capsys, *command, "--precision", "bf16")
    with OutputDirectory(tmp_path / "run").lock():
        assert "another process is writing" in run_expecting_error(capsys, *command)
    save_class_directories(data / "train", generate_color_classes(1, seed=5)[0], [0])
    assert "the train data has changed" in run_expecting_error(capsys, *command)
    assert (tmp_path / "run" / "state.pt").read_bytes() == state
    torch.save({"format_version": 1, "trainer": Path()}, tmp_path / "run" / "state.pt")
    assert "damaged" in run_expecting_error(capsys, *command)


def test_full_disk_leaves_last_state_intact(data, tmp_path, monkeypatch, capsys):
    assert main("train", *build_train_flags(data), "--out", tmp_path / "uninterrupted") == 0
    run, write = tmp_path / "run", Path.write_bytes

    def write_until_disk_is_full(path, content):
        if (run / "state.pt").exists() and "state" in path.name:
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_is_full)
        assert f"No space left on device: '{run / 'state.pt'}'" in run_expecting_error(
            capsys, "train", *build_train_flags(data), "--out", run
        )
    assert not list(run.glob(".partial*")) and main("train", "--resume", "--out", run) == 0
    assert "from batch 0 of epoch 2" in capsys.readouterr().out
    assert_same_run(run, tmp_path / "uninterrupted")


def test_interrupted_sweep_resumes_to_identical_curve(data, tmp_path, monkeypatch, capsys):
    run, add, completed_counts = tmp_path / "run", PartialResults.add, []
    assert main("train", *build_train_flags(data), "--out", run) == 0
    command = [
        "eval",
        run,
        "--split",
        "train",
        "--batch_size",
        1,
        "--degradation",
        "noise",
        "--levels",
        "5,50",
    ]
    assert main(*command, "--out", tmp_path / "uninterrupted") == 0

    def add_then_interrupt(partial_results, completed_count, *rest):
        add(partial_results, completed_count, *rest)
        completed_counts.append(completed_count)
        if len(completed_counts) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(PartialResults, "add", add_then_interrupt)
    assert main(*command) == 130 and not (run / "curve.csv").exists()
    assert main(*command) == 0 and completed_counts == [16, 32, 41] and not list(run.glob("unfinished*"))
    assert (run / "curve.csv").read_bytes() == (tmp_path / "uninterrupted" / "curve.csv").read_bytes()


def test_accumulation_and_clipping_equal_a_plain_torch_loop(data, tmp_path):
    options = [
        "--optimizer",
        "sgd",
        "--warmup_epochs",
        0,
        "--schedule",
        "step",
        "--gamma",
        1,
        "--precision",
        32,
    ]
    assert (
        main(
            "train",
            *build_train_flags(data, "create_model_without_batch_norm"),
            *options,
            "--accumulate",
            3,
            "--clip_norm",
            0.3,
            "--out",
            tmp_path / "run",
        )
        == 0
    )
    torch.manual_seed(0)
    model = dalideg.create_model(f"{SUPPORT_DIRECTORY}/networks.py:create_model_without_batch_norm", 3)
    groups = [
        {"params": [parameter], "weight_decay": 5e-4 * (parameter.ndim > 1)}
        for parameter in model.parameters()
    ]
    optimizer = torch.optim.SGD(groups, 0.1, 0.9, nesterov=True)
    loader = dalideg.Loader(data, dalideg.Augment(method="cutblur"), 8, device="cpu")
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
    torch.testing.assert_close(load_file(tmp_path / "run" / "model.safetensors"), dict(model.state_dict()))


def test_the_saved_weights_are_the_moving_average(data, tmp_path):
    assert main("train", *build_train_flags(data), "--ema", 0.9, "--out", tmp_path) == 0
    state, saved = torch.load(tmp_path / "state.pt")["trainer"], load_file(tmp_path / "model.safetensors")
    assert torch.equal(saved["0.weight"], state["average"]["0.weight"])
    assert not torch.equal(saved["0.weight"], state["model"]["0.weight"])


def test_best_checkpoint_is_selected_by_validation_score_only(data, tmp_path, monkeypatch, capsys):
    scores, weights = {"val": iter([0.5, 0.9, 0.7]), "test": iter([1.0, 0.1, 0.95, 0, 0, 0])}, []

    def evaluate_with_scripted_scores(trainer, split_name, *_):
        weights.append(runs.copy_state_dict_to_cpu(trainer.eval_model))
        return 0.0, next(scores[split_name])

    monkeypatch.setattr(Trainer, "evaluate", evaluate_with_scripted_scores)
    run = tmp_path / "run"
    assert main("train", *build_train_flags(data), "--val_share", 0.25, "--out", run) == 0
    torch.testing.assert_close(load_file(run / "best.safetensors"), weights[2], rtol=0, atol=0)
    assert main("eval", run, "--checkpoint", "best", "--split", "val", "--levels", 9) == 0
    assert (pd.read_csv(run / "log.csv")["n"][0], pd.read_csv(run / "curve.csv")["n"][0]) == (31, 10)

    (data / "test").rename(data / "val")  # without a test split, val serves as the test split
    scores["val"] = iter([0.1, 0.2, 0.3])
    assert main("train", *build_train_flags(data), "--out", tmp_path / "other") == 0
    assert "needs a validation split" in run_expecting_error(
        capsys, "eval", tmp_path / "other", "--checkpoint", "best"
    )


def test_init_keeps_backbone_and_normalization_and_replaces_head(data, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    assert main("train", *build_train_flags(data), "--out", first) == 0
    save_class_directories(tmp_path / "more", *generate_color_classes(30, classes=5))
    assert (
        main("train", *build_train_flags(tmp_path / "more"), "--init", first, "--lr", 0, "--out", second) == 0
    )
    before, after = dalideg.load_model(first), dalideg.load_model(second)
    assert torch.equal(before[0].weight, after[0].weight) and after[-1].out_features == 5
    assert before.pretrained_cfg["mean"] == after.pretrained_cfg["mean"]
    assert "does not fit tiny-cnn" in run_expecting_error(
        capsys, "train", "--data", data, "--model", "tiny-cnn", "--init", first, "--out", tmp_path / "third"
    )
    assert "beyond the model's 2 outputs" in run_expecting_error(
        capsys,
        "train",
        *build_train_flags(data, "create_model_with_too_few_outputs"),
        "--out",
        tmp_path / "third",
    )


def test_compile_traces_the_model_and_saves_identical_weights(data, tmp_path, monkeypatch):
    graphs, compile = [], torch.compile
    # Inductor's C++ build would take most of the suite's time, so the traced graph is run as it is.
    monkeypatch.setattr(
        torch,
        "compile",
        lambda model, **options: compile(
            model, backend=lambda graph, _: graphs.append(graph) or graph, **options
        ),
    )
    assert main("train", *build_train_flags(data), "--compile", "--out", tmp_path / "compiled") == 0
    assert main("train", *build_train_flags(data), "--out", tmp_path / "plain") == 0
    assert len(graphs) == 2  # one for full batches, and one for the last batch
    assert_same_run(tmp_path / "compiled", tmp_path / "plain")


def test_progress_has_no_control_characters_without_a_terminal(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dalideg.base.progress.LOG_INTERVAL_SECONDS", 0)
    assert main("train", *build_train_flags(data), "--out", tmp_path) == 0
    err = capsys.readouterr().err
    assert "Epoch 2/3: 16 of 41, " in err and "\x1b" not in err and "\r" not in err
