"""Two ranks whose working directories differ, as on machines that share no disk."""

import os
import socket
import subprocess
import sys

import numpy as np
from references import generate_color_classes

SCRIPT = """
import os, pathlib, signal
import torch, torchmetrics
import dalideg
from dalideg.cli import main
from dalideg.training.trainer import Trainer

os.chdir("machine" + os.environ["RANK"])
is_first_rank = os.environ["RANK"] == "0"
attempts = iter(range(9))
def run_command(*arguments):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(next(attempts))
    return main(["train", "--device", "cpu", "--out", "run", *arguments])

step, seen_settings = Trainer.step, set()
def record_step(trainer, *arguments):
    step(trainer, *arguments)
    seen_settings.add((trainer.settings.optimizer.lr, trainer.settings.degradation.name))
    if not is_resumed:
        signal.raise_signal(signal.SIGTERM)
Trainer.step = record_step

is_resumed = False
flags = ["--data", "data.npz", "--model", "tiny-cnn", "--epochs", "1", "--batch_size", "8"]
assert run_command(*flags, "--lr", "0.007", "--degradation", "noise") == 143
is_resumed = True
assert pathlib.Path("run/config.yaml").exists() == is_first_rank
assert run_command(*flags, "--resume") == 0
assert seen_settings == {(0.007, "noise")}, seen_settings

assert run_command(*flags, "--data", "differing.npz", "--out", "second") == 2

torch.distributed.init_process_group("gloo")
if is_first_rank:
    metric = torchmetrics.Accuracy("multiclass", num_classes=3)
    model = dalideg.load_model("run")
    with_metric = dalideg.sweep(model, "data.npz", "jpeg", [50], metric=metric, device="cpu")
    plain = dalideg.sweep(model, "data.npz", "jpeg", [50], device="cpu")
    assert abs(with_metric.iloc[:, -1] - plain["top1"]).max() < 1e-6, with_metric
torch.distributed.barrier()
"""


def save_data(path, seed):
    (train_x, train_y), (test_x, test_y) = (
        generate_color_classes(24, seed=seed + offset) for offset in (0, 1)
    )
    np.savez(path, train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y)


def test_ranks_resume_with_rank_0_settings_reject_differing_data_and_sweep_independently(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    (tmp_path / "job.py").write_text(SCRIPT)
    for rank in range(2):
        directory = tmp_path / f"machine{rank}"
        directory.mkdir()
        save_data(directory / "data.npz", seed=0)
        save_data(directory / "differing.npz", seed=10 * rank)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    result = subprocess.run(
        [*torchrun, "--master-addr", "127.0.0.1", "--master-port", str(port), "job.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "rank 1 differs from rank 0 in its train data" in result.stderr
