"""End-to-end tests of the commands, from flags to output files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from references import generate_color_classes, generate_images, save_class_directories

import dalideg
from dalideg import cli
from dalideg.base.distributed import DistributedContext
from dalideg.base.precision import has_amx
from dalideg.base.settings import flatten_settings
from dalideg.commands.preview.command import render_preview_rows
from dalideg.commands.preview.flags import PreviewSettings
from dalideg.runs import run_directory as runs
from dalideg.tasks import build_train_settings
from dalideg.tasks.classify.task import Classification
from dalideg.training import optimizers
from dalideg.training.objective import Objective
from dalideg.training.optimizers import compute_learning_rate
from dalideg.training.state import read_state
from dalideg.training.trainer import Trainer

ROOT = Path(__file__).parents[2]


def test_train_and_eval_write_consistent_logs_and_curves(run, capsys):
    log = pd.read_csv(run / "log.csv")
    assert (
        log["epoch"].tolist() == [1, 2, 3]
        and log["n"].tolist() == [129] * 3
        and log["test_top1"].iloc[-1] > 0.9
    )
    assert main("eval", run) == 0
    assert "81-100" in capsys.readouterr().out
    lines = (run / "curve.csv").read_text().splitlines()
    assert [line.split(",")[:4] for line in (*lines[1:3], lines[-1])] == [
        ["jpeg", "0", "", "30"],
        ["jpeg", "1", "100", "30"],
        ["jpeg", "100", "1", "30"],
    ]
    curve, intervals = (
        pd.read_csv(run / "curve.csv"),
        pd.read_csv(run / "intervals.csv", index_col="interval"),
    )
    assert curve["loss"].iloc[0] == pytest.approx(log["test_loss"].iloc[-1], rel=1e-2)
    assert intervals.loc["1-20", "top1"] == pytest.approx(curve["top1"].iloc[-20:].mean())
    metadata = json.loads((run / "sweep.json").read_text())
    assert {
        "format_version",
        "cost",
        "model",
        "data",
        "preprocessing",
        "engine",
        "device",
        "precision",
        "seed",
        "degrade_at",
        "data_name",
        "scales",
        "training",
        "training_data",
        "training_duplicates",
        "rows",
    } == metadata.keys()
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_stored_config_reproduces_the_weights(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main("train", "--config", trained / "config.yaml") == 0
    second_run = tmp_path / "runs" / "colours-tiny-cnn-jpeg-cutblur-seed0"
    assert (second_run / "model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()


def test_format_1_run_evaluates_reports_and_loads_state(tmp_path):
    """The fixture is a linear model that predicts an image's brightest channel."""
    run = Path(shutil.copytree(ROOT / "tests" / "format-1", tmp_path / "run"))
    images, labels = generate_color_classes(10, classes=2)
    np.savez(tmp_path / "d.npz", test_x=images, test_y=labels, classes=["red", "green"])
    assert (
        main(
            "eval",
            run,
            "--model",
            f"{run}/linear.py:create",
            "--data",
            tmp_path / "d.npz",
            "--levels",
            50,
            "--out",
            tmp_path / "new",
        )
        == 0
    )
    assert pd.read_csv(tmp_path / "new" / "curve.csv")["top1"].tolist() == [1, 1]
    assert main("report", run, "--out", tmp_path) == 0
    assert pd.read_csv(tmp_path / "tables" / "jpeg-top1.csv")["top1"].tolist() == [1, 1, 1]
    state, settings = read_state(run), runs.read_settings(run)
    model = dalideg.create_model(f"{run}/linear.py:create", 2)
    trainer = Trainer(
        model,
        Objective("top1", Classification.losses, Classification.scores),
        settings,
        DistributedContext(torch.device("cpu")),
        "32",
    )
    trainer.load_state_dict(state.trainer)
    assert trainer.epoch == 2 and torch.equal(model[2].weight, runs.read_weights(run)[1]["2.weight"])


