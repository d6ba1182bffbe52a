"""The fused kernels against their references: on the CPU, as emulated CUDA, and on a GPU if there is one."""

import ctypes
import mmap
from itertools import product

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import (
    BASIC_DEGRADATIONS,
    VARIANT_DEGRADATIONS,
    apply_opencv_blur,
    apply_pillow_jpeg,
    apply_plan_row,
    apply_scipy_blur,
    generate_images,
)
from scipy import stats

import dalideg
from dalideg.degradations.methods import METHODS
from dalideg.engines import create_engine
from dalideg.engines.pixels import Normalization
from dalideg.kernels import cpu, layout
from dalideg.kernels.families.noise.tables import get_normal_quantiles
from dalideg.kernels.native import as_read_only
from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize

sides = st.integers(1, 70)
seeds = st.integers(0, 2**31)


@pytest.mark.parametrize("size", [(32, 32), (1, 1), (2, 4), (7, 5), (18, 33), (41, 16)])
def test_jpeg_equals_pillow_at_every_quality(backend, size):
    images, qualities = generate_images(100, *size), np.arange(1, 101)
    expected = [apply_pillow_jpeg(image, quality) for image, quality in zip(images, qualities, strict=True)]
    np.testing.assert_array_equal(backend.degrade(images, "jpeg", qualities), expected)


@given(height=sides, width=sides, quality=st.integers(1, 100), seed=seeds)
def test_jpeg_equals_pillow_at_any_size(backend, height, width, quality, seed):
    images = generate_images(3, height, width, seed)
    expected = [apply_pillow_jpeg(image, quality) for image in images]
    np.testing.assert_array_equal(backend.degrade(images, "jpeg", quality), expected)


@pytest.mark.parametrize("size", [(237, 403), (1, 1500), (1500, 3)])
def test_jpeg_and_blur_match_references_on_large_images(backend, size):
    images = generate_images(1, *size)
    np.testing.assert_array_equal(backend.degrade(images, "jpeg", 35)[0], apply_pillow_jpeg(images[0], 35))
    assert np.abs(backend.degrade(images, "blur", 2.5)[0] - apply_scipy_blur(images[0], 2.5)).max() < 0.55


