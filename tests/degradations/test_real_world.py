"""User-defined functions, per-step levels, and the degradations of cameras and upload pipelines."""

import io
import threading

import numpy as np
import pandas as pd
import pytest
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from references import (
    apply_pillow_jpeg,
    apply_plan_row,
    generate_images,
    save_class_directories,
)
from scipy import ndimage
from stored_runs import build_training_loader

import dalideg
from dalideg import Augment, InputError, degrade
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.evaluation.plan import plan_sweep
from dalideg.kernels import layout

sides = st.integers(1, 50)


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    monkeypatch.setitem(DEGRADATIONS, "mine", None)


@given(height=sides, width=sides, percent=st.integers(1, 100))
def test_resize_equals_pillow(backend, height, width, percent):
    images, factors = generate_images(3, height, width), [percent / 100, 0.5, 0.95]
    for actual, image, factor in zip(
        backend.degrade(images, "resize", factors), images, factors, strict=True
    ):
        small = Image.fromarray(image).resize(
            [max(round(factor * side), 1) for side in (width, height)], Image.Resampling.BICUBIC
        )
        np.testing.assert_array_equal(actual, small.resize((width, height), Image.Resampling.BICUBIC))


def test_webp_equals_pillow(backend):
    images = generate_images(3, 19, 33)
    for actual, image, quality in zip(
        backend.degrade(images, "webp", [1, 50, 100]), images, [1, 50, 100], strict=True
    ):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "WEBP", quality=quality)
        np.testing.assert_array_equal(actual, Image.open(file))


@given(height=sides, width=sides, radius=st.floats(0, 11))
def test_defocus_matches_scipy_within_rounding(backend, height, width, radius):
    images, radii = generate_images(3, height, width), [1, radius, 2.5]
    for actual, image, sample_radius in zip(
        backend.degrade(images, "defocus", radii), images, radii, strict=True
    ):
        disk = (np.mgrid[-11:12, -11:12] ** 2).sum(0) <= sample_radius**2
        exact = ndimage.correlate(image.astype(float), disk[..., None] / disk.sum(), mode="nearest")
        assert np.abs(actual - exact).max() < 0.501


@pytest.mark.parametrize("stops", [0.5, 6])
def test_low_light_mean_and_std_match_poisson_simulation(backend, stops):
    values = np.array([20, 118, 230])
    actual = backend.degrade(np.tile(values.astype(np.uint8), (1, 150, 150, 1)), "low-light", stops).reshape(
        -1, 3
    )
    generator, white = np.random.default_rng(0), 4000 / 2**stops
    electrons = generator.poisson(
        white * ((values / 255 + 0.055) / 1.055) ** 2.4, (99_999, 3)
    ) + generator.normal(0, 3, (99_999, 3))
    light = (electrons / white).clip(0, 1)
    expected = np.rint(255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055))
    np.testing.assert_allclose(actual.mean(0), expected.mean(0), atol=0.7)
    np.testing.assert_allclose(actual.std(0), expected.std(0), rtol=0.06)


@pytest.mark.parametrize("border", ["nearest", "zero"])
def test_register_filter_accepts_signed_2d_kernel(backend, border):
    weights = np.random.default_rng(0).normal(0.2, 1, (5, 7))
    dalideg.register_filter("mine", lambda level: weights + level, [0.5, 1], border=border)
    images = generate_images(3, 12, 30)
    exact = ndimage.correlate(
        images.astype(float),
        ((weights + 1) / (weights + 1).sum())[None, ..., None],
        mode={"zero": "constant"}.get(border, border),
    )
    assert np.abs(backend.degrade(images, "mine", 1) - exact.clip(0, 255)).max() < 0.51


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_user_function_composes_with_mixture_flips_and_boxes(engine):
    dalideg.register_degradation("mine", lambda image, level, rng: np.roll(image, level, 1), [2, 5])
    images = generate_images(40, 20, 24)
    augment = Augment("mine=5+jpeg=30,jpeg=9", "cutblur", seed=1, engine=engine)
    plan = augment.plan(np.arange(40), 0, np.array([[20, 24]]))
    for actual, image, row in zip(augment(images, ids=range(40)), images, plan.rows, strict=True):
        is_first = plan.table.rows[row[-1], layout.AMOUNT] == 30
        expected = apply_plan_row(
            image,
            row,
            lambda clean, first=is_first: (
                apply_pillow_jpeg(np.roll(clean, 5, 1), 30) if first else apply_pillow_jpeg(clean, 9)
            ),
        )
        np.testing.assert_array_equal(actual, expected)


