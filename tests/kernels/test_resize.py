"""The resize kernel on each device, against Pillow and torch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import apply_pillow_resize, generate_images

from dalideg.kernels.ragged import RaggedBatch
from dalideg.kernels.resize import resize, tables

sizes = st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=3, max_size=3)


def run_resize(backend, images, *arguments):
    out = resize(RaggedBatch.from_images([backend.place(image) for image in images]), *arguments)
    return [torch.as_tensor(image).cpu().numpy() for image in out]


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "box", "nearest"])
@given(input_sizes=sizes, output_sizes=sizes)
def test_resize_of_mixed_sizes_equals_pillow(backend, name, input_sizes, output_sizes):
    images = [generate_images(3, *size)[index] for index, size in enumerate(input_sizes)]
    outputs = run_resize(backend, images, output_sizes, getattr(tables, name.upper()))
    for actual, image, size in zip(outputs, images, output_sizes, strict=True):
        np.testing.assert_array_equal(
            actual, apply_pillow_resize(image, size, (0, 0, *image.shape[:2]), name)
        )


@pytest.mark.parametrize("mode", ["area", "bilinear", "bicubic"])
@given(input_sizes=sizes, output_sizes=sizes)
def test_torch_filters_match_interpolate_within_rounding(backend, mode, input_sizes, output_sizes):
    images = [
        generate_images(1, *size)[0] // 2 + 64 for size in input_sizes
    ]  # so that nothing clips between the passes
    outputs = run_resize(
        backend,
        images,
        output_sizes,
        tables.AREA if mode == "area" else getattr(tables, f"TORCH_{mode.upper()}"),
    )
    for actual, image, size in zip(outputs, images, output_sizes, strict=True):
        exact = torch.nn.functional.interpolate(
            torch.tensor(image).permute(2, 0, 1)[None].double(), size, mode=mode
        )
        assert np.abs(actual - exact[0].permute(1, 2, 0).numpy()).max() < 1.2


def test_images_that_share_weight_tables_equal_pillow(backend):
    sides = [9, 9, 14, 5, 5, 5, 23, 11, 17]  # consecutive images of equal size share a table
    images = [generate_images(1, side, side + 3, seed)[0] for seed, side in enumerate(sides)]
    for actual, image in zip(run_resize(backend, images, (7, 12), tables.BICUBIC), images, strict=True):
        np.testing.assert_array_equal(
            actual, apply_pillow_resize(image, (7, 12), (0, 0, *image.shape[:2]), "bicubic")
        )


def test_fractional_windows_give_equal_pixels_on_every_backend(backend):
    rng = np.random.default_rng(0)
    images = [generate_images(1, 60, 70, seed)[0] for seed in range(70)]
    windows = np.hstack([rng.uniform(0, 20, (70, 2)), rng.uniform(22, 60, (70, 2))])
    interpolations = rng.choice([code for code in range(tables.TORCH_BICUBIC + 1) if code != tables.AREA], 70)
    arguments = rng.integers(1, 50, (70, 2)), interpolations, windows
    expected = resize(RaggedBatch.from_images(images), *arguments)
    for actual, reference in zip(run_resize(backend, images, *arguments), expected, strict=True):
        np.testing.assert_array_equal(actual, reference)
