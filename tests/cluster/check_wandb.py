"""Weights & Biases: offline, and with a server that is down."""

import json
import struct
import sys

import pandas as pd
from command_line import FAST_TRAINING_FLAGS
from offline_environment import OFFLINE_ENVIRONMENT
from services import Service

_BLOCK_BYTES = 32768


def run_command(directory, *arguments, **environment):
    environment = OFFLINE_ENVIRONMENT | {"HOME": str(directory)} | environment
    service = Service([sys.executable, "-m", "dalideg", *arguments], directory / "output.log", environment)
    service.assert_exit_status()
    return service.log_path.read_text()


def iterate_records(path):
    """Parse an offline run, which is a LevelDB log of protocol buffers after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        if -offset % _BLOCK_BYTES < 7:
            offset += -offset % _BLOCK_BYTES
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(payload)
            payload = b""


def test_offline_run_has_each_epoch_once_and_the_curve_and_report(npz, tmp_path):
    run_command(tmp_path, "train", "--data", npz, *FAST_TRAINING_FLAGS, "--logger", "wandb", "--out", "run")
    run_command(tmp_path, "eval", "run", "--levels", "10,50")
    paths = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len(paths) == 2 and paths[0].name == paths[1].name
    records = [record for path in paths for record in iterate_records(path)]
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    losses = pd.read_csv(tmp_path / "run" / "log.csv")["train_loss"].tolist()
    assert [row["train_loss"] for row in history if "epoch" in row and "train_loss" in row] == losses
    assert {"report", "jpeg/top1_table"} <= set().union(*history)
    assert any(item.key == "batch_size" for record in records for item in record.config.update)


def test_training_finishes_while_the_server_is_down(npz, tmp_path):
    arguments = ["train", "--data", npz, *FAST_TRAINING_FLAGS, "--logger", "wandb", "--out", "run"]
    output = run_command(tmp_path, *arguments, WANDB_MODE="online", WANDB_API_KEY="0" * 40)
    assert "wandb did not receive all" in output and (tmp_path / "run" / "model.safetensors").exists()