def test_user_function_gets_per_sample_rng_and_copy_of_image():
    threads = set()

    def scribble(image, level, rng):
        threads.add(threading.current_thread())
        image ^= rng.integers(256, size=image.shape, dtype=np.uint8)
        return image

    dalideg.register_degradation("mine", scribble, [1])
    images = np.zeros((6, 5, 5, 3), np.uint8)
    augment = Augment("mine", "degraded", seed=0, pad=0, flip=False)
    first = augment(images, ids=range(6))
    assert len({image.tobytes() for image in (*first, *augment(images, ids=range(6), epoch=1))}) == 12
    np.testing.assert_array_equal(augment(images[0], ids=4), first[4])
    assert degrade(images, "mine+mine", (1, 1)).any() and not images.any()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda image: image[1:], r"not uint8 \(7, 8, 3\)"),
        (lambda image: image / 2, "not float64"),
        (lambda image: None, "not NoneType"),
        (lambda image: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_user_function_error_names_level_and_sample(function, cause, tmp_path):
    dalideg.register_degradation(
        "mine", lambda image, level, rng: function(image) if image.max() == 3 else image, [7]
    )
    save_class_directories(tmp_path, [np.full((8, 8, 3), value, np.uint8) for value in range(5)], "aaaaa")
    with pytest.raises(InputError, match=rf"mine, at level 7 on sample 3, .*{cause}.*0003\.png"):
        list(dalideg.Loader(tmp_path, Augment("mine", "degraded"), split="all"))


def test_edited_function_invalidates_stored_results(npz, tmp_path, capsys):
    plugin, run = tmp_path / "mine.py", tmp_path / "run"
    text = (
        "import dalideg\nK = {}\ndef dim(x, n): return x // (K * n)\n"
        "dalideg.register_degradation('mine', lambda x, n, _: dim(x, n), [1, 2])"
    )
    plugin.write_text(text.format(2))
    train = [
        "train",
        "--data",
        npz,
        *FAST_TRAINING_FLAGS,
        "--plugin",
        plugin,
        "--degradation",
        "mine",
        "--out",
        run,
    ]
    assert main(*train) == main("eval", run) == 0
    plugin.write_text("# a comment\n" + text.format(2))
    assert main("eval", run, "--trust_code") == 0
    plugin.write_text(text.format(30))
    assert "another definition of mine" in run_expecting_error(capsys, "eval", run, "--trust_code")
    assert "has changed" in run_expecting_error(capsys, *train, "--resume")


def test_degradation_string_fixes_levels_and_restricts_ranges():
    images = generate_images(60, 9, 9)
    expected = degrade(images, "blur+jpeg", (1.5, 30))
    for arguments in (("blur=1.5+jpeg=30",), ("blur = 1.50 + jpeg", 30), ("blur+jpeg=30", [1.5] * 60)):
        np.testing.assert_array_equal(degrade(images, *arguments), expected)
    assert Augment("jpeg=30..33:2,blur=1..0.75").levels == ((33, 32, 31, 30), (0.8, 0.9, 1))
    sampled = degrade(images, "jpeg=10..11", seed=0)
    matches = np.array([(sampled == degrade(images, "jpeg", level)).all((1, 2, 3)) for level in (10, 11)])
    assert matches.any(0).all() and 15 < matches[0].sum() < 45


def test_sweep_varies_only_free_steps():
    def levels(*arguments, **options):
        return [
            step.chain.fill_fixed_levels(step.levels)
            if len(step.levels) > 1
            else step.chain.get_step_levels(*step.levels)
            for step in plan_sweep(*arguments, **options).steps[1:]
        ]

    assert levels("blur=1.5+jpeg", [10, 50]) == [(1.5, 50), (1.5, 10)]
    assert levels("blur=1.5+jpeg=30") == [(1.5, 30)]
    assert levels("blur=1..2+noise=3+jpeg=10..20", [1]) == [(2, 3, 10)]
    assert levels("blur=1..1.1+noise=3+jpeg=10..11", grid=2) == [
        (1, 3, 11),
        (1, 3, 10),
        (1.1, 3, 11),
        (1.1, 3, 10),
    ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("jpeg=", "jpeg=30..95"),
        ("jpeg=30-95", "jpeg=30..95"),
        ("jpeg30", "blur=1.5"),
        ("blur=1...2", "blur=1.5"),
        ("jpeg=0..50", "from 1 to 100"),
        ("blur=nan..1", "from 0 to 20"),
        ("blur=7..9", "no level of the grid"),
        ("defocus=1e9", "from 0 to 50"),
        ("imagenet-c+jpeg", "imagenet-c/fog"),
        ("profile", "profile:runs/profile"),
    ],
)
def test_malformed_degradation_string_error_shows_valid_syntax(name, cause):
    with pytest.raises(InputError, match=cause):
        Augment(name)