def test_eval_merges_rows_only_with_identical_settings(run, tmp_path, capsys):
    command = ["eval", run, "--report", "false"]
    assert main(*command, "--levels", "10,90") == main(*command, "--levels", "[50, 10]") == 0
    assert main(*command, "--degradation", "salt-pepper") == 0
    curve = pd.read_csv(run / "curve.csv")
    assert curve.query("degradation == 'jpeg'")[["step", "level"]].fillna(0).values.tolist() == [
        [0, 0],
        [1, 90],
        [2, 50],
        [3, 10],
    ]
    assert len(curve) == 30 and pd.read_csv(run / "intervals.csv").query("degradation == 'jpeg'")[
        "interval"
    ].tolist() == ["clean"]
    before = (run / "curve.csv").read_bytes()
    for flags, expected_message in (
        (["--seed", 1], "seed"),
        (["--split", "train"], "data"),
        (["--engine", "dali"], "engine"),
        (["--image_size", 8], "preprocessing"),
    ):
        assert f"another {expected_message}; choose another --out" in run_expecting_error(
            capsys, "eval", run, *flags
        )
    assert (run / "curve.csv").read_bytes() == before
    assert main(*command, "--split", "train", "--levels", 5, "--out", tmp_path / "other") == 0


@pytest.mark.parametrize(
    "flags",
    [
        [
            "--model",
            "timm/test_resnet",
            "--optimizer",
            "sgd",
            "--schedule",
            "step",
            "--milestones",
            "2",
            "--precision",
            "auto" if has_amx() else "bf16",
        ],
        [
            "--model",
            f"{ROOT}/models/custom_cnn.py:create",
            "--optimizer",
            "radam",
            "--engine",
            "dali",
            "--degradation",
            "blur",
        ],
        [
            "--model",
            "timm/test_vit",
            "--image_size",
            "32",
            "--flip",
            "false",
            "--degradation",
            "noise",
            "--levels",
            "5,10",
        ],
        [
            "--model",
            "small-cnn",
            "--image_size",
            "4",
            "--pad",
            "0",
            "--precision",
            "fp16",
            "--method",
            "mixed",
        ],
    ],
)
def test_training_loss_decreases_for_each_model_and_optimizer(npz, tmp_path, device, flags):
    assert (
        main("train", "--data", npz, *FAST_TRAINING_FLAGS, *flags, "--device", device, "--out", tmp_path) == 0
    )
    losses = pd.read_csv(tmp_path / "log.csv")["train_loss"]
    assert losses.iloc[-1] < losses.iloc[0]
    assert main("eval", tmp_path, "--levels", 1, "--device", device, "--report", "false") == 0


@pytest.mark.parametrize("count", [2, 3])
def test_sets_smaller_than_a_batch_train_batch_norm(tmp_path, count):
    images, labels = generate_color_classes(count, size=2)
    np.savez(tmp_path / "d.npz", train_x=images, train_y=labels, test_x=images + 1, test_y=labels)
    assert main("train", "--data", tmp_path / "d.npz", *FAST_TRAINING_FLAGS, "--out", tmp_path / "run") == 0
    assert pd.read_csv(tmp_path / "run" / "log.csv")["n"].tolist() == [count] * 3


