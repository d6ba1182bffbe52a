"""Random Label Smoothing, and its 28 px patch crop."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import generate_images, save_class_directories
from scipy import stats

import dalideg
from dalideg import random_label_smoothing
from dalideg.loading.batches import Batch
from dalideg.tasks import build_train_settings
from dalideg.tasks.classify.task import Classification


@given(count=st.integers(1, 300), seed=st.integers(0, 2**31), split=st.sampled_from(["random", "even"]))
def test_rows_sum_to_1_and_the_true_class_stays_largest(count, seed, split):
    labels = np.random.default_rng(seed).integers(0, count, 50)
    rows = random_label_smoothing(labels, num_classes=count, seed=seed, split=split)
    np.testing.assert_allclose(rows.sum(1), 1, atol=1e-5)
    assert (rows.argmax(1) == labels).all() and rows.min() > 0


def test_smoothing_is_uniform_and_keyed_by_seed_epoch_and_id(device):
    labels = torch.zeros(4000, dtype=torch.int64, device=device)
    rows = random_label_smoothing(labels, 5, seed=3, epoch=2)
    assert stats.kstest(1 - rows[:, 0].cpu(), "uniform", (0.05, 0.44)).pvalue > 1e-3
    assert rows.device == labels.device and rows[:, 1:].std(1).min() > 0
    assert torch.equal(random_label_smoothing(labels[:2], 5, seed=3, epoch=2, ids=[9, 4]), rows[[9, 4]])
    assert not torch.equal(random_label_smoothing(labels, 5, seed=3, epoch=1), rows)
    assert not torch.equal(random_label_smoothing(labels, 5), random_label_smoothing(labels, 5))
    assert random_label_smoothing(labels, 5, split="even")[:, 1:].std(1).max() < 1e-7
    with pytest.raises(dalideg.InputError, match="from 0 to 4"):
        random_label_smoothing([5], 5)


def test_label_smoothing_matches_torch():
    task = Classification(build_train_settings({"data": "digits", "label_smoothing": 0.2}))
    logits, labels = torch.randn(5, 7), torch.arange(5)
    expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2, reduction="none")
    torch.testing.assert_close(
        task.losses(logits, task._smooth_labels(None, 7, Batch(None, labels, np.arange(5), None), 0)),
        expected,
    )


def test_patch_crop_covers_every_28_px_window_cached_or_streamed(tmp_path, device):
    images = generate_images(1, 32, 32).repeat(200, axis=0)
    save_class_directories(tmp_path / "train", images, [0] * 200)
    save_class_directories(tmp_path / "test", images[:1], [0])
    augment, options = (
        dalideg.Augment(method="clean", flip=False),
        {"crop": "patch", "mean": 0, "std": 1 / 255, "device": device},
    )

    def load_batch(*arguments, **keywords):
        return (
            next(iter(dalideg.Loader(tmp_path, *arguments, **options, **keywords)))[0]
            .cpu()
            .permute(0, 2, 3, 1)
            .round()
            .byte()
            .numpy()
        )

    cached = load_batch(augment, 200)
    windows = {images[0, top : top + 28, left : left + 28].tobytes() for top in range(5) for left in range(5)}
    assert {image.tobytes() for image in cached} == windows
    np.testing.assert_array_equal(load_batch(augment, 200, cache_gb=0), cached)
    np.testing.assert_array_equal(load_batch(split="test")[0], images[0, 2:30, 2:30])