def test_downscale_works_in_middle_of_chain(tmp_path):
    image = generate_images(1, 24, 36)[0]
    actual = degrade(image, "jpeg=20+downscale=3+noise=0")
    np.testing.assert_array_equal(actual, Image.fromarray(apply_pillow_jpeg(image, 20)).resize((12, 8)))
    save_class_directories(
        tmp_path / "data", [generate_images(1, 50, 61, seed)[0] for seed in range(4)], "aaaa"
    )
    flags = [
        "--task",
        "restore",
        "--data",
        tmp_path / "data",
        "--model",
        "edsr-small",
        "--scale",
        2,
        "--image_size",
        16,
        "--epochs",
        1,
        "--patches",
        4,
    ]
    assert (
        main(
            "train",
            *flags,
            "--degradation",
            "blur+downscale+noise=2",
            "--method",
            "cutblur",
            "--out",
            tmp_path / "run",
        )
        == 0
    )
    assert main("eval", tmp_path / "run", "--levels", "0,3") == 0
    psnr = pd.read_csv(tmp_path / "run" / "curve.csv")["input_psnr"]
    assert psnr[0] > psnr[1] > psnr[2] + 1


def test_downscaled_patch_equals_crop_of_downscaled_image(tmp_path):
    from dalideg.tasks import build_train_settings, find_task

    images = [generate_images(1, 60, 66, seed)[0] for seed in range(2)]
    save_class_directories(tmp_path / "train", images[:1], "a")
    save_class_directories(tmp_path / "test", images[1:], "a")
    settings = {
        "task": "restore",
        "data": str(tmp_path),
        "model": "edsr-small",
        "scale": 3,
        "image_size": 12,
        "flip": False,
    }
    task = find_task("restore")(
        build_train_settings(settings | {"degradation": "blur=1.2+downscale+blur=0.5"})
    )
    whole = degrade(images[0], "blur=1.2+downscale=3+blur=0.5")
    windows = np.lib.stride_tricks.sliding_window_view
    for inputs, targets in build_training_loader(task, "cpu"):
        for small, large in zip(
            *((each * 255).round().permute(0, 2, 3, 1).numpy() for each in (inputs, targets)), strict=True
        ):
            ((top, left, _),) = np.argwhere((windows(images[0], large.shape) == large).all((3, 4, 5)))
            np.testing.assert_array_equal(small, whole[top // 3 :, left // 3 :][:4, :4])
