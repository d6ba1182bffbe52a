"""Training with CUDA graphs, which a CPU emulates, and the optimizers and schedules that it uses."""

import copy
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import SUPPORT_DIRECTORY, main, run_expecting_error
from graph_emulator import enable_graphs
from matplotlib import cbook
from PIL import Image
from stored_runs import assert_same_run
from torch import nn

from dalideg import create_model
from dalideg.models.graphs.function import GraphedFunction
from dalideg.tasks import build_train_settings
from dalideg.training import checkpoints, optimizers
from dalideg.training.radam import FusedRAdam
from dalideg.training.trainer import Trainer


@pytest.fixture
def command(npz, device, monkeypatch):
    """Return a command of 4 epochs, each of two full batches and a short one."""
    enable_graphs(monkeypatch)
    model = f"{SUPPORT_DIRECTORY}/networks.py:create_dropout_model"
    yield [
        *("train", "--data", npz, "--model", model, "--epochs", 4, "--batch_size", 50),
        *("--device", device, "--deterministic"),
    ]
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def graphed_functions(monkeypatch):
    instances, initialize = [], GraphedFunction.__init__
    monkeypatch.setattr(
        GraphedFunction, "__init__", lambda self, *values: instances.append(self) or initialize(self, *values)
    )
    return instances


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer adamw --ema 0.9 --mixup 0.5 --precision 32",
        "--optimizer sgd --precision fp16 --clip_norm 1 --accumulate 2",
        "--optimizer radam --precision bf16 --label_smoothing 0.1",
        "--optimizer muon --model whitened-cnn --model_args.width 2",
    ],
)
def test_graphed_run_with_a_resume_equals_the_eager_run(
    command, flags, graphed_functions, tmp_path, monkeypatch
):
    command += flags.split()
    assert main(*command, "--cuda_graph", "false", "--out", tmp_path / "eager") == 0
    step = Trainer.step

    def step_then_terminate(trainer, *arguments):
        step(trainer, *arguments)
        if (trainer.epoch, trainer.batch) == (1, 1):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Trainer, "step", step_then_terminate)
    command += ["--cuda_graph", "true", "--resume", "--out", tmp_path / "graphed"]
    assert (main(*command), main(*command)) == (143, 0)
    assert graphed_functions[-2].replay_count == 2 and graphed_functions[-2].is_replaying
    assert_same_run(tmp_path / "graphed", tmp_path / "eager")


def test_short_batches_and_test_passes_get_their_own_graphs(command, graphed_functions, tmp_path, caplog):
    command += ["--epochs", 6, "--precision", 32]
    for mode in ("false", "auto"):
        assert main(*command, "--cuda_graph", mode, "--out", tmp_path / mode) == 0
    assert [graphed.replay_count for graphed in graphed_functions] == [0, 0, (12 - 3) + (6 - 3), 5 - 3]
    assert not caplog.messages
    assert_same_run(tmp_path / "auto", tmp_path / "false")


def test_cuda_graph_rejects_a_cpu_and_unknown_modes(npz, tmp_path, capsys):
    command = ["train", "--data", npz, "--device", "cpu", "--out", tmp_path / "run", "--cuda_graph"]
    assert "requires a CUDA device" in run_expecting_error(capsys, *command)
    assert "auto, true or false" in run_expecting_error(capsys, *command, "always")
    assert not (tmp_path / "run").exists()


def test_short_epochs_skip_saves_and_test_passes_but_lose_no_log_row(command, device, tmp_path, monkeypatch):
    saved_epochs, encode = [], checkpoints.encode_state
    monkeypatch.setitem(checkpoints.MAX_SAVE_TIME_FRACTIONS, device, 1e-12)
    monkeypatch.setattr(
        checkpoints, "encode_state", lambda state: saved_epochs.append(len(state.log)) or encode(state)
    )
    assert (
        main(*command, "--cuda_graph", "false", "--test_every", 3, "--val_share", 0.2, "--out", tmp_path) == 0
    )
    log = pd.read_csv(tmp_path / "log.csv")
    assert saved_epochs == [1, 4] and log["val_top1"].count() == 4
    assert log["test_top1"].notna().tolist() == [False, False, True, True]
    assert (tmp_path / "best.safetensors").exists()


def test_fused_radam_equals_torch_with_idle_parameters_and_across_a_reload(device):
    torch.manual_seed(0)
    expected = [nn.Parameter(torch.randn(4, 3, device=device)) for _ in range(3)]
    actual = copy.deepcopy(expected)
    reference = torch.optim.RAdam(expected, 0.1, weight_decay=0.1, decoupled_weight_decay=True)
    fused = FusedRAdam([{"params": actual, "lr": torch.tensor(0.1, device=device)}], 0.1, 0.1)
    for step in range(30):
        for index, scale in enumerate((1, 1e-8, 1)):  # at 1e-8, the update depends on epsilon
            gradient = scale * torch.randn(4, 3, device=device)
            expected[index].grad = actual[index].grad = None if index == 2 and step % 3 else gradient
        for optimizer in (reference, fused):
            optimizers.set_learning_rate(optimizer, 0.1 / (1 + step % 2))
            optimizer.step()
        if step == 10:
            optimizers.load_optimizer_state(fused, copy.deepcopy(reference.state_dict()))
    torch.testing.assert_close(actual, expected)


def test_muon_orthogonalizes_hidden_filters_and_leaves_the_head_to_adam():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(8, 8))
    settings = build_train_settings({"data": "digits", "optimizer": "muon", "weight_decay": 0}).optimizer
    optimizer = optimizers.create_optimizer(model, settings, torch.device("cpu"))
    initial = copy.deepcopy(model)
    model(torch.randn(64, 4, 3, 3)).square().sum().backward()
    optimizer.step()
    filter_update, head_update = ((model[i].weight - initial[i].weight).detach().flatten(1) for i in (0, 2))
    assert torch.linalg.svdvals(filter_update)[:6] / settings.lr == pytest.approx([1] * 6, abs=0.1)
    assert head_update.abs().std() < 0.01 * head_update.abs().mean()  # Adam's first step is a sign


def test_whitened_cnn_decorrelates_a_photo_and_keeps_its_filter_norm():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = torch.tensor(np.asarray(Image.open(file).reduce(8))).permute(2, 0, 1)[None] / 64 - 2
    model = create_model("whitened-cnn", 3, width=4)
    patches = nn.functional.unfold(photo, 2)[0]
    components = model[0].convolution(photo)[0, :12].flatten(1)
    assert torch.linalg.cond(components.corrcoef()) < 20 < 1000 < torch.linalg.cond(patches.corrcoef())
    weight = model[1].entry[0].weight
    weight.data *= 7
    model(photo)
    assert weight.norm().item() == pytest.approx(4**0.5)


def test_linear_schedule_equals_torch():
    config = {"data": "digits", "schedule": "linear", "epochs": 2, "warmup_epochs": 0, "lr": 0.5}
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 10)
    for step in range(10):
        actual = optimizers.compute_learning_rate(build_train_settings(config).optimizer, step, 5)
        assert actual == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