def test_eval_excludes_training_images_of_unsplit_data(tmp_path):
    images = [generate_images(1, 20 + index, 50, index)[0] for index in range(40)]
    data, run = tmp_path / "photos", tmp_path / "run"
    save_class_directories(data, images, ["cat", "dog"] * 20)
    assert (
        main(
            "train",
            "--data",
            data,
            *FAST_TRAINING_FLAGS,
            "--epochs",
            1,
            "--image_size",
            16,
            "--degrade_at",
            "native",
            "--out",
            run,
        )
        == 0
    )
    assert pd.read_csv(run / "log.csv")["n"].item() == 36

    def run_eval(name, *flags):
        assert main("eval", run, "--levels", 10, "--out", tmp_path / name, "--report", "false", *flags) == 0
        metadata = json.loads((tmp_path / name / "sweep.json").read_text())
        del metadata["cost"]["latency_ms"]  # a timing
        return metadata

    first = run_eval("first")
    assert first["data"]["images"] == 4 and first["degrade_at"] == "native"
    assert run_eval("moved", "--data", shutil.copytree(data, tmp_path / "copy"))["data"] == first["data"]
    (tmp_path / "copy" / json.loads((run / "held_out.json").read_text())["samples"][0]).unlink()
    for name, flags in (("moved and cut", []), ("by name", ["--split", "Test"])):
        assert run_eval(name, "--data", tmp_path / "copy", *flags)["data"]["images"] == 3
    assert run_eval("part", "--data", data / "cat")["data"]["images"] == 2
    save_class_directories(data / "cat", [image // 2 for image in images[:15]], ["0 added"] * 15)
    assert run_eval("grown") == first
    table = dalideg.sweep(dalideg.load_model(run), data, "jpeg", [10])
    assert table["loss"].tolist() == pytest.approx(
        pd.read_csv(tmp_path / "first" / "curve.csv")["loss"].tolist()
    )
    assert main("eval", run, "--split", "val", "--out", tmp_path / "no val") == 2
    assert run_eval("trained", "--split", "train")["data"]["images"] == 51
    for split in ("train", "test"):
        shutil.copytree(tmp_path / "copy", tmp_path / "divided" / split)
    assert main("eval", run, "--data", tmp_path / "divided", "--out", tmp_path / "leaky") == 2
    assert run_eval("everything", "--split", "all")["data"]["images"] == 55
    save_class_directories(tmp_path / "new", [255 - image for image in images], ["cat", "dog"] * 20)
    assert run_eval("fresh", "--data", tmp_path / "new")["data"]["images"] == 40


def test_held_out_images_are_identified_after_reordering(tmp_path):
    images, labels = generate_color_classes(30)
    np.savez(tmp_path / "d.npz", train_x=images, train_y=labels)
    np.savez(tmp_path / "other.npz", train_x=images[::-1], train_y=labels[::-1])
    assert main("train", "--data", tmp_path / "d.npz", *FAST_TRAINING_FLAGS, "--out", tmp_path / "run") == 0
    assert main("eval", tmp_path / "run", "--data", tmp_path / "other.npz", "--levels", 5) == 0
    clean, log = (
        pd.read_csv(tmp_path / "run" / "curve.csv").iloc[0],
        pd.read_csv(tmp_path / "run" / "log.csv"),
    )
    assert clean["n"] == 3 and clean["loss"] == pytest.approx(log["test_loss"].iloc[-1], rel=0.05)


def test_fused_sgd_is_correct_after_a_skipped_first_step(monkeypatch):
    monkeypatch.setattr(optimizers, "FUSED_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    model, scaler = torch.nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
    config = build_train_settings({"data": "digits", "optimizer": "sgd", "lr": 0.1, "weight_decay": 0})
    optimizer, before = (
        optimizers.create_optimizer(model, config.optimizer, torch.device("cpu")),
        model.weight.item(),
    )
    for gradient in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model.weight.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.weight.item() == pytest.approx(before - 0.19)


def test_out_of_memory_error_suggests_a_smaller_batch(npz, tmp_path, monkeypatch, capsys):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "step", raise_out_of_memory)
    assert "--batch_size" in run_expecting_error(capsys, "train", "--data", npz, "--out", tmp_path)


def test_bad_files_raise_or_are_skipped_and_listed(tmp_path, capsys):
    bad = [
        save_class_directories(tmp_path / "data" / split, *generate_color_classes(20, seed=len(split)))[4]
        for split in ("test", "train")
    ]
    for path in bad:
        path.write_bytes(path.read_bytes()[:200])
    command = ["train", "--data", tmp_path / "data", *FAST_TRAINING_FLAGS, "--out", tmp_path / "run"]
    assert str(bad[1]) in run_expecting_error(capsys, *command)
    assert main(*command, "--on_bad", "skip") == main("eval", tmp_path / "run", "--levels", 5) == 0
    assert pd.read_csv(tmp_path / "run" / "bad_files.csv")["path"].tolist() == list(map(str, bad))
    assert pd.read_csv(tmp_path / "run" / "bad_files_in_sweep.csv")["path"].tolist() == [str(bad[0])]
    assert {
        *pd.read_csv(tmp_path / "run" / "log.csv")["n"],
        *pd.read_csv(tmp_path / "run" / "curve.csv")["n"],
    } == {19}


def test_later_recipes_and_flags_take_precedence():
    recipes = ["--config", "cifar10-jpeg", "--config", ROOT / "models/small-cnn-sgd.yaml"]
    config = cli.parse_command(
        "train",
        list(map(str, [*recipes, "--epochs", 2, "--lr", "1e-2", "--pretrained", "--clean_box", "none"])),
    )
    config = SimpleNamespace(**flatten_settings(config))
    assert (config.data, config.optimizer, config.milestones) == ("cifar10", "sgd", [15, 25])
    assert (config.epochs, config.lr, config.pretrained, config.clean_box) == (2, 0.01, True, "none")


def test_learning_rate_schedules_match_torch():
    from torch.optim import lr_scheduler

    for settings, create in (
        ({"schedule": "cosine"}, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40)),
        ({"schedule": "step"}, lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [20, 30])),
        (
            {"schedule": "step", "milestones": [1], "gamma": 0.2},
            lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [5], 0.2),
        ),
    ):
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
        scheduler, config = (
            create(optimizer),
            build_train_settings(dict(data="digits", epochs=8, lr=0.5, warmup_epochs=0, **settings)),
        )
        for step in range(40):
            assert compute_learning_rate(config.optimizer, step, 5) == pytest.approx(
                scheduler.get_last_lr()[0]
            )
            optimizer.step()
            scheduler.step()
    assert [
        compute_learning_rate(
            build_train_settings({"data": "digits", "epochs": 8, "lr": 1}).optimizer, step, 5
        )
        for step in range(5)
    ] == [
        0.25,
        0.5,
        0.75,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--levels", "0,50"], "quality must be a whole number from 1 to 100, not 0"),
        (["--levels", "ten"], "--levels: invalid list of numbers"),
        (["--degradation", "saltpepper"], "did you mean salt-pepper"),
        (["--method", "cutblurr"], "did you mean cutblur"),
        (["--model", "resnet34"], "timm/resnet34"),
        (["--model", "timm/resnet81"], "did you mean resnet18"),
        (["--model", "absent.py:create"], "no model file"),
        (["--model", f"{ROOT}/models/custom_cnn.py:creat"], "did you mean create"),
        (["--model", f"{ROOT}/models/custom_cnn.py:make_conv_block"], "num_classes"),
        (["--model", f"{ROOT}/models/custom_cnn.py"], "file.py:factory"),
        (["--data", "cifar-10"], "did you mean cifar10"),
        (["--data", "absent.npz"], "no file or directory"),
        (["--epoch", "3"], "did you mean epochs"),
        (["--epochs", "0"], "epochs must be at least 1"),
        (["--epochs", "many"], "epochs"),
        (["--milestones", "1.5"], "invalid list of integers '1.5'; write a list as"),
        (["--bach_size=3"], "unknown setting 'bach_size'; did you mean batch_size"),
        (["--optimizer", "adam"], "did you mean"),
        (["--precision", "16"], "unknown precision"),
        (["--config", "absent.yaml"], "absent.yaml"),
    ],
)
def test_invalid_flag_prints_one_line_and_writes_nothing(npz, tmp_path, capsys, flags, expected_message):
    assert expected_message in run_expecting_error(
        capsys, "train", "--data", npz, "--out", tmp_path / "run", *flags
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("bach_size: 3\n", "did you mean batch_size"),
        ("epochs: [1\n", "line"),
        ("levels: [ten]\n", "invalid list of numbers"),
        ("levels: 1:100:1e-9\n", "at most 10,000"),
        ("format_version: 99\n", "format version 99"),
    ],
)
def test_train_rejects_invalid_recipes(tmp_path, capsys, text, expected_message):
    (tmp_path / "recipe.yaml").write_text(text)
    assert expected_message in run_expecting_error(
        capsys, "train", "--data", "digits", "--config", tmp_path / "recipe.yaml"
    )


