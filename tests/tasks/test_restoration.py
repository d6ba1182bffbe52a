"""Restoration pairs, patches, metrics and tiling, and the commands from training to restored files."""

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import main, run_expecting_error
from PIL import Image
from references import (
    apply_matlab_imresize,
    apply_pillow_jpeg,
    compute_reference_ssim,
    generate_images,
    save_class_directories,
)
from stored_runs import assert_same_run, build_training_loader

import dalideg
from dalideg import cli
from dalideg.base import image_metrics
from dalideg.degradations.resampling import downscale, upscale
from dalideg.loading.batches import Batch
from dalideg.tasks.restore.pairs import Pairs, open_pairs
from dalideg.tasks.restore.task import Restoration
from dalideg.tasks.restore.tiles import restore_image
from dalideg.training.trainer import Trainer

TINY_MODEL_FLAGS = [
    "--task",
    "restore",
    "--model",
    "edsr-small",
    "--model_args",
    "{blocks: 1, width: 4}",
    "--image_size",
    16,
]
PATHS = {
    "DIV2K": ("DIV2K_{split}_HR/{n}.png", "DIV2K_{split}_LR_bicubic/X4/{n}x4.png"),
    "RealSR": ("Canon/{split}/4/Canon_{n}_HR.png", "Canon/{split}/4/Canon_{n}_LR4.png"),
    "Zurich": ("{split}/canon/{n}.png", "{split}/huawei_raw/{n}.png"),
}


def make_mosaic(image):
    """Return the 10-bit RGGB mosaic of (..., H, W, 3) pixels."""
    rows, columns = np.indices(image.shape[-3:-1])
    return image[..., rows, columns, rows % 2 + columns % 2].astype(np.uint16) * 4


def save_pairs(root, layout, shrink=1, side=24):
    for n, image in enumerate(generate_images(4, side, side + 8)):
        split = "train" if n else "valid" if layout == "DIV2K" else "Test"
        input_image = make_mosaic(image) if layout == "Zurich" else 255 - downscale(image, shrink)
        for pattern, pixels in zip(PATHS[layout], (image, input_image), strict=True):
            path = root / pattern.format(split=split, n=n)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return root


def load_batch(data, *flags, device="cpu"):
    """Return the task, and one batch of inputs and targets as (N, H, W, C) values from 0 to 255."""
    task = Restoration(
        cli.parse_command(
            "train", list(map(str, ["--data", data, *TINY_MODEL_FLAGS, "--batch_size", 96, *flags]))
        )
    )
    x, y = next(iter(build_training_loader(task, device)))
    return task, *(item.cpu().permute(0, 2, 3, 1) * 255 for item in (x, y))


def round_to_uint8(values):
    return values.round().byte().numpy()


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_resizing_matches_matlab(scale):
    for image in generate_images(3, 12, 24):
        assert np.abs(downscale(image, scale) - apply_matlab_imresize(image, 1 / scale)).max() < 0.501
        assert np.abs(upscale(image, scale) - apply_matlab_imresize(image, scale)).max() < 0.501


@pytest.mark.parametrize(("layout", "scale"), [("DIV2K", 4), ("RealSR", 1), ("RealSR", 4)])
def test_patches_stay_aligned_in_every_orientation(tmp_path, layout, scale, device):
    _, x, y = load_batch(save_pairs(tmp_path, layout, scale), "--image_size", 24, device=device)
    inner = np.s_[:, 2:-2, 2:-2]  # the others saw beyond the patch
    assert (
        np.abs(
            (255.0 - round_to_uint8(x) - [downscale(item, scale) for item in round_to_uint8(y)])[inner]
        ).max()
        <= 1
    )
    orientations = [
        np.rot90(side, turn)
        for image in generate_images(4, 24, 32)[1:]
        for side in (image, image[::-1])
        for turn in range(4)
    ]
    windows = {
        image[top:, left:][:24, :24].tobytes(): index % 8
        for index, image in enumerate(orientations)
        for top, left in np.ndindex(9, 9)
    }
    assert {windows[patch.tobytes()] for patch in round_to_uint8(y)} == set(range(8))


