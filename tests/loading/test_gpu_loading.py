"""The loader's GPU paths give the CPU's batches: in the emulator, and on a real GPU."""

import threading

import numpy as np
import pytest
import torch
from command_line import main
from PIL import Image
from references import generate_images, save_class_directories

from dalideg import Augment, InputError, Loader
from dalideg.base.spill import SpillFile
from dalideg.data.source import FileSource
from dalideg.loading.cache import get_cache_capacity

GPU = torch.device("cuda", 0)
OPTIONS = {"mean": [0], "std": [1], "image_size": 16, "crop": "resized", "split": "all"}
DECODED_GB = 1
COMPRESSED_GB = 1e-4  # the decoded photos need more


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.cuda)], autouse=True)
def gpu(request, monkeypatch):
    if request.param == "emulated":
        from cuda_device_on_cpu import patch_cuda_device

        emulator, lock = request.getfixturevalue("emulator"), threading.Lock()

        def launch(*arguments):
            with lock:
                emulator.launch(*arguments)

        patch_cuda_device(monkeypatch, launch)


@pytest.fixture
def photos(tmp_path):
    images = [generate_images(1, 40 + 5 * index, 90 - 3 * index, index)[0] // 4 for index in range(12)]
    return save_class_directories(tmp_path / "data", images, ["cat", "dog"] * 6, ".jpg")


def add_other_formats(photos):
    exif = Image.Exif()
    exif[274] = 6
    Image.open(photos[0]).save(photos[0], exif=exif)
    Image.open(photos[1]).convert("CMYK").save(photos[1])
    Image.open(photos[2]).save(photos[2], "PNG")
    Image.open(photos[3]).save(photos[3], progressive=True)
    Image.open(photos[4]).convert("L").save(photos[4])
    Image.open(photos[5]).save(photos[5], subsampling="4:2:2", restart_marker_blocks=2)


def create_loader(data, device, augment=True, **options):
    return Loader(data, Augment("noise") if augment else None, 5, device=device, **OPTIONS | options)


def load_epochs(loader, count=2):
    return [(x.cpu().tolist(), y.tolist()) for _ in range(count) for x, y in loader]


@pytest.mark.parametrize("cache_gb", [0, COMPRESSED_GB, DECODED_GB])
@pytest.mark.parametrize("options", [{}, {"augment": False}, {"degrade_at": "native"}], ids=str)
def test_indexed_decoder_gives_the_batches_of_a_cpu(photos, tmp_path, cache_gb, options):
    add_other_formats(photos)
    loader = create_loader(tmp_path / "data", GPU, decoder="indexed", cache_gb=cache_gb, **options)
    assert (loader._pipeline.images.cached is not None) == (cache_gb == DECODED_GB)
    assert load_epochs(loader) == load_epochs(create_loader(tmp_path / "data", "cpu", **options))


@pytest.mark.parametrize(
    ("encoding", "cache_gb"), [("raw", 0), ("raw", 1), ("jpeg", 0), ("jpeg", COMPRESSED_GB)]
)
def test_packs_give_the_batches_of_a_cpu(photos, tmp_path, encoding, cache_gb):
    add_other_formats(photos)
    flags = ["--encoding", encoding, "--short_side", 0]
    assert main("pack", "--data", tmp_path / "data", "--out", tmp_path / "pack", *flags) == 0
    loader = create_loader(tmp_path / "pack", GPU, decoder="indexed", cache_gb=cache_gb)
    assert load_epochs(loader) == load_epochs(create_loader(tmp_path / "data", "cpu"))


def test_small_decoded_batches_and_a_full_disk_do_not_change_pixels(photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("dalideg.data.indexed_decoder.INDEXED_BATCH_MEMORY_FRACTION", 1e-7)
    monkeypatch.setattr("dalideg.data.indexed_decoder.INDEXED_BATCH_SAMPLES", 4)
    monkeypatch.setattr("dalideg.data.indexed_decoder.COMPRESSED_CACHE_MARGIN", 0.3)
    monkeypatch.setattr("dalideg.data.jpeg_indexes.INDEX_BATCH_BYTES", 3000)
    append, calls = SpillFile.append, iter(range(100))
    monkeypatch.setattr(
        SpillFile, "append", lambda *arguments: append(*arguments) if next(calls) < 5 else None
    )
    monkeypatch.setattr(
        "dalideg.data.jpeg_indexes.logger.warning", lambda *arguments: warnings.append(arguments)
    )
    warnings = []
    loader = create_loader(tmp_path / "data", GPU, decoder="indexed", cache_gb=COMPRESSED_GB)
    assert load_epochs(loader) == load_epochs(create_loader(tmp_path / "data", "cpu"))
    assert len(warnings) == 1


@pytest.mark.parametrize(("cache_gb", "expected_reads"), [(0, 12), (COMPRESSED_GB, 0)])
def test_later_epochs_read_each_file_once_or_not_at_all(
    photos, tmp_path, monkeypatch, cache_gb, expected_reads
):
    if cache_gb:
        Image.open(photos[3]).save(photos[3], progressive=True)
    loader = create_loader(tmp_path / "data", GPU, decoder="indexed", cache_gb=cache_gb)
    load_epochs(loader, 1)
    rows, read_batch = [], FileSource.read_batch
    monkeypatch.setattr(FileSource, "read", None)
    monkeypatch.setattr(
        FileSource,
        "read_batch",
        lambda source, indices, out: rows.extend(indices) or read_batch(source, indices, out),
    )
    load_epochs(loader, 1)
    assert len(rows) == expected_reads


@pytest.mark.parametrize("decoder", ["dali", "indexed"])
def test_corrupt_scan_is_reported_by_path(photos, tmp_path, decoder):
    content = photos[3].read_bytes()
    photos[3].write_bytes(content[: len(content) * 3 // 4] + b"\xff\xd9")
    with pytest.raises(InputError, match=f"bad image {photos[3]}"):
        load_epochs(create_loader(tmp_path / "data", GPU, decoder=decoder, cache_gb=0))
    loader = create_loader(tmp_path / "data", GPU, decoder=decoder, cache_gb=0, on_bad="skip")
    assert sum(len(labels) for _, labels in load_epochs(loader)) == 22
    assert list(loader.bad_files) == [str(photos[3])]


def test_files_that_change_between_epochs_are_indexed_again(photos, tmp_path):
    loader = create_loader(tmp_path / "data", GPU, decoder="indexed", cache_gb=0, on_bad="skip")
    load_epochs(loader, 1)
    photos[0].unlink()
    Image.new("RGB", (9, 30), "red").save(photos[1])
    photos[2].write_bytes(photos[2].read_bytes().replace(b"\xff\xdb\0C\0\x08", b"\xff\xdb\0C\0\x10"))
    photos[0].write_bytes(b"not an image")
    expected = create_loader(tmp_path / "data", "cpu", cache_gb=0, on_bad="skip")
    expected.set_epoch(1)
    assert load_epochs(loader) == load_epochs(expected)
    assert list(loader.bad_files) == [str(photos[0])]


@pytest.mark.parametrize(
    ("total_gb", "cache_gb", "expected_gb"),
    [(8, None, 2), (24, None, 4), (80, None, 12), (80, 1, 1), (80, 50, 20)],
)
def test_default_cache_grows_with_gpu_memory(monkeypatch, total_gb, cache_gb, expected_gb):
    monkeypatch.setattr("dalideg.loading.cache.get_total_memory", lambda _: total_gb * 10**9)
    assert get_cache_capacity(cache_gb, GPU) == pytest.approx(expected_gb * 1e9)


def test_arrays_give_the_batches_of_a_cpu():
    data = generate_images(23, 8, 8), np.arange(23)
    options = {"crop": "pad", "image_size": None, "split": "train"}
    assert load_epochs(create_loader(data, GPU, **options)) == load_epochs(
        create_loader(data, "cpu", **options)
    )
