"""Distillation, freezing, Mixup and CutMix, transforms, weight decay, and `dalideg harden`."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import FAST_TRAINING_FLAGS, main, parse_settings, run_expecting_error
from references import generate_color_classes, save_class_directories
from safetensors.torch import load_file

import dalideg
from dalideg.base.signals import Terminated
from dalideg.data.source import ArraySource
from dalideg.data.split import Split
from dalideg.loading.crop_config import ResizeCropConfig
from dalideg.models.networks.routed import RoutedModel
from dalideg.tasks import build_train_settings
from dalideg.tasks.classify.mixing import mix_batch
from dalideg.tasks.harden.input_quality import check_images_are_clean
from dalideg.tasks.harden.objective import compute_router_threshold
from dalideg.tasks.harden.task import _ValidationLoader
from dalideg.training.checkpoints import Checkpointer
from dalideg.training.optimizers import create_optimizer


def read_state_dict(run):
    return load_file(run / "model.safetensors")


@pytest.fixture
def unlabeled_directory(tmp_path):
    save_class_directories(tmp_path, generate_color_classes(90, seed=5)[0], ["flat"] * 90)
    return tmp_path / "flat"


def test_student_learns_from_teacher_without_labels(run, npz, unlabeled_directory, tmp_path, capsys):
    flags = [
        "--data",
        unlabeled_directory,
        *FAST_TRAINING_FLAGS,
        "--epochs",
        8,
        "--teacher",
        run,
        "--out",
        tmp_path / "student",
    ]
    assert main("train", *flags) == 0 and "outputs and features" in capsys.readouterr().out
    assert dalideg.sweep(dalideg.load_model(tmp_path / "student"), npz, "jpeg", [90])["top1"][0] > 0.9


def test_frozen_submodules_and_norm_statistics_are_unchanged(run, npz, tmp_path, capsys):
    flags = ["train", "--data", npz, *FAST_TRAINING_FLAGS, "--init", run, "--teacher", run]
    assert (
        main(*flags, "--freeze", "0,2", "--out", tmp_path / "a")
        == main(*flags, "--freeze", "norms", "--out", tmp_path / "b")
        == 0
    )
    before = read_state_dict(run)
    unchanged_with_submodules, unchanged_with_norms = (
        {key for key, value in read_state_dict(tmp_path / name).items() if value.equal(before[key])}
        for name in "ab"
    )
    assert unchanged_with_submodules == {key for key in before if key.startswith(("0.", "2."))}
    assert unchanged_with_norms == {key for key in before if "running" in key or "tracked" in key}
    assert "unknown part to freeze" in run_expecting_error(capsys, *flags, "--freeze", "layer9")


@pytest.mark.parametrize("alphas", [(1, 0), (0, 1)])
def test_mixed_targets_equal_the_pixel_mixing_weights(alphas):
    np.random.seed(0)
    images, targets = mix_batch(torch.eye(5)[:, :, None, None].expand(5, 5, 20, 20), torch.eye(5), *alphas)
    torch.testing.assert_close(images.mean((2, 3)), targets)
    assert targets[0, 0] < 1 and targets[4, 4] == 1


def test_transform_depends_on_seed_and_not_on_batch_size(npz, tmp_path):
    from torchvision.transforms import v2

    first, second = (
        torch.cat([x for x, _ in dalideg.Loader(npz, dalideg.Augment(), size, transform=v2.RandAugment())])
        for size in (7, 50)
    )
    assert first.equal(second) and not first.equal(
        torch.cat([x for x, _ in dalideg.Loader(npz, dalideg.Augment())])
    )
    (tmp_path / "t.py").write_text("from torchvision.transforms.v2 import AugMix")
    flags = ["--epochs", 1, "--mixup", 0.2, "--cutmix", 1, "--transform", f"{tmp_path}/t.py:AugMix"]
    assert main("train", "--data", npz, *FAST_TRAINING_FLAGS, *flags, "--out", tmp_path / "run") == 0


def test_biases_and_norms_are_decayed_only_with_decay_all_or_format_1():
    model = dalideg.create_model("tiny-cnn", 3)
    for layer, skips_vector_decay in (
        ({}, True),
        ({"decay_all": True}, False),
        ({"format_version": 1}, False),
    ):
        settings = build_train_settings({"data": "digits", **layer})
        groups = create_optimizer(model, settings.optimizer, torch.device("cpu")).param_groups
        assert {
            (parameter.ndim > 1, group["weight_decay"] > 0)
            for group in groups
            for parameter in group["params"]
        } == {(True, True), (False, not skips_vector_decay)}
    assert parse_settings("train", "--data", "digits", "--config", "vgg16").decay_all


def test_router_selects_expert_or_original_per_image(monkeypatch):
    model = RoutedModel(dalideg.create_model("small-cnn", 10)).eval()
    assert sum(map(torch.numel, model.parameters())) < 1.3 * sum(map(torch.numel, model.model.parameters()))
    model.specialist[-1].data *= -1
    images = torch.randn(9, 3, 16, 16)
    monkeypatch.setattr(model.gate, "forward", lambda batch: batch[:, 0, 0, 0])
    expected = torch.where(images[:, :1, 0, 0] > 0, model.run_expert(images), model.model(images))
    torch.testing.assert_close(model(images), expected)


def test_harden_needs_no_labels_and_gives_an_ordinary_run(
    run, npz, unlabeled_directory, tmp_path, capsys, monkeypatch
):
    (tmp_path / "p.py").write_text(
        "import dalideg\ndalideg.register_degradation('turned', lambda x, *_: x[..., ::-1] // 128 * 200, [1])"
    )
    harden = [
        "harden",
        "--model",
        run,
        "--data",
        unlabeled_directory,
        "--plugin",
        tmp_path / "p.py",
        "--degradation",
        "turned",
        "--epochs",
        6,
        "--lr",
        0.003,
        "--batch_size",
        8,
        "--out",
    ]
    assert (
        main(*harden, tmp_path / "uninterrupted") == 0
        and "held-out images, agreement went from" in capsys.readouterr().out
    )
    before, after = read_state_dict(run), read_state_dict(tmp_path / "uninterrupted")
    assert all(value.equal(after[f"model.{key}"]) for key, value in before.items())
    old, new = (
        dalideg.sweep(dalideg.load_model(run_directory), npz, "turned")["top1"]
        for run_directory in (run, tmp_path / "uninterrupted")
    )
    assert new[0] == old[0] and new[1] > old[1] + 0.3

    end_epoch = Checkpointer.end_epoch

    def end_epoch_then_terminate(self, row):
        end_epoch(self, row)
        if row["epoch"] == 3:
            raise Terminated(15, "stopped")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "end_epoch", end_epoch_then_terminate)
        assert main(*harden, tmp_path / "resumed") == 143
    shutil.rmtree(run)
    assert main("train", "--resume", "--out", tmp_path / "resumed") == 0
    assert all(value.equal(after[key]) for key, value in read_state_dict(tmp_path / "resumed").items())
    assert main("export", "model", tmp_path / "resumed", "--out", tmp_path / "exported") == 0
    exported = ["--model", tmp_path / "exported" / "model.onnx", "--report", "false"]
    for name, model in (("a", [tmp_path / "resumed"]), ("b", exported)):
        assert main("eval", *model, "--data", npz, "--degradation", "turned", "--out", tmp_path / name) == 0
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "curve.csv") for name in "ab"), atol=1e-4)


def test_harden_reports_when_there_is_no_significant_gain(run, npz, tmp_path, capsys):
    assert (
        main(
            "harden",
            "--model",
            run,
            "--data",
            npz,
            "--degradation",
            "noise=0",
            "--epochs",
            1,
            "--out",
            tmp_path / "out",
        )
        == 0
    )
    assert "Nothing was gained" in capsys.readouterr().out


def create_smooth_images(count):
    """Return sharp-edged, noise-free images."""
    rng = np.random.default_rng(0)
    return rng.integers(40, 215, (count, 7, 7, 3), np.uint8).repeat(5, 1).repeat(5, 2)


@pytest.mark.parametrize(
    ("name", "level", "cause"), [("noise", 10, "noisy"), ("mono-noise", 20, "noisy"), ("blur", 2, "blurred")]
)
def test_degraded_training_images_are_detected(name, level, cause):
    images = create_smooth_images(8)
    clean, degraded = (
        Split.from_source("train", ArraySource(pixels))
        for pixels in (images, dalideg.degrade(images, name, level, seed=0))
    )
    crop_config = ResizeCropConfig("none", (35, 35))
    check_images_are_clean(clean, crop_config, None)
    check_images_are_clean(degraded, crop_config, degraded)  # as the model's own training images were
    with pytest.raises(dalideg.InputError, match=cause):
        check_images_are_clean(degraded, crop_config, clean)


def test_router_threshold_routes_one_percent_of_clean_images_to_expert():
    logits = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0))
    assert (logits[1] > compute_router_threshold(logits[0])).float().mean() == pytest.approx(0.01, abs=0.005)
    assert compute_router_threshold(logits[0, :20]) > logits[0, :20].max()
    assert compute_router_threshold(logits[0] - 10) == 0


def test_blend_interpolates_between_the_model_and_the_expert():
    model = RoutedModel(dalideg.create_model("tiny-cnn", 3))
    model.specialist[0].data += 1
    blended = model.blend_expert(model.state_dict(), 0.6)["specialist.0"]
    torch.testing.assert_close(blended, model.model.get_parameter(model.names[0]).detach() + 0.6)


def test_agreement_of_a_hardened_model_is_with_the_original():
    model = RoutedModel(
        torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2))
    )
    model.model[2].weight.data *= 0
    model.model[2].bias.data = torch.tensor([5.0, -5.0])
    model.specialist[0].data = torch.tensor([-5.0, 5.0])
    model.gate.raise_threshold(-1000)  # every image goes to the expert
    curve = dalideg.sweep(model, list(generate_color_classes(6)[0]), "blur", [1], mean=0, std=1)
    assert curve["agreement"].tolist() == [0, 0]


def test_harden_after_train_on_one_directory_scores_only_unseen_images(tmp_path, capsys):
    save_class_directories(tmp_path / "data", *generate_color_classes(60))
    flags = ["--data", tmp_path / "data", "--epochs", 1, "--degradation", "jpeg=10"]
    assert main("train", *FAST_TRAINING_FLAGS, *flags, "--out", tmp_path / "run") == 0
    assert (
        main("harden", "--model", tmp_path / "run", *flags, "--pictures", "false", "--out", tmp_path / "hard")
        == 0
    )
    assert "On clean ones" in capsys.readouterr().out
    original, hardened = (np.load(tmp_path / name / "trained_on.npz") for name in ("run", "hard"))
    assert np.array_equal(original["held_out"], hardened["held_out"])
    assert np.isin(hardened["validated"], hardened["trained"]).all() and len(hardened["validated"])
    assert not list(tmp_path.rglob("pictures.npz"))


def test_harden_help_shows_hardening_defaults(capsys):
    with pytest.raises(SystemExit):
        main("harden", "--help")
    text = capsys.readouterr().out
    assert (
        "Default: 32." in text
        and "Default: 128" not in text
        and "Default: 15" not in text
        and "--mixup" not in text
    )


def test_register_task_rejects_a_duplicate_name():
    with pytest.raises(dalideg.InputError, match="already the task 'classify'"):
        dalideg.register_task(type("Other", (dalideg.Classification,), {}))


def test_validation_images_are_center_crops():
    data = generate_color_classes(6, size=48)
    options = {"crop": "resized", "image_size": 16, "shuffle": False, "mean": 0.5, "std": 0.25}
    (batch,) = _ValidationLoader(data, dalideg.Augment(flip=False, seed=0), **options).batches(clean=True)
    ((expected, _),) = dalideg.Loader(data, **options)
    torch.testing.assert_close(batch.clean, expected, rtol=0, atol=0)
