"""`Loader` yields every sample once, with the same pixels for every storage format."""

import gc
import multiprocessing
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from references import (
    BASIC_DEGRADATIONS,
    apply_pillow_jpeg,
    apply_pillow_resize,
    apply_plan_row,
    generate_images,
    save_class_directories,
)
from scipy import stats
from torchvision import transforms

import dalideg
from dalideg import Augment, Loader
from dalideg.base import threads
from dalideg.engines import create_engine
from dalideg.kernels import layout
from dalideg.loading.crop_config import ResizeCropConfig
from dalideg.loading.resize import Resizer

RAW = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}  # leaves pixel values as they are


def make_numbered_data(count, size=8):
    """Return images whose labels are their ids."""
    return generate_images(count, size, size), np.arange(count)


def load_epoch(loader):
    """Return an epoch's images as uint8 (N, H, W, 3), and their labels."""
    images, labels = (torch.cat(part).cpu() for part in zip(*loader, strict=True))
    return images.permute(0, 2, 3, 1).round().byte().numpy(), labels.numpy()


def save_photos(root, count=14):
    """Save images of mixed sizes, one per class, so that a label is an id."""
    images = [generate_images(1, 30 + 11 * index, 150 - 8 * index, index)[0] for index in range(count)]
    save_class_directories(root / "test", images, [f"{index:02}" for index in range(count)])
    return images


@given(count=st.integers(1, 70), batch_size=st.integers(1, 80))
def test_epoch_has_every_sample_once_and_no_final_batch_of_one(count, batch_size):
    loader = Loader(make_numbered_data(count), Augment(), batch_size)
    batches = [labels.tolist() for _, labels in loader]
    assert sorted(label for batch in batches for label in batch) == list(range(count))
    assert len(batches) == len(loader) and all(len(batch) == batch_size for batch in batches[:-1])
    assert len(batches[-1]) > 1 or 1 in (count, batch_size)


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_batches_match_augment_and_stay_valid(device, engine, monkeypatch):
    monkeypatch.setattr("dalideg.loading.pipeline.CHUNK_VALUES", {device: 8 * 8 * 3 * 40})
    data, augment = make_numbered_data(301), Augment("noise", seed=2)
    loader = Loader(data, augment, 16, device=device, engine=engine, **RAW)
    loader.set_epoch(7)
    batches = list(loader)
    assert all(x.device.type == y.device.type == device and y.dtype == torch.int64 for x, y in batches)
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x, _ in batches)
    images, ids = load_epoch(batches)
    np.testing.assert_array_equal(images, augment(data[0][ids], ids=ids, epoch=7))


def test_a_view_of_a_batch_outlives_any_number_of_later_batches():
    loader = Loader(make_numbered_data(64), Augment("noise"), 64, device="cpu")
    kept = [x[3, 1].numpy() for x, _ in loader]
    before = kept[0].copy()
    for _ in range(5):
        list(loader)
    np.testing.assert_array_equal(kept[0], before)


def test_test_loader_is_clean_ordered_and_uses_training_statistics(tmp_path):
    train, test = generate_images(50, 8, 8) // 2, generate_images(9, 8, 8, seed=1)
    np.savez(tmp_path / "d.npz", train_x=train, train_y=np.arange(50) % 9, test_x=test, test_y=np.arange(9))
    loader = Loader(tmp_path / "d.npz", split="test", batch_size=4, device="cpu")
    mean, std = (train / 255).mean((0, 1, 2)), (train / 255).std((0, 1, 2))
    np.testing.assert_allclose([loader.mean, loader.std], [mean, std], atol=1e-6)
    assert [y.tolist() for _, y in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    np.testing.assert_allclose(
        torch.cat([x for x, _ in loader]).permute(0, 2, 3, 1), (test / 255 - mean) / std, atol=1e-4
    )


def test_each_iteration_is_a_new_epoch_in_an_order_that_the_batch_size_does_not_change():
    loader, other = (Loader(make_numbered_data(40), Augment(), size, **RAW) for size in (7, 32))
    first, second = load_epoch(loader), load_epoch(loader)
    assert first[1].tolist() != second[1].tolist()
    other.set_epoch(1)
    for actual, expected in zip(load_epoch(other), second, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("consumed", [0, 2, 5])
def test_load_state_dict_resumes_at_the_next_batch(consumed):
    uninterrupted, first, second = (Loader(make_numbered_data(40), Augment(), 8) for _ in range(3))
    expected = [*uninterrupted, *uninterrupted][consumed:]
    list(islice(first, consumed))
    second.load_state_dict(first.state_dict())
    actual = [*second, *(second if consumed < 5 else ())]
    assert all(torch.equal(one[0], other[0]) for one, other in zip(actual, expected, strict=True))
    with pytest.raises(ValueError, match="batch_size 8"):
        Loader(make_numbered_data(40), Augment(), 4).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"degrade_at": "native"},
        {"crop": "resized", "image_size": 20},
        {"image_size": 12, "degrade_at": "native"},
    ],
)
def test_cached_streamed_and_array_data_give_the_same_pixels(tmp_path, device, options):
    images, ids = make_numbered_data(23, 24)
    save_class_directories(tmp_path / "test", images, [f"{index:02}" for index in ids])
    augment = Augment("noise")
    expected = Loader((images, ids), augment, 5, device=device, **options)
    for cache_gb, is_cached in ((0, False), (1, True)):
        loader = Loader(tmp_path, augment, 5, split="test", device=device, cache_gb=cache_gb, **options)
        assert (loader._pipeline.images.cached is not None) == is_cached
        expected.set_epoch(0)
        for one, other in zip(loader, expected, strict=True):
            assert torch.equal(one[0], other[0]) and torch.equal(one[1], other[1])