@pytest.mark.parametrize("side", [16, 24, 40])
def test_mosaics_keep_their_depth_and_pattern(tmp_path, side, device):
    _, x, y = load_batch(save_pairs(tmp_path, "Zurich"), "--image_size", side, device=device)
    mosaics = torch.pixel_shuffle(x.permute(0, 3, 1, 2) * 4, 2)[:, 0]
    np.testing.assert_array_equal(mosaics.round(), make_mosaic(round_to_uint8(y)))


def test_synthesized_inputs_cutblur_and_rls_match_references(tmp_path, device):
    save_class_directories(tmp_path, generate_images(6, 16, 16), ["any"] * 6)
    task, x, y = load_batch(tmp_path, "--levels", 20, "--rls", device=device)
    np.testing.assert_array_equal(
        round_to_uint8(x), [apply_pillow_jpeg(image, 20) for image in round_to_uint8(y)]
    )
    offsets = (task.build_loss_targets(None, Batch(x, y, np.arange(96), None), 0) - y).flatten(1) * 255
    assert offsets.std(1).max() < 0.01 and 2 < -offsets.min() < 2.26 and 2 < offsets.max() < 2.26

    _, x, y = load_batch(tmp_path, "--scale", 2, "--method", "cutblur", device=device)
    unshuffled = round_to_uint8(torch.pixel_shuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1))
    small = np.array([downscale(image, 2).repeat(2, 0).repeat(2, 1) for image in round_to_uint8(y)])
    sharp, coarse = (
        (unshuffled == round_to_uint8(y)).all(3),
        (np.abs(unshuffled.astype(int) - small) <= 1).all(3),
    )
    assert (sharp | coarse).all() and sharp.any((1, 2)).all() and 0.3 < sharp.mean() < 0.7


def test_invalid_pair_is_reported_by_path(tmp_path, capsys):
    command = [
        "train",
        "--data",
        save_pairs(tmp_path / "d", "DIV2K", 4),
        *TINY_MODEL_FLAGS,
        "--out",
        tmp_path / "run",
    ]
    small = tmp_path / "d" / "DIV2K_train_LR_bicubic" / "X4" / "2x4.png"
    Image.new("RGB", (7, 6)).save(small)
    assert f"{small}: it is 7 x 6, and should be 8 x 6" in run_expecting_error(capsys, *command)
    small.unlink()
    assert "no matching input or target: DIV2K_train_HR/2.png" in run_expecting_error(capsys, *command)
    assert "no inputs for scale 3" in run_expecting_error(capsys, *command, "--scale", 3)
    command[2] = save_pairs(tmp_path / "raw", "Zurich")
    assert "raw_white is 255" in run_expecting_error(capsys, *command, "--raw_white", 255)
    assert not (tmp_path / "run").exists()


def test_ssim_and_ms_ssim_match_references():
    first, second = generate_images(2, 30, 40).transpose(0, 3, 1, 2) / 255
    second = 0.8 * first + 0.2 * second
    pair = [torch.tensor(item[None]).float() for item in (first, second)]
    taps = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
    assert image_metrics.compute_ssim(*pair).item() == pytest.approx(
        compute_reference_ssim(first, second, taps, 1), abs=1e-5
    )
    assert (
        image_metrics.compute_ms_ssim(*pair).isnan() and image_metrics.compute_psnr(pair[0], pair[0]) == 100
    )
    first, second = generate_images(2, 256, 256)[..., :1].transpose(0, 3, 1, 2) / 255
    second, expected = 0.7 * first + 0.3 * second, 1
    actual = image_metrics.compute_ms_ssim(*(torch.tensor(item[None]).float() for item in (first, second)))
    for scale, weight in enumerate((0.0448, 0.2856, 0.3001, 0.2363, 0.1333)):
        small = (
            item.reshape(1, 256 >> scale, -1, 256 >> scale, 1 << scale).mean((2, 4))
            for item in (first, second)
        )
        expected *= compute_reference_ssim(*small, taps, 1, with_brightness=scale == 4) ** weight
    assert actual.item() == pytest.approx(expected, abs=1e-3)


