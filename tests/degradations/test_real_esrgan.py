"""`real-esrgan`, stage by stage and as a whole, against its published steps in plain torch."""

import matplotlib.cbook
import numpy as np
import pandas as pd
import pytest
import torch
from command_line import main, run_expecting_error
from PIL import Image
from references import generate_images, save_class_directories
from scipy import stats

from dalideg import degrade
from dalideg.commands.bench import reference_esrgan as plain
from dalideg.degradations import real_esrgan
from dalideg.kernels import rng
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.stages import constants
from dalideg.kernels.stages.filtering import Taps, apply_filter

KEYS = rng.fold_in(np.arange(2000, dtype=np.uint64), 0)
PHOTO = np.array(Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")))[100:260, 150:310]


def to_float_tensor(images):
    return torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255


def to_gray_levels(images):
    return images.permute(0, 2, 3, 1).numpy() * 255


def sample_kernels(count):
    return real_esrgan.sample_blur_kernels(
        iter(rng.sample_uniform_from_keys(KEYS[:count], 64).T), real_esrgan.DEFAULT_CONSTANTS, 1
    )


def test_sharpen_and_blur_match_float_reference_within_rounding():
    images = np.array([PHOTO[:40, :50]] * 30)
    assert (
        np.abs(
            real_esrgan.apply_unsharp_mask(RaggedBatch.from_images(images[:1]))[0]
            - to_gray_levels(plain.sharpen(to_float_tensor(images[:1])))[0]
        ).max()
        < 0.6
    )
    actual = np.array(
        list(
            apply_filter(
                RaggedBatch.from_images(images), Taps.from_matrix(sample_kernels(30)), constants.MIRROR
            )
        )
    )
    assert (
        np.abs(
            actual
            - to_gray_levels(plain.correlate(to_float_tensor(images), torch.tensor(sample_kernels(30)))).clip(
                0, 255
            )
        ).max()
        < 0.51
    )


def test_kernels_have_the_published_distribution():
    generator = np.random.default_rng(0)
    actual, reference = (
        sample_kernels(2000),
        np.array([plain._sample_kernel(generator, "") for _ in range(2000)]),
    )
    dy, dx = np.mgrid[-10:11, -10:11]
    for weights in (dy**2, abs(dy * dx), dy * dx, (dy == 0) & (dx == 0)):
        assert (
            stats.ks_2samp(*((batch * weights).sum((1, 2)).round(6) for batch in (actual, reference))).pvalue
            > 1e-3
        )


@pytest.mark.parametrize("is_gray", [False, True])
@pytest.mark.parametrize(("is_poisson", "strength", "shift"), [(False, 12, 0), (True, 2, 0), (True, 0.3, 4)])
def test_noise_moments_match_float_reference(is_gray, is_poisson, strength, shift):
    image = PHOTO >> shift << shift  # fewer distinct values stand for fewer photons
    torch.manual_seed(0)
    actual = real_esrgan.add_noise(
        RaggedBatch.from_images([image]), is_gray, is_poisson, np.array([strength]), KEYS[:1]
    )[0] - image.astype(float)
    reference = (
        np.rint(
            to_gray_levels(plain.add_noise(to_float_tensor([image])[0], is_gray, is_poisson, strength)[None])[
                0
            ]
        )
        - image
    )
    assert abs(actual.mean() - reference.mean()) < 0.3 and actual.std() == pytest.approx(
        reference.std(), rel=0.03
    )
    assert (np.corrcoef(actual[..., 0].ravel(), actual[..., 1].ravel())[0, 1] > 0.5) == is_gray


def test_error_and_spectrum_distributions_match_reference(monkeypatch):
    torch.manual_seed(0)
    generator, sharp = np.random.default_rng(0), plain.sharpen(to_float_tensor([PHOTO]))
    monkeypatch.setattr(plain, "sharpen", lambda _: sharp)
    pixels = torch.tensor(PHOTO).permute(2, 0, 1)[None]
    reference = to_gray_levels(
        torch.cat([plain.apply_real_esrgan(pixels, 2, generator) for _ in range(100)]) / 255
    )
    actual = degrade(np.array([PHOTO] * 200), "real-esrgan", 2, seed=0).astype(float)
    errors = [
        ((batch - degrade(PHOTO, "downscale", 2)) ** 2).mean((1, 2, 3)) for batch in (actual, reference)
    ]
    assert stats.ks_2samp(*errors).pvalue > 1e-3
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(80), np.fft.fftfreq(80)))
    for low, high in ((0.02, 0.1), (0.1, 0.25), (0.25, 0.5)):
        band = (low < frequency) & (frequency <= high)
        assert (
            stats.ks_2samp(
                *(np.abs(np.fft.fft2(batch.mean(3)))[:, band].mean(1) for batch in (actual, reference))
            ).pvalue
            > 1e-3
        )


@pytest.mark.parametrize("backend", ["emulated", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_gpu_output_equals_cpu_output(backend):
    images = generate_images(6, 26, 37)
    expected = np.array(
        [degrade(image, "real-esrgan", 2, seed=0, ids=index) for index, image in enumerate(images)]
    )
    np.testing.assert_array_equal(backend.degrade(images, "real-esrgan", 2), expected)
    assert expected.shape == (6, 13, 18, 3)


def test_restorer_training_uses_constants_from_yaml(tmp_path, capsys):
    save_class_directories(tmp_path / "data", [PHOTO[start:, start:] for start in range(4)], "aaaa")
    flags = [
        "train",
        "--task",
        "restore",
        "--data",
        tmp_path / "data",
        "--model",
        "edsr-small",
        "--image_size",
        32,
        "--epochs",
        1,
        "--patches",
        2,
        "--degradation",
        "real-esrgan",
    ]
    (tmp_path / "rough.yaml").write_text("real_esrgan: {gaussian_noise_prob2: 1, noise_range2: [200, 200]}")
    scores = []
    for name, extra_flags in (("published", []), ("rough", ["--config", tmp_path / "rough.yaml"])):
        assert main(*flags, *extra_flags, "--out", tmp_path / name) == main("eval", tmp_path / name) == 0
        scores.append(pd.read_csv(tmp_path / name / "curve.csv")["input_psnr"][1])
    assert scores[0] > scores[1] + 3
    assert "must be like [30, 95]" in run_expecting_error(
        capsys, *flags, "--real_esrgan.jpeg_range", "[95, 30]"
    )
    assert "did you mean noise_range" in run_expecting_error(
        capsys, *flags, "--real_esrgan.noise_rang", "[1, 2]"
    )