def test_commands_reject_occupied_unfinished_or_damaged_runs(npz, trained, run, tmp_path, capsys):
    before = (run / "model.safetensors").read_bytes()
    assert "already holds a run" in run_expecting_error(capsys, "train", "--data", npz, "--out", run)
    assert "holds another run" in run_expecting_error(capsys, "eval", trained, "--out", run)
    assert (run / "model.safetensors").read_bytes() == before
    assert "did you mean train" in run_expecting_error(capsys, "trian")
    assert "data" in run_expecting_error(capsys, "train")
    assert "not a run directory" in run_expecting_error(capsys, "eval", tmp_path)
    assert "stopped being finite" in run_expecting_error(
        capsys, "train", "--data", npz, *FAST_TRAINING_FLAGS, "--lr", "1e30", "--out", tmp_path / "wild"
    )
    assert "did not finish" in run_expecting_error(capsys, "eval", tmp_path / "wild")
    np.savez(tmp_path / "more.npz", test_x=generate_images(2, 16, 16), test_y=[0, 7])
    assert "labels beyond the model's 3 classes: '7'" in run_expecting_error(
        capsys, "eval", run, "--data", tmp_path / "more.npz"
    )
    (run / "model.safetensors").write_bytes(before[:500])
    assert "damaged" in run_expecting_error(capsys, "eval", run)
    (run / "config.yaml").write_text(yaml.safe_dump({"format_version": 99, "novel": 1}))
    assert "format version 99" in run_expecting_error(capsys, "eval", run)