def test_tiled_inference_matches_whole_image_inference():
    torch.manual_seed(0)
    model, image = dalideg.create_model("edsr-baseline", scale=2, width=4), torch.rand(1, 3, 150, 131)
    with torch.no_grad():
        expected = (model(image) * 255).clamp(0, 255)
        assert (restore_image(model, image, 2, 34) - expected).abs().max() < 0.501


def test_restorer_resumes_exactly_and_scores_match_its_restored_files(tmp_path, monkeypatch, capsys):
    images, run = generate_images(5, 33, 40), tmp_path / "run"
    paths = save_class_directories(tmp_path / "data", images, ["any"] * 5)
    flags = [
        "--data",
        tmp_path / "data",
        *TINY_MODEL_FLAGS,
        "--degradation",
        "downscale+jpeg",
        "--scale",
        2,
        "--method",
        "cutblur",
    ]
    flags += ["--epochs", 2, "--patches", 12, "--lr", 0.01, "--rls", "--device", "cpu"]
    assert main("train", *flags, "--out", tmp_path / "unbroken") == 0
    with monkeypatch.context() as patch:
        step = Trainer.step
        patch.setattr(
            Trainer,
            "step",
            lambda self, *rest: 1 / 0 if (self.epoch, self.batch) == (1, 2) else step(self, *rest),
        )
        with pytest.raises(ZeroDivisionError):
            main("train", *flags, "--save_every", 0, "--out", run)
    assert main("train", "--resume", "--out", run) == 0
    assert_same_run(run, tmp_path / "unbroken")
    assert pd.read_csv(run / "log.csv")["train_loss"].diff()[1] < 0

    assert main("eval", run, "--levels", 30, "--split", "all", "--device", "cpu") == 0
    small = [apply_pillow_jpeg(downscale(image[:32], 2), 30) for image in images]
    inputs = save_class_directories(tmp_path / "small", small, ["any"] * 5)
    command = ["restore", run, tmp_path / "small", "--out", tmp_path / "restored", "--device", "cpu"]
    (tmp_path / "small" / "a.png").write_text("not a picture")
    assert "bad image" in run_expecting_error(capsys, *command) and "bad image" in run_expecting_error(
        capsys, *command
    )
    assert "already exists" in run_expecting_error(capsys, *command, "--tile", 99)
    assert main(*command, "--on_bad", "skip", "--out", tmp_path / "skipped") == 0
    outputs = [np.asarray(Image.open(tmp_path / "restored" / "any" / path.name)) for path in inputs]

    def luma_psnr(versions):
        errors = ((np.array(versions, float) - images[:, :32]) @ [65.481, 128.553, 24.966] / 255)[
            :, 2:-2, 2:-2
        ]
        return pytest.approx(np.mean(10 * np.log10(255**2 / (errors**2).mean((1, 2)))), abs=1e-3)

    row = pd.read_csv(run / "curve.csv").iloc[1]
    assert (row["psnr"], row["input_psnr"]) == (
        luma_psnr(outputs),
        luma_psnr([upscale(item, 2) for item in small]),
    )
    assert dalideg.sweep(dalideg.load_model(run), tmp_path / "data", "jpeg", [30])["n"].tolist() == [1, 1]
    assert main("report", run, "--out", run) == 0 and (run / "plots" / "jpeg-crops1.png").is_file()
    assert "use dalideg restore" in run_expecting_error(capsys, "predict", run, paths[0])
    assert main("export", "model", run, "--formats", "pt2", "--out", tmp_path / "exported") == 0
    exported = torch.export.load(tmp_path / "exported" / "model.pt2").module()
    out = exported(torch.tensor(small[0]).permute(2, 0, 1)[None])[0].permute(1, 2, 0) * 255
    assert (out.clamp(0, 255) - torch.tensor(outputs[0])).abs().max() < 0.51