def test_pixels_do_not_depend_on_buffer_sizes(tmp_path, monkeypatch):
    save_photos(tmp_path)
    for degrade_at in ("resized", "native"):
        options = {"split": "test", "image_size": 32, "degrade_at": degrade_at, **RAW}
        expected = load_epoch(Loader(tmp_path, Augment("noise"), 14, **options))
        with monkeypatch.context() as patch:
            patch.setattr("dalideg.data.decoder.DECODE_BATCH_PIXELS", 15_000)
            patch.setattr("dalideg.loading.pipeline.STREAMED_CHUNK_SAMPLES", 7)
            actual = load_epoch(Loader(tmp_path, Augment("noise"), 3, engine="dali", **options))
        np.testing.assert_array_equal(actual[0], expected[0])


def test_evaluation_follows_torchvision(tmp_path, device):
    images = save_photos(tmp_path)
    reference_transform = transforms.Compose([transforms.Resize(64), transforms.CenterCrop(56)])
    actual, _ = load_epoch(Loader(tmp_path, split="test", image_size=56, device=device, **RAW))
    for one, image in zip(actual, images, strict=True):
        difference = np.abs(one - np.asarray(reference_transform(Image.fromarray(image)), float))
        assert difference.mean() < 0.01


@given(
    height=st.integers(1, 90),
    width=st.integers(1, 90),
    out=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    seed=st.integers(0, 999),
)
def test_the_cpu_resize_equals_pillow(height, width, out, interpolation, seed):
    images, crop_config = (
        generate_images(3, height, width, seed),
        ResizeCropConfig("resized", out, interpolation=interpolation),
    )
    windows = crop_config.sample_training_windows(np.array([[height, width]] * 3), np.arange(3), seed, 0)
    actual = Resizer(crop_config, torch.device("cpu"))(list(images), windows)
    for one, image, window in zip(actual, images, windows, strict=True):
        np.testing.assert_array_equal(one, apply_pillow_resize(image, out, window, interpolation))


def test_extreme_aspect_ratio_is_cropped_correctly(tmp_path):
    save_class_directories(tmp_path / "test", [np.full((1, 60_000, 3), 9, np.uint8)], ["a"])
    assert (load_epoch(Loader(tmp_path, split="test", **RAW))[0] == 9).all()