def test_help_does_not_import_torch_or_numba():
    for arguments in (
        ["-m", "dalideg", "--help"],
        [ROOT / "train.py", "--help"],
        [ROOT / "eval.py", "--help"],
    ):
        process = subprocess.run(
            [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
        )
        assert (
            "usage: dalideg" in process.stdout
            and "torch" not in process.stderr
            and "numba" not in process.stderr
        )


def test_demo_trains_both_methods_in_an_unused_directory(tmp_path, monkeypatch):
    from dalideg.data.readers import digits

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(digits, "COUNTS", {"train": 40, "test": 10})
    monkeypatch.setattr(digits, "generate_digits", digits.generate_digits.__wrapped__)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    assert main("demo", "--epochs", 1) == 0
    out = tmp_path / "runs" / "demo-2"
    assert set(pd.read_csv(out / "tables" / "salt-pepper-top1.csv")["series"]) == {"clean", "erase-cutblur"}
    assert dalideg.load_model(out / "clean").pretrained_cfg["label_names"] == list("0123456789")


@pytest.mark.parametrize("crop", ["pad", "resized"])
def test_preview_matches_degrade_and_loader(npz, tmp_path, capsys, crop):
    config = PreviewSettings(
        data=str(npz), degradation="noise", count=3, seed=4, crop=crop, image_size=16, device="cpu"
    )
    ids, _, rows = render_preview_rows(config)
    options = {"crop": crop, "image_size": 16, "shuffle": False, "mean": 0, "std": 1 / 255, "device": "cpu"}

    def load_images(augment):
        images = torch.cat([x for x, _ in dalideg.Loader(npz, augment, **options)])
        return images[ids].permute(0, 2, 3, 1).round().byte().numpy()

    np.testing.assert_array_equal(rows["sigma 50"], dalideg.degrade(load_images(None), "noise", 50, ids=ids))
    np.testing.assert_array_equal(
        rows["method cutblur"], load_images(dalideg.Augment("noise", "cutblur", seed=4))
    )
    command = ["preview", "--data", npz, "--count", 1, "--levels", 5, "--out", tmp_path / "p.png"]
    assert main(*command) == 0 and "already exists" in run_expecting_error(capsys, *command)