@pytest.mark.parametrize("side", [16, 28])
def test_a_blurred_patch_is_a_patch_of_the_blurred_image(tmp_path, side, device):
    (image,) = generate_images(1, 30, 37)
    save_class_directories(tmp_path, [image, 255 - image], ["train", "test"])
    _, x, y = load_batch(
        tmp_path, "--degradation", "motion-blur", "--levels", 5, "--image_size", side, device=device
    )
    expected = {}
    for oriented in (np.rot90(item, turn) for item in (image, image[::-1]) for turn in range(4)):
        blurred = dalideg.degrade(oriented, "motion-blur", 5)
        for top, left in np.ndindex(len(oriented) - side + 1, oriented.shape[1] - side + 1):
            window = np.s_[top : top + side, left : left + side]
            expected[oriented[window].tobytes()] = blurred[window]
    actual = np.array([expected[patch.tobytes()] for patch in round_to_uint8(y)]) == round_to_uint8(x)
    # An image too small for the margin is mirrored at its far edge.
    assert actual.all() if side == 16 else actual[:, :, 2:-2].all()


def test_test_directories_and_inputs_are_excluded_from_clean_images(tmp_path):
    def count_split_images(*directories, **options):
        save_class_directories(
            root := tmp_path / str(len(list(tmp_path.iterdir()))),
            generate_images(len(directories), 8, 8),
            directories,
        )
        splits = open_pairs(root, None, None, False, **options).dataset.splits
        return {name: len(split) for name, split in splits.items()}

    assert count_split_images("images/train", "images/train/a", "images/Test") == {"train": 2, "test": 1}
    assert count_split_images("photos", "photos", "test") == {"train": 2, "test": 1}
    assert count_split_images("GTmod12", "LRbicx4", "LQ", "input", "flowers") == {"all": 2}
    with pytest.raises(dalideg.InputError, match="look like inputs"):
        count_split_images("GT", "LQ", synthesizes_inputs=False)


@pytest.mark.parametrize(
    ("layout", "method", "channels"), [("Zurich", "degraded", 4), ("DIV2K", "cutblur", 48)]
)
def test_empty_shard_has_the_right_shape(tmp_path, layout, method, channels):
    task, *_ = load_batch(save_pairs(tmp_path, layout, 4), "--method", method, "--patches", 1)
    loader = build_training_loader(task, "cpu")
    loader._rank, loader._world_size = 3, 4
    assert next(iter(loader))[0].shape[:2] == (0, channels)


def test_an_x4_cutblur_model_starts_from_a_plain_x2_one(tmp_path):
    save_class_directories(tmp_path / "data", generate_images(3, 16, 16), ["any"] * 3)
    flags = ["train", "--data", tmp_path / "data", *TINY_MODEL_FLAGS, "--epochs", 1, "--patches", 1]
    assert main(*flags, "--scale", 2, "--out", tmp_path / "a") == 0
    assert (
        main(
            *flags,
            "--scale",
            4,
            "--method",
            "cutblur",
            "--init",
            tmp_path / "a",
            "--lr",
            0,
            "--out",
            tmp_path / "b",
        )
        == 0
    )
    first, second = (dalideg.load_model(tmp_path / name) for name in "ab")
    assert torch.equal(first.body[1].weight, second.model.body[1].weight)
    assert main(*flags, "--scale", 1, "--degradation", "downscale", "--out", tmp_path / "c") == 2


