"""The corruptions against imagecorruptions, and the GPU kernels against the CPU kernels."""

import json
import pickle

import imagecorruptions
import numpy as np
import pandas as pd
import pytest
import torch
from command_line import main, run_expecting_error
from PIL import Image
from references import apply_pillow_jpeg, generate_images
from scipy import ndimage, stats

from dalideg import Augment, InputError, corrupt, degrade
from dalideg.degradations.camera import make_disk_kernel
from dalideg.degradations.corruptions import CORRUPTIONS, STANDARD_CORRUPTIONS, digital, weather
from dalideg.degradations.corruptions.blurs import make_motion_taps
from dalideg.kernels import rng
from dalideg.kernels.families.noise.arithmetic import random_uint32
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.stages import allocate_like, constants, filters, run_stage
from dalideg.kernels.stages.constants import REPEAT
from dalideg.kernels.stages.filtering import Taps, apply_filter
from dalideg.tasks.classify.mce import ALEXNET_ERRORS, build_error_table

DETERMINISTIC = [
    "defocus_blur",
    "zoom_blur",
    "brightness",
    "contrast",
    "pixelate",
    "jpeg_compression",
    "gaussian_blur",
    "saturate",
]
KEYS = np.arange(1, 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def test_corruption_names_and_order_match_imagecorruptions():
    assert list(CORRUPTIONS) == imagecorruptions.get_corruption_names("all")
    assert list(STANDARD_CORRUPTIONS) == imagecorruptions.get_corruption_names() == list(ALEXNET_ERRORS)


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_corruptions_match_reference_within_one_gray_level(name):
    for severity, size in enumerate([(32, 47), (75, 33), (41, 64), (97, 40), (36, 53)], 1):
        for image in generate_images(3, *size, severity):
            difference = corrupt(image, severity, name).astype(int) - imagecorruptions.corrupt(
                image, severity, name
            )
            if (
                name == "zoom_blur"
            ):  # where float error puts SciPy's last sample outside the image, it gives black
                difference = difference[:-1, :-1]
            assert np.abs(difference).max() <= (name not in ("pixelate", "jpeg_compression"))
            assert abs(difference.mean()) < 0.3


@pytest.mark.parametrize("name", sorted(CORRUPTIONS.keys() - DETERMINISTIC))
@pytest.mark.parametrize(("severity", "size"), [(2, (48, 70)), (5, (61, 40))])
def test_random_corruptions_match_reference_distributions(name, severity, size):
    image = generate_images(1, *size)[0]
    np.random.seed(0)
    seeded = name in ("impulse_noise", "glass_blur")
    reference = np.array(
        [
            imagecorruptions.corrupt(image, severity, name, **({"seed": seed} if seeded else {}))
            for seed in range(60)
        ]
    )
    actual = corrupt(np.array([image] * 60), severity, name, seed=0)
    for measure in (
        lambda batch: batch.mean((1, 2, 3)),
        lambda batch: (batch - image).std((1, 2, 3)),
        lambda batch: np.abs(np.diff(batch, axis=1)).mean((1, 2, 3)),
        lambda batch: np.abs(np.diff(batch, axis=2)).mean((1, 2, 3)),
    ):
        assert stats.ks_2samp(measure(actual.astype(float)), measure(reference.astype(float))).pvalue > 1e-4


def test_motion_blur_matches_reference_at_fixed_angle():
    image = generate_images(2, 33, 50)[1]
    for angle in (-44.0, 3.0, 27.0):
        taps = make_motion_taps(RaggedBatch.from_images([image]), "coco-c", 20, 15, np.array([angle]))
        actual = apply_filter(
            RaggedBatch.from_images([image]), taps, constants.REPEAT, round_to_nearest=False
        )[0]
        assert (
            np.abs(actual - imagecorruptions.corruptions._motion_blur(image, 20, 15, angle) + 0.5).max()
            < 0.51
        )


@pytest.mark.parametrize("radius", [1, 4])
def test_parallel_shuffle_equals_serial_shuffle(radius):
    image = generate_images(2, 21, 37)[1]
    actual = run_stage(
        filters.shuffle_pixels,
        allocate_like(RaggedBatch.from_images([image])),
        RaggedBatch.from_images([image]),
        radius=radius,
        keys=KEYS[:1],
    )[0]
    with np.errstate(over="ignore"):
        bits = random_uint32(*KEYS[:1].view(np.uint32), np.arange(21 * 37)).reshape(21, 37).astype(int)
    for row in range(21 - radius, radius, -1):
        for column in range(37 - radius, radius, -1):
            dy, dx = (
                (part * 2 * radius >> 16) - radius
                for part in (bits[row, column] & 0xFFFF, bits[row, column] >> 16)
            )
            image[row, column] = image[row + dy, column + dx]
    np.testing.assert_array_equal(actual, image)


def test_random_affine_matches_opencv():
    import cv2

    image = generate_images(1, 48, 48)[0]
    points = np.float32([[40, 40], [40, 8], [8, 8]])
    moved = points + 5 * (2 * rng.sample_uniform_from_keys(KEYS[:1], 6).reshape(3, 2) - 1)
    expected = cv2.warpAffine(
        np.float32(image),
        cv2.getAffineTransform(points, np.float32(moved)),
        (48, 48),
        borderMode=cv2.BORDER_REFLECT_101,
    )
    assert (
        np.abs(
            digital._apply_random_affine(RaggedBatch.from_images([image]), KEYS[:1], 5)[0] - expected
        ).mean()
        < 0.4
    )


def test_wrapped_gaussian_matches_scipy_when_wider_than_input():
    line = np.random.default_rng(0).uniform(size=20)
    actual = ndimage.correlate1d(line, digital._make_wrapped_gaussian(17.3, 20), mode="reflect")
    np.testing.assert_allclose(actual, ndimage.gaussian_filter1d(line, 17.3, truncate=3, mode="reflect"))


def test_the_profiles_differ_as_published():
    image = generate_images(1, 32, 32)[0]
    np.testing.assert_array_equal(
        degrade(image, "imagenet-c/contrast", 2), apply_pillow_jpeg(corrupt(image, 2, "contrast"), 85)
    )
    small = Image.fromarray(image).resize((27, 27), Image.Resampling.BOX)
    np.testing.assert_array_equal(
        degrade(image, "cifar-c/pixelate", 3), small.resize((32, 32), Image.Resampling.BOX)
    )
    assert (
        abs(
            degrade(np.full((99, 99, 3), 128, np.uint8), "cifar-c/gaussian-noise", 2, seed=0).std()
            - 0.06 * 255
        )
        < 0.2
    )


@pytest.mark.parametrize("backend", ["emulated", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_gpu_output_equals_cpu_output(backend, name):
    for profile, size in (("coco-c", (34, 40)), ("imagenet-c", (9, 33)), ("cifar-c", (32, 32))):
        images = generate_images(3, *size)
        expected = degrade(images, f"{profile}/{name}", [2, 5, 2], seed=0)
        np.testing.assert_array_equal(backend.degrade(images, f"{profile}/{name}", [2, 5, 2]), expected)


def test_corruption_depends_only_on_seed_and_id():
    images = generate_images(30, 32, 35)
    together = degrade(images, "imagenet-c", 4, seed=3)
    for sample in range(30):
        np.testing.assert_array_equal(
            together[sample], degrade(images[sample], "imagenet-c", 4, seed=3, ids=sample)
        )
    assert not np.array_equal(corrupt(images, 3, "fog"), corrupt(images, 3, "fog"))
    augment = Augment("cifar-c", seed=0, levels=[2, 3])
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(augment))(images, ids=range(30)), augment(images, ids=range(30))
    )


def test_corrupt_accepts_imagecorruptions_arguments_and_tensors():
    image = generate_images(1, 32, 40)[0]
    gray = image[..., 0]
    for gray_input in (gray, gray[..., None]):
        np.testing.assert_array_equal(
            corrupt(gray_input, corruption_number=13),
            imagecorruptions.corrupt(gray_input, corruption_number=13),
        )
    tensor = corrupt(torch.tensor(image).permute(2, 0, 1), 2, "snow", seed=1)
    np.testing.assert_array_equal(tensor.permute(1, 2, 0), corrupt(image, 2, "snow", seed=1))
    for arguments, cause in (
        ((6, "fog"), "from 1 to 5"),
        ((1, "fgo"), "did you mean fog"),
        ((1,), "corruption_name"),
    ):
        with pytest.raises(InputError, match=cause):
            corrupt(image, *arguments)


def test_eval_writes_error_table_marked_as_generated(run, capsys, monkeypatch):
    assert main("eval", run, "--degradation", "cifar-c", "--limit", 6, "--report", "false") == 0
    assert "not the released files" in capsys.readouterr().out
    errors, curve = (pd.read_csv(run / name) for name in ("corruptions.csv", "curve.csv"))
    summary = json.loads((run / "corruptions.json").read_text())
    np.testing.assert_allclose(errors["error"], 1 - curve.dropna(subset="level")["top1"])
    assert summary["generated"] and summary["mce"] == pytest.approx(100 * errors["error"].mean())
    assert summary["relative_mce"] == pytest.approx(summary["mce"] - 100 * (1 - curve["top1"][0]))
    assert set(errors["corruption"][errors["trained_on"]]) == {"jpeg_compression"}
    monkeypatch.setattr(weather, "find_spec", lambda _: None)
    weather.find_frost_directory.cache_clear()
    assert "pip install imagecorruptions-imaug" in run_expecting_error(
        capsys, "eval", run, "--degradation", "cifar-c"
    )


def test_mce_is_100_for_alexnet_and_none_if_a_corruption_is_missing():
    rows = pd.DataFrame(
        [(name, level, 9, 1 - error) for name, error in ALEXNET_ERRORS.items() for level in range(1, 6)],
        columns=["corruption", "severity", "n", "top1"],
    )
    summary = build_error_table(rows, None, True, 0.435).summary
    assert (summary["mce"], summary["relative_mce"]) == pytest.approx((100, 100))
    assert build_error_table(rows[rows["corruption"] != "frost"], None, True, 0.435).summary["mce"] is None


def test_zoom_blur_does_not_depend_on_how_its_layers_are_grouped(backend, monkeypatch):
    images = generate_images(3, 33, 40)
    expected = backend.degrade(images, "coco-c/zoom_blur", [1, 5, 5])
    for name in ("CPU_LAYER_VALUES", "GPU_LAYER_VALUES"):
        monkeypatch.setattr(f"dalideg.degradations.corruptions.blurs.{name}", images.size)
    np.testing.assert_array_equal(backend.degrade(images, "coco-c/zoom_blur", [1, 5, 5]), expected)


@pytest.mark.parametrize("radius", [1, 4, 14])  # the last has more equal weights than fit in one group
def test_grouped_taps_give_the_same_pixels(backend, radius):
    images = np.stack([generate_images(1, 9, 70)[0], np.full((9, 70, 3), 255, np.uint8)])
    batch, taps = RaggedBatch.from_images(backend.place(images)), Taps.from_matrix(make_disk_kernel(radius))
    expected, actual = (
        apply_filter(batch, taps, REPEAT, group_taps=flag).flat.tolist() for flag in (False, True)
    )
    assert actual == expected
