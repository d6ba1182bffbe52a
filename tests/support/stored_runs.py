"""Build fast training commands, and compare run directories."""

import pandas as pd
import torch
from command_line import SUPPORT_DIRECTORY

from dalideg.base.distributed import DistributedContext
from dalideg.tasks.task import TrainingContext

TIMING_COLUMNS = ["seconds", "data_wait_seconds", "images_per_second"]


def build_train_flags(data, model="create_dropout_model"):
    return [
        "--data",
        data,
        "--model",
        f"{SUPPORT_DIRECTORY}/networks.py:{model}",
        "--epochs",
        3,
        "--batch_size",
        8,
        "--device",
        "cpu",
    ]


def assert_same_run(first_run, second_run):
    for name in ("model.safetensors", "best.safetensors", "bad_files.csv"):
        assert (first_run / name).exists() == (second_run / name).exists()
        assert (
            not (first_run / name).exists()
            or (first_run / name).read_bytes() == (second_run / name).read_bytes()
        )
    pd.testing.assert_frame_equal(
        *(pd.read_csv(run / "log.csv").drop(columns=TIMING_COLUMNS) for run in (first_run, second_run)),
        rtol=1e-12,
    )


def build_training_loader(task, device="cpu"):
    context = TrainingContext(DistributedContext(torch.device(device)))
    data = task.build_datasets()
    return task.build_loaders(data, task.build_model(data, context), context)["train"]