@pytest.mark.parametrize(
    ("clean", "degraded", "pattern"),
    [
        ("scene{n}/000{n}_GT_SRGB_010.png", "scene{n}/000{n}_NOISY_SRGB_010.png", "**/*_GT_*"),
        ("high_res/{n}.png", "low_res/{n}.png", "high_res"),
        ("norain/norain-{n}.png", "rain/rain-{n}.png", "norain"),
    ],
)
def test_degraded_versions_are_never_taken_for_clean_images(tmp_path, clean, degraded, pattern):
    for n, image in enumerate(generate_images(4, 16, 16)):
        for name, pixels in ((clean, image), (degraded, image // 2)):
            (tmp_path / name.format(n=n)).parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / name.format(n=n))
    with pytest.raises(dalideg.InputError, match="two versions of each image"):
        open_pairs(tmp_path, None, None, False)
    chosen = open_pairs(f"clean:{tmp_path}/{pattern}", None, None, False).dataset.split()
    assert [chosen.location(n) for n in range(len(chosen))] == [
        str(tmp_path / clean.format(n=n)) for n in range(4)
    ]


def test_results_do_not_depend_on_directory_names(tmp_path, capsys):
    data = tmp_path / "div2k-like"
    save_class_directories(data, generate_images(6, 32, 32), ["test_tube", "flask", "beaker"] * 2)
    assert list(open_pairs(data, None, None, False).dataset.splits) == ["all"]
    assert (
        main(
            "train",
            "--data",
            data,
            *TINY_MODEL_FLAGS,
            "--scale",
            2,
            "--epochs",
            1,
            "--patches",
            1,
            "--out",
            tmp_path / "run",
        )
        == 0
    )
    assert main("eval", tmp_path / "run") == 0 and "scored on luma" in capsys.readouterr().out
    model = dalideg.load_model(tmp_path / "run")
    assert len(dalideg.sweep(model, data, "jpeg", np.array([10, 20]))) == 3
    with pytest.raises(dalideg.InputError, match="crop is for models that classify"):
        dalideg.sweep(model, data, crop="nonsense")


def test_a_jpeg_restorer_on_div2k_is_not_taken_for_super_resolution(tmp_path, capsys):
    command = [
        "train",
        "--data",
        save_pairs(tmp_path / "d", "DIV2K", 4),
        *TINY_MODEL_FLAGS,
        "--degradation",
        "jpeg",
    ]
    command += ["--epochs", 1, "--patches", 1, "--out", tmp_path / "run"]
    assert "pass --scale 1" in run_expecting_error(capsys, *command)
    assert main(*command, "--scale", 1) == 0 and "each of 3 images, at scale 1" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["DIV2K", "Zurich", None])
@pytest.mark.parametrize("disk_fraction", [0.25, 0])
def test_pairs_beyond_cache_gb_spill_to_disk_and_give_the_same_patches(
    tmp_path, monkeypatch, layout, disk_fraction
):
    if layout:
        save_pairs(tmp_path, layout, 4)
    else:
        save_class_directories(tmp_path, generate_images(4, 24, 32), ["train"] * 3 + ["test"])
    _, *expected = load_batch(tmp_path)
    monkeypatch.setattr("dalideg.loading.cache.CACHE_SPILL_DISK_FRACTION", disk_fraction)
    task, *actual = load_batch(tmp_path, "--cache_gb", 6e-6)  # enough for one training pair
    assert all(map(torch.equal, actual, expected))

    loader = build_training_loader(task, "cpu")
    first_epoch = list(loader)
    loaded_indices, load_pair = [], Pairs.load
    monkeypatch.setattr(
        Pairs,
        "load",
        lambda self, split, index, white: (
            loaded_indices.append(index) or load_pair(self, split, index, white)
        ),
    )
    loader.seek(0, 0)
    torch.testing.assert_close(list(loader), first_epoch, rtol=0, atol=0)
    assert set(loaded_indices) == (set() if disk_fraction else {1, 2})


@pytest.mark.parametrize("data", ["{}", "clean:{}", "{0}::inputs={0}"])
def test_restoration_rejects_intensity_window(tmp_path, capsys, data):
    save_class_directories(tmp_path / "data", generate_images(4, 16, 16), ["any"] * 4)
    flags = [
        "--data",
        data.format(tmp_path / "data"),
        "--intensity_window",
        "0,100",
        "--out",
        tmp_path / "run",
    ]
    error = run_expecting_error(capsys, "train", *TINY_MODEL_FLAGS, *flags)
    assert "--intensity_window is not supported with --task restore" in error
