"""Experiment trackers, offline."""

import logging
import shutil
import signal
import threading
from types import SimpleNamespace

import pandas as pd
import pytest
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from offline_environment import CLOSED_PORT_URL, OFFLINE_ENVIRONMENT

from dalideg.runs.output_directory import OutputDirectory
from dalideg.training import trackers
from dalideg.training.trackers import background
from dalideg.training.trackers.tracker import iterate_curve_series
from dalideg.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")  # in MLflow's file store

ROWS = [{"epoch": epoch, "train_loss": 1 / epoch} for epoch in (1, 2, 3)]


@pytest.fixture(autouse=True)
def use_offline_environment(tmp_path, monkeypatch):
    environment = OFFLINE_ENVIRONMENT | {
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def read_mlflow_run():
    """Return the only run of the store, with its metric histories and artifact names."""
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("dalideg").experiment_id])
    histories = {
        key: sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))
        for key in run.data.metrics
    }
    artifacts = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    return SimpleNamespace(
        status=run.info.status, params=run.data.params, histories=histories, artifacts=artifacts
    )


@pytest.mark.parametrize("signal_number", [signal.SIGUSR1, signal.SIGHUP])
def test_signal_saves_state_and_the_resumed_run_continues_its_tracker_run(
    npz, trained, tmp_path, monkeypatch, signal_number
):
    run = tmp_path / "run"
    end_epoch = Trainer.end_epoch

    def end_epoch_and_signal(trainer):
        end_epoch(trainer)
        if trainer.epoch == 2:
            signal.raise_signal(signal_number)

    monkeypatch.setattr(Trainer, "end_epoch", end_epoch_and_signal)
    flags = [*FAST_TRAINING_FLAGS, "--device", "cpu", "--precision", 32, "--logger", "mlflow"]
    assert main("train", "--data", npz, *flags, "--out", run) == 128 + signal_number
    assert read_mlflow_run().status == "KILLED"
    assert main("train", "--resume", "--out", run) == 0
    logged = read_mlflow_run()
    assert (logged.status, logged.params["model"]) == ("FINISHED", "tiny-cnn")
    losses = pd.read_csv(trained / "log.csv")["train_loss"]
    assert logged.histories["train_loss"] == list(enumerate(losses, 1))


def test_eval_logs_each_point_once_and_only_for_the_user_who_chose_the_tracker(run, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr("dalideg.report.page.build_section_plots", lambda *_: ())
    assert main("eval", run, "--levels", 10, "--logger", "mlflow,tensorboard", "--report", "false") == 0
    assert main("eval", run, "--levels", 50) == 0
    curve = pd.read_csv(run / "curve.csv").dropna(subset="level").sort_values("level")
    expected = list(zip(curve["level"], curve["loss"], strict=True))
    logged = read_mlflow_run()
    assert logged.histories["jpeg/loss"] == expected and len(logged.histories["train_loss"]) == 3
    assert {"curve.csv", "report.html"} <= logged.artifacts
    points = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("jpeg/loss")
    assert {point.step: point.value for point in points} == pytest.approx(dict(expected))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-user"))
    assert trackers.list_used_trackers(shutil.copytree(run, tmp_path / "copy")) == []


def test_unreachable_tracker_warns_without_credentials_and_later_receives_every_epoch(
    tmp_path, monkeypatch, caplog
):
    directory = OutputDirectory(tmp_path / "run")
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setenv("MLFLOW_TRACKING_URI", CLOSED_PORT_URL.replace("//", "//user:hunter2@"))
        with trackers.open_trackers(directory, ["mlflow"], {"lr": 0.1}) as group:
            group.log_epochs(ROWS[:2])
    assert "mlflow did not receive all" in caplog.text and "hunter2" not in caplog.text
    with trackers.open_trackers(directory, ["mlflow"], {"lr": 0.1}) as group:
        group.log_epochs(ROWS)
    assert read_mlflow_run().histories["train_loss"] == [(1, 1), (2, 1 / 2), (3, 1 / 3)]


def test_blocked_tracker_does_not_block_its_caller_and_a_failed_call_is_retried(monkeypatch):
    monkeypatch.setattr(background, "RETRY_INTERVAL_SECONDS", 0.01)
    is_released, is_logged, calls = threading.Event(), threading.Event(), []

    def log_epochs(rows):
        is_released.wait()
        calls.append(rows)
        if len(calls) == 1:
            raise ConnectionError("refused")
        is_logged.set()

    sender = background.BackgroundSender(
        "name", SimpleNamespace(connect=lambda: None, log_epochs=log_epochs, close=calls.append)
    )
    sender.submit("log_epochs", ROWS[:1])
    sender.submit("log_epochs", ROWS)
    assert not sender.wait_until_sent(0)
    is_released.set()
    assert is_logged.wait(60)
    sender.submit("close", "finished")
    assert sender.wait_until_sent(60) and calls[1:] == [ROWS, "finished"]


def test_fractional_levels_become_distinct_integer_steps():
    curve = pd.DataFrame({"degradation": "blur", "level": [None, 0.5, 1], "n": 9, "top1": [0.9, 0.8, 0.7]})
    assert dict(iterate_curve_series(curve)) == {
        "clean/top1": [(0, 0.9)],
        "blur/top1_x1000": [(500, 0.8), (1000, 0.7)],
    }


def test_unknown_or_unconfigured_tracker_is_refused_before_training(npz, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    for name, expected_message in (("mlfow", "did you mean mlflow"), ("mlflow", "MLFLOW_TRACKING_URI")):
        command = ["train", "--data", npz, "--logger", name, "--out", tmp_path / "run"]
        assert expected_message in run_expecting_error(capsys, *command)
    assert not (tmp_path / "run").exists()