def test_quantization_reciprocals_equal_integer_division():
    from dalideg.kernels.families.jpeg.tables import build_jpeg_rows

    tables = build_jpeg_rows(np.arange(1, 101))[:, layout.VALUES :].reshape(-1, 3, 64)
    steps, reciprocals, shifts = np.unique(tables.swapaxes(0, 1).reshape(3, -1), axis=1)[..., None]
    numerators = np.arange(4096)
    assert reciprocals.max() < 1 << 16
    np.testing.assert_array_equal(2 * numerators * reciprocals >> 16 >> shifts, numerators // steps)


@given(height=sides, width=sides, sigmas=st.lists(st.floats(0, 20), min_size=3, max_size=3), seed=seeds)
def test_blur_matches_scipy_within_rounding(backend, height, width, sigmas, seed):
    images = generate_images(3, height, width, seed)
    expected = [apply_scipy_blur(image, sigma) for image, sigma in zip(images, sigmas, strict=True)]
    errors = np.abs(backend.degrade(images, "blur", sigmas) - expected).max(axis=(1, 2, 3))
    # Besides the final rounding, each tap of each of the two passes is off by up to 1/512.
    assert (errors < 0.525 + 3 * np.array(sigmas) / 256).all()


def test_blur_has_no_bias_on_its_grid(backend):
    images, sigmas = generate_images(50, 40, 40), np.arange(1, 51) / 10
    expected = np.stack([apply_scipy_blur(image, sigma) for image, sigma in zip(images, sigmas, strict=True)])
    blurred = backend.degrade(images, "blur", sigmas)
    assert abs((blurred - expected).mean()) < 0.005
    assert (blurred != np.rint(expected)).mean() < 0.005


@pytest.mark.parametrize("sigma", [0, 0.1, 0.3, 1, 5, 20])
def test_blur_preserves_constant_images(backend, sigma):
    images = np.arange(256, dtype=np.uint8)[:, None, None, None] * np.ones((1, 3, 3, 3), np.uint8)
    np.testing.assert_array_equal(backend.degrade(images, "blur", sigma), images)


@pytest.mark.parametrize("name", ["blur", "noise", "salt-pepper"])
def test_level_zero_changes_nothing(backend, name):
    images = generate_images(3, 9, 11)
    np.testing.assert_array_equal(backend.degrade(images, name, 0), images)


def assert_independent(field):
    limit = 5 / np.sqrt(field.size / 2)
    for axis in range(4):
        next_values, previous_values = np.delete(field, 0, axis), np.delete(field, -1, axis)
        assert abs(np.corrcoef(next_values.ravel(), previous_values.ravel())[0, 1]) < limit
        assert abs(np.corrcoef(np.abs(next_values).ravel(), np.abs(previous_values).ravel())[0, 1]) < limit


def test_noise_is_gaussian_to_four_sigma(backend):
    sigma = 25
    noise = backend.degrade(np.full((64, 100, 100, 3), 128, np.uint8), "noise", sigma) - 128.0
    assert abs(noise.mean()) < 4 * sigma / np.sqrt(noise.size)
    assert noise.std() == pytest.approx(np.sqrt(sigma**2 + 1 / 12), rel=0.002)
    for sigma_count in (1, 2, 3, 4):
        expected = noise.size * stats.norm.sf(sigma_count - 0.5 / sigma)
        for side in (1, -1):
            assert abs((side * noise >= sigma_count * sigma).sum() - expected) < 4 * np.sqrt(expected)
    assert_independent(noise)


@pytest.mark.parametrize("name", ["motion-blur", "window-blur"])
@given(height=sides, width=sides, halves=st.lists(st.integers(0, 50), min_size=3, max_size=3), seed=seeds)
def test_motion_and_window_blur_match_opencv_within_rounding(backend, name, height, width, halves, seed):
    images, sizes = generate_images(3, height, width, seed), [2 * half + 1 for half in halves]
    expected = [apply_opencv_blur(name, image, size) for image, size in zip(images, sizes, strict=True)]
    assert np.abs(backend.degrade(images, name, sizes) - expected).max() < 0.75


@pytest.mark.parametrize(
    ("name", "level", "std"), [("mono-noise", 25, 25), ("mono-salt-pepper", 0.25, 63.75)]
)
def test_mono_noise_is_equal_across_channels(backend, name, level, std):
    noise = backend.degrade(np.full((16, 99, 101, 3), 128, np.uint8), name, level) - 128.0
    assert (noise == noise[..., :1]).all() and noise.std() == pytest.approx(std, rel=0.01)
    assert abs(noise.mean()) < 4 * std / np.sqrt(noise.size / 3) + 0.125
    assert_independent(noise[..., 0].reshape(4, 4, 99, 101))


def test_noise_is_clipped_to_uint8_range(backend):
    noisy = backend.degrade(np.full((4, 50, 50, 3), 250, np.uint8), "noise", 255)
    assert (noisy == 255).mean() == pytest.approx(stats.norm.sf(4.5 / 255), abs=0.012)
    assert (noisy == 0).mean() == pytest.approx(stats.norm.cdf(-249.5 / 255), abs=0.012)


@pytest.mark.parametrize("density", [0.01, 0.25, 0.9])
def test_salt_pepper_is_balanced_and_independent_at_requested_density(backend, density):
    noisy = backend.degrade(np.full((16, 100, 100, 3), 77, np.uint8), "salt-pepper", density)
    assert set(np.unique(noisy)) == {0, 77, 255}
    expected = noisy.size * density / 2
    for value in (0, 255):
        assert abs((noisy == value).sum() - expected) < 4 * np.sqrt(expected)
    assert_independent(np.sign(noisy - 77.0))


def test_salt_pepper_at_density_one_replaces_every_value(backend):
    assert set(np.unique(backend.degrade(generate_images(4, 60, 60), "salt-pepper", 1))) == {0, 255}


@pytest.mark.parametrize(
    "name", [*BASIC_DEGRADATIONS, ",".join(VARIANT_DEGRADATIONS), "noise+jpeg+window-blur,blur"]
)
@given(height=sides, width=sides, method=st.sampled_from(list(METHODS)), pad=st.integers(0, 9), seed=seeds)
def test_fused_render_equals_sequential_operations(backend, name, height, width, method, pad, seed):
    images = generate_images(6, height, width, seed)
    augment = dalideg.Augment(name, method, seed=seed, pad=pad, degraded_box=None if seed % 4 else "cutout")
    plan = augment.plan(np.arange(6), 0, np.array([[height, width]]))

    def degrade(sample, clean):
        if name == "jpeg":
            return apply_pillow_jpeg(clean, augment.levels[plan.rows[sample, layout.LEVEL]])
        return create_engine("fused").render(clean[None].copy(), plan[[sample]].to_degradation_only())[0]

    expected = [
        apply_plan_row(images[i], plan.rows[i], lambda clean, i=i: degrade(i, clean)) for i in range(6)
    ]
    np.testing.assert_array_equal(backend.render(images, plan), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_normalization_equals_torchvision(backend, dtype):
    from torchvision.transforms.functional import normalize, to_tensor

    images, mean, std = generate_images(4, 19, 23), (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
    images[3].flat[: 256 * 3] = np.arange(256).repeat(3)
    plan = (
        dalideg.Augment(method="clean", pad=0)
        .plan(np.arange(4), 0, np.array([[19, 23]]))
        .set_sources(np.array([3, 3, 0, 1]))
    )
    expected = torch.stack([normalize(to_tensor(image), mean, std) for image in backend.render(images, plan)])
    out = backend.render(images, plan, Normalization(mean, std, dtype))
    assert torch.equal(out.permute(0, 3, 1, 2), expected.to(dtype))


@pytest.mark.parametrize("name", BASIC_DEGRADATIONS)
def test_render_reads_samples_at_offsets_above_two_gigabytes(backend, name):
    count = 2**31 // (32 * 32 * 3) + 10
    # Untouched zeros take no memory.
    images = np.zeros((count, 32, 32, 3), np.uint8)
    images[-4:] = last = generate_images(4, 32, 32)
    plan = dalideg.Augment(name, "mixed").plan(np.arange(4), 0, np.array([[32, 32]]))
    expected = create_engine("fused").render(last, plan)
    device_images = (
        images
        if backend.name == "cpu"
        else torch.from_numpy(images).to("cuda" if backend.name == "cuda" else "cpu")
    )
    out = backend.engine.render(device_images, plan.set_sources(np.arange(count - 4, count)))
    np.testing.assert_array_equal(torch.as_tensor(out).cpu(), expected)


@pytest.mark.parametrize("name", ["jpeg", "blur"])
def test_gpu_render_splits_batches_that_exceed_scratch_limit(backend, name, monkeypatch):
    monkeypatch.setattr("dalideg.kernels.cuda.MAX_SCRATCH_BYTES", 8000)
    images, levels = generate_images(11, 20, 20), np.arange(1, 12)
    np.testing.assert_array_equal(
        backend.degrade(images, name, levels), dalideg.degrade(images, name, levels)
    )


@pytest.mark.parametrize("name", [*BASIC_DEGRADATIONS, *VARIANT_DEGRADATIONS, "window-blur+jpeg+mono-noise"])
@given(height=sides, width=sides, pad=st.integers(0, 80), seed=seeds)
def test_cpu_kernel_stays_in_bounds_and_ignores_initial_buffer_contents(name, height, width, pad, seed):
    images = as_read_only(generate_images(4, height, width, seed))
    levels = {"blur": [20], "window-blur": [101], "motion-blur": [101]}.get(name) if seed % 2 else None
    plan = dalideg.Augment(name, "cutblur", seed=seed, pad=pad % (2 * width), levels=levels).plan(
        np.arange(4), 0, np.array([[height, width]])
    )
    if seed % 3 == 0:
        plan = plan.to_degradation_only().set_sources(np.arange(4))
    size, guard = cpu.get_scratch_size(plan.table.families, height, width, plan.table.rows.shape[1]), 4096
    results = []
    for filler in (0, 0xA5):
        scratch, out = (np.full(length + 2 * guard, filler, np.uint8) for length in (size, images.size))
        target = out[guard:-guard]
        cpu.render(
            images,
            plan.rows,
            plan.table.rows,
            cpu.get_loop_addresses(plan.table.families),
            get_normal_quantiles(),
            np.empty(0, np.uint8),
            np.empty((0, 0), np.float32),
            target,
            scratch[guard:-guard],
        )
        for buffer in (scratch, out):
            assert (buffer[:guard] == filler).all() and (buffer[-guard:] == filler).all()
        results.append(target)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", BASIC_DEGRADATIONS + VARIANT_DEGRADATIONS)
def test_cpu_kernels_do_not_read_past_input_buffer(name):
    """The images end where an unreadable page begins."""
    memory = mmap.mmap(-1, 9 * mmap.PAGESIZE)
    buffer = np.frombuffer(memory, np.uint8)
    end = 8 * mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(buffer.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    for height, width in product((1, 2, 17), range(1, 35)):
        original = generate_images(5, height, width)
        images = buffer[end - original.size : end].reshape(original.shape)
        images[:] = original
        for call in (
            lambda x: dalideg.degrade(x, name, 1, seed=0),
            lambda x: dalideg.Augment(name, seed=0)(x, ids=range(5)),
        ):
            np.testing.assert_array_equal(call(images), call(original))
        np.testing.assert_array_equal(
            *(resize(RaggedBatch.from_images(batch), (5, 5), 2).flat for batch in (images, original))
        )


def test_simd_overloads_do_not_affect_user_numba_functions():
    def user_function(values):
        return min(values), max(values[0], values[1], 2.5), min(1, 2) + values / 2

    values = np.array([3.0, 1.0])
    for actual, expected in zip(numba.njit(user_function)(values), user_function(values), strict=True):
        np.testing.assert_array_equal(actual, expected)