@pytest.mark.parametrize("size", [(375, 500), (20, 400)])
def test_random_windows_have_torchvisions_distribution(size):
    windows = ResizeCropConfig("resized", (8, 8)).sample_training_windows(
        np.array([size] * 2000), np.arange(2000), 0, 0
    )
    torch.manual_seed(0)
    draw = transforms.RandomResizedCrop.get_params
    expected = np.array([draw(torch.empty(1, *size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)])
    expected[:, 2:] += expected[:, :2]
    assert all(stats.ks_2samp(windows[:, side], expected[:, side]).pvalue > 1e-3 for side in range(4))


@pytest.mark.parametrize("engine", ["fused", "dali"])
def test_native_degrades_before_resizing_and_boxes_after(tmp_path, engine):
    images, augment = save_photos(tmp_path), Augment("jpeg", "cutblur", levels=[8], engine=engine)
    loader = Loader(
        tmp_path, augment, 4, split="test", image_size=24, degrade_at="native", device="cpu", **RAW
    )
    for actual, sample in zip(*load_epoch(loader), strict=True):
        image, ids = images[sample], np.array([sample])
        (window,) = loader.crop_config.sample_training_windows(np.array([image.shape[:2]]), ids, 0, 0)
        clean, degraded = (
            apply_pillow_resize(source, (24, 24), window) for source in (image, apply_pillow_jpeg(image, 8))
        )
        (row,) = augment.plan(ids, 0, np.array([[24, 24]]), padded=False).rows
        mirrored = degraded[:, ::-1] if row[layout.FLIP] else degraded
        np.testing.assert_array_equal(
            actual, apply_plan_row(clean, row, lambda _, mirrored=mirrored: mirrored)
        )


def test_breaking_out_of_an_epoch_stops_the_prefetch_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("dalideg.loading.pipeline.STREAMED_CHUNK_SAMPLES", 1)
    save_photos(tmp_path)
    loader = Loader(tmp_path, Augment(), 1, split="test", image_size=16, cache_gb=0)
    for _ in loader:
        assert any(thread.name == "dalideg-prefetch" for thread in threading.enumerate())
        break
    gc.collect()
    assert not any(thread.name == "dalideg-prefetch" for thread in threading.enumerate())


def test_arrays_need_no_dali_and_an_open_iterator_does_not_hang_the_exit():
    program = f"""
import sys, numpy as np, dalideg
data = np.zeros((2000, 8, 8, 3), np.uint8), np.zeros(2000, int)
for name in {BASIC_DEGRADATIONS}:
    batches = iter(dalideg.Loader(data, dalideg.Augment(name), 2, crop="resized", image_size=9, device="cpu"))
    next(batches)
assert not {{"nvidia.dali", "timm", "pandas", "matplotlib"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_loader_rejects_invalid_arguments():
    data = make_numbered_data(4)
    for options, message in (
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"mean": (125, 123, 114), "std": (63, 62, 67)}, "scaled to 0..1"),
        ({"mean": (0.5,) * 3}, "both mean and std"),
        ({"crop": "resize"}, "did you mean resized"),
        ({"augment": "jpeg"}, "must be a dalideg.Augment"),
        ({"device": "gpu"}, "unknown device"),
    ):
        with pytest.raises(dalideg.InputError, match=message):
            Loader(data, **options)


def test_a_batch_carries_its_ids_its_plan_and_on_request_its_clean_view():
    data = make_numbered_data(20)
    loader = Loader(data, Augment("noise"), 8, device="cpu", **RAW)
    clean_loader = Loader(data, Augment("noise", "clean"), 8, device="cpu", **RAW)
    for batch, (x, _) in zip(loader.batches(clean=True), clean_loader, strict=True):
        assert batch.ids.tolist() == batch.targets.tolist() and torch.equal(batch.clean, x)
        again = create_engine("fused").render(data[0], batch.plan)
        np.testing.assert_array_equal(again, batch.images.permute(0, 2, 3, 1).round())


@given(count=st.integers(4, 40), batch_size=st.integers(4, 12), world_size=st.integers(2, 4))
def test_no_rank_gets_an_empty_batch(count, batch_size, world_size):
    ranks = [
        Loader(make_numbered_data(count), None, batch_size, rank=rank, world_size=world_size, **RAW)
        for rank in range(world_size)
    ]
    batches = [y.tolist() for loader in ranks for _, y in loader]
    assert all(batches) and sorted(label for batch in batches for label in batch) == list(range(count))


def test_the_split_all_holds_nothing_out(tmp_path, caplog):
    save_class_directories(tmp_path, generate_images(1, 8, 8), ["a"])
    assert len(load_epoch(Loader(tmp_path, split="all", **RAW))[0]) == 1 and not caplog.text


def test_a_streaming_loader_works_in_a_forked_child(tmp_path):
    save_photos(tmp_path)
    loader = Loader(tmp_path, None, 4, split="test", image_size=16, cache_gb=0, device="cpu", **RAW)
    expected = load_epoch(loader)[0].sum()

    def iterate():
        torch.set_num_threads(1)
        assert load_epoch(loader)[0].sum() == expected

    child = multiprocessing.get_context("fork").Process(target=iterate)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_torchrun_ranks_divide_the_cpus(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 34)
    assert threads.get_thread_count() == 8
