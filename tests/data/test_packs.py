"""Packs and region decoding give the same pixels as cached files, and detect changed data."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from PIL import Image
from references import apply_pillow_resize, generate_images, save_class_directories

from dalideg import Augment, InputError, Loader
from dalideg.data import pack_writer
from dalideg.data.encoded_image import EncodedImage
from dalideg.data.readers import open_data
from dalideg.kernels import gather
from dalideg.kernels.ragged import RaggedBatch

RAW = {"mean": [0], "std": [1], "image_size": 24, "device": "cpu"}


@pytest.fixture
def photos(tmp_path):
    images = [generate_images(1, 40 + 9 * index, 200 - 7 * index, index)[0] for index in range(20)]
    return save_class_directories(tmp_path / "data", images, ["cat", "dog"] * 10, ".jpg")


def load_epochs(data, count=3, **options):
    loader = Loader(data, Augment("noise"), 6, **RAW | options)
    return torch.cat([x for _ in range(count) for x, _ in loader])


def test_streamed_cached_and_packed_photos_give_the_same_batches(photos, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[274] = 6
    Image.open(photos[0]).save(photos[0], exif=exif)
    Image.open(photos[1]).convert("CMYK").save(photos[1])
    Image.open(photos[2]).save(photos[2], "PNG")
    Image.open(photos[3]).save(photos[3], progressive=True)
    assert main("pack", "--data", tmp_path / "data", "--out", tmp_path / "pack", "--short_side", 0) == 0
    cached = load_epochs(tmp_path / "data")
    assert torch.equal(cached, load_epochs(tmp_path / "pack"))
    assert main("pack", "--data", tmp_path / "data", "--out", tmp_path / "jpeg", "--encoding", "jpeg") == 0
    assert torch.equal(cached, load_epochs(tmp_path / "jpeg", cache_gb=0))
    headers_read, read = [], EncodedImage.from_bytes
    monkeypatch.setattr(EncodedImage, "from_bytes", lambda encoded: headers_read.append(1) or read(encoded))
    assert torch.equal(cached, load_epochs(tmp_path / "data", cache_gb=0, crop="resized"))
    assert len(headers_read) == 20


@pytest.mark.parametrize("damage", [lambda content: content[:300], lambda content: b"x" * len(content), None])
def test_file_corrupted_between_epochs_is_reported(photos, tmp_path, damage):
    loader = Loader(tmp_path / "data", Augment(), split="all", cache_gb=0, on_bad="skip", **RAW)
    assert sum(len(y) for _, y in loader) == 20
    photos[4].write_bytes(damage(photos[4].read_bytes())) if damage else photos[4].unlink()
    Image.new("RGB", (9, 9)).save(photos[5])
    assert len({int(id) for batch in loader.batches() for id in batch.ids}) == 19
    assert list(loader.bad_files) == [str(photos[4])]


def test_pack_downscales_like_pillow_and_keeps_the_index(photos, tmp_path):
    photos[7].write_bytes(b"bad")
    assert (
        main(
            "pack",
            "--data",
            tmp_path / "data",
            "--out",
            tmp_path / "pack",
            "--short_side",
            64,
            "--on_bad",
            "skip",
        )
        == 0
    )
    source, pack = (open_data(tmp_path / name) for name in ("data", "pack"))
    all_samples = pack.split("all")
    assert len(all_samples) == 19 and pack.classes == ("cat", "dog")
    for sample, key in enumerate(all_samples.keys()):
        image = np.asarray(Image.open(tmp_path / "data" / key))
        size = [side * min(*image.shape[:2], 64) // min(image.shape[:2]) for side in image.shape[:2]]
        np.testing.assert_array_equal(
            all_samples.read(sample), apply_pillow_resize(image, size, (0, 0, *image.shape[:2]), "bicubic")
        )
        assert key.startswith(pack.classes[all_samples.labels[sample]])
    assert set(pack.split("test").keys()) == set(source.split("test").keys()) - {"dog/0007.jpg"}
    with pytest.raises(InputError, match="--short_side 0"):
        Loader(tmp_path / "pack", degrade_at="native", **RAW)


def test_run_on_a_pack_records_it_and_recognizes_the_originals(photos, tmp_path):
    pack, run = tmp_path / "pack", tmp_path / "run"
    assert main("pack", "--data", tmp_path / "data", "--out", pack, "--short_side", 32) == 0
    assert main("train", "--data", pack, *FAST_TRAINING_FLAGS, "--image_size", 16, "--out", run) == 0
    assert main("eval", run, "--levels", 9) == 0
    assert main("eval", run, "--levels", 9, "--data", tmp_path / "data", "--out", tmp_path / "again") == 0
    on_pack, on_files = (
        json.loads((directory / "sweep.json").read_text())["data"] for directory in (run, tmp_path / "again")
    )
    assert on_pack["pack"] == {"short_side": 32} and on_pack["images"] == on_files["images"] == 2


def test_pack_detects_a_changed_source_and_truncation(photos, tmp_path):
    pack = tmp_path / "pack"
    assert main("pack", "--data", tmp_path / "data", "--out", pack) == 0
    os.utime(photos[0], (0, 0))
    assert len(open_data(pack).split("all")) == 20
    for change in (lambda: shutil.copy(photos[1], photos[0]), photos[0].unlink):
        change()
        with pytest.raises(InputError, match="has changed since it was packed"):
            open_data(pack)
    shutil.rmtree(tmp_path / "data")
    assert len(open_data(pack).split("all")) == 20
    os.truncate(pack / "pixels.npy", 5000)
    with pytest.raises(InputError, match=r"pixels\.npy is damaged"):
        open_data(pack)


def test_jpeg_pack_keeps_the_files_and_detects_damage(photos, tmp_path):
    photos[7].write_bytes(b"bad")
    pack = tmp_path / "pack"
    assert (
        main("pack", "--data", tmp_path / "data", "--out", pack, "--encoding", "jpeg", "--on_bad", "skip")
        == 0
    )
    split = open_data(pack).split("all")
    assert len(split) == 19
    for sample, key in enumerate(split.keys()):
        assert split.read(sample) == (tmp_path / "data" / key).read_bytes()
    content = bytearray((pack / "files.npy").read_bytes())
    content[-1] ^= 1  # in the last index
    (pack / "files.npy").write_bytes(content)
    with pytest.raises(InputError, match=r"files\.npy is damaged.*dog/0019"):
        open_data(pack)


def test_jpeg_pack_refuses_pixels_and_downscaling(photos, npz, tmp_path, capsys):
    command = ["pack", "--out", tmp_path / "pack", "--encoding", "jpeg", "--data"]
    assert "use --encoding raw" in run_expecting_error(capsys, *command, npz)
    assert "short_side 32" in run_expecting_error(capsys, *command, tmp_path / "data", "--short_side", 32)
    assert not (tmp_path / "pack").exists()


def test_pack_is_written_atomically(photos, tmp_path, capsys, monkeypatch):
    command = ["pack", "--data", tmp_path / "data", "--out"]
    assert "inside the data" in run_expecting_error(capsys, *command, tmp_path / "data" / "pack")
    assert "already exists" in run_expecting_error(capsys, *command, tmp_path)
    monkeypatch.setattr(pack_writer, "encode_json", lambda _: Path("/dev/full").write_text("x"))
    assert "No space" in run_expecting_error(capsys, *command, tmp_path / "pack") and os.listdir(
        tmp_path
    ) == ["data"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("ids", [[], [3], [6, 0, 2, 5, 1]])
def test_threads_gather_each_image_for_upload(device, ids, monkeypatch):
    monkeypatch.setattr(gather, "MIN_BYTES_PER_TASK", 1)
    monkeypatch.setattr(gather, "get_thread_count", lambda: 3)
    images = [generate_images(1, 4 + seed, 20 - seed, seed)[0] for seed in range(7)]
    actual = gather.upload_regions(
        RaggedBatch.from_images(images)[np.array(ids, int)], None, torch.device(device)
    )
    assert [image.tolist() for image in actual] == [images[index].tolist() for index in ids]
