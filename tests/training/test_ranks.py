"""Distributed training under torchrun, with gloo on the loopback address."""

import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import SUPPORT_DIRECTORY, main
from hypothesis import given
from hypothesis import strategies as st
from references import generate_color_classes, generate_images
from safetensors.torch import load_file
from stored_runs import assert_same_run, build_train_flags

from dalideg import Augment, Loader


def launch_torchrun(process_count, *arguments, nodes=1, node=0, port=None):
    rendezvous_flags = [
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port or find_free_port(),
        "--nnodes",
        nodes,
        "--node-rank",
        node,
    ]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *rendezvous_flags,
        "--nproc-per-node",
        process_count,
        *arguments,
    ]
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_output(process):
    try:
        return process.communicate(timeout=200)[0]
    finally:
        process.terminate()


@pytest.fixture
def data(tmp_path):
    """Return a dataset whose last batches, of 2 and 1 images, leave some ranks with an empty shard."""
    (train_x, train_y), (test_x, test_y) = generate_color_classes(26), generate_color_classes(17, seed=1)
    np.savez(tmp_path / "d.npz", train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y)
    return tmp_path / "d.npz"


@given(count=st.integers(1, 40), batch_size=st.integers(1, 12), world_size=st.integers(2, 5))
def test_rank_shards_partition_each_batch_with_identical_augmentation(count, batch_size, world_size):
    data = generate_images(count, 8, 8), np.arange(count)
    shards = [
        Loader(data, Augment("noise"), batch_size, rank=rank, world_size=world_size, allow_empty=True)
        for rank in range(world_size)
    ]
    for (x, y), *parts in zip(Loader(data, Augment("noise"), batch_size), *shards, strict=True):
        images, labels = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        assert torch.equal(labels.sort().values, y.sort().values)
        assert torch.equal(images[labels.argsort()], x[y.argsort()])
        assert np.ptp([len(part) for _, part in parts]) <= 1


def test_three_ranks_match_one_process_in_training_sweeping_and_resuming(data, tmp_path):
    train_flags = [
        *build_train_flags(data, "create_model_without_batch_norm"),
        "--optimizer",
        "sgd",
        "--accumulate",
        2,
        "--precision",
        32,
    ]
    eval_command = [
        "eval",
        tmp_path / "one",
        "--degradation",
        "noise",
        "--levels",
        "10,100",
        "--device",
        "cpu",
    ]
    assert (
        main("train", *train_flags, "--out", tmp_path / "one") == main(*eval_command, "--batch_size", 5) == 0
    )
    commands = [
        (0, "train", *train_flags, "--out", tmp_path / "three"),
        (0, *eval_command, "--batch_size", 4, "--out", tmp_path / "three-swept"),
        (
            0,
            "train",
            *build_train_flags(data, "create_shakedrop_model"),
            "--rls",
            "--out",
            tmp_path / "uninterrupted",
        ),
        (
            143,
            "train",
            *build_train_flags(data, "create_shakedrop_model"),
            "--rls",
            "--out",
            tmp_path / "stopped",
        ),
        (0, "train", "--resume", "--out", tmp_path / "stopped"),
    ]
    # One launch runs them all, because starting three processes takes longer than any of them.
    (tmp_path / "job.py").write_text(f"""
import os, signal
from dalideg.cli import main
from dalideg.training.trainer import Trainer

step = Trainer.step
def step_then_terminate(trainer, *arguments):
    step(trainer, *arguments)
    if status == "143" and (trainer.epoch, trainer.batch, trainer.ranks.rank) == (1, 2, 2):
        signal.raise_signal(signal.SIGTERM)
Trainer.step = step_then_terminate
for attempt, (status, *command) in enumerate({[list(map(str, command)) for command in commands]}):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt)
    assert main(command) == int(status)
""")
    output = wait_for_output(process := launch_torchrun(3, tmp_path / "job.py"))
    assert process.returncode == 0, output
    assert output.count("epoch 1/3") == 3 and "from batch 2 of epoch 2" in output

    torch.testing.assert_close(*(load_file(tmp_path / run / "model.safetensors") for run in ("three", "one")))
    logs = [
        pd.read_csv(tmp_path / run / "log.csv")[["n", "train_loss", "test_loss", "test_top1"]]
        for run in ("three", "one")
    ]
    pd.testing.assert_frame_equal(*logs, rtol=1e-4)
    distributed_curve, single_process_curve = (
        pd.read_csv(tmp_path / run / "curve.csv") for run in ("three-swept", "one")
    )
    float_columns = ["loss", "confidence", "ece"]  # their rounding depends on the batch size
    pd.testing.assert_frame_equal(
        distributed_curve.drop(columns=float_columns),
        single_process_curve.drop(columns=float_columns),
        check_exact=True,
    )
    np.testing.assert_allclose(
        distributed_curve[float_columns], single_process_curve[float_columns], rtol=1e-5, atol=1e-6
    )
    assert_same_run(tmp_path / "stopped", tmp_path / "uninterrupted")


def test_failure_on_one_node_terminates_both_nodes_with_its_message(data, tmp_path):
    command, port = (
        [
            SUPPORT_DIRECTORY.parents[1] / "train.py",
            *build_train_flags(data, "create_model_failing_on_rank_1"),
            "--out",
            tmp_path / "run",
        ],
        find_free_port(),
    )
    processes = [launch_torchrun(1, *command, nodes=2, node=node, port=port) for node in range(2)]
    outputs = [wait_for_output(process) for process in processes]
    assert all(process.returncode != 0 for process in processes)
    assert "error: the job failed on rank 1: simulated failure" in outputs[0], outputs[0]
    assert "ZeroDivisionError: simulated failure" in outputs[1]
