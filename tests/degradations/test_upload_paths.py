"""Size-changing chains, video codecs and the replay of a profile, against Pillow and PyAV."""

import io

import av
import numpy as np
import pandas as pd
import pytest
import torch
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from references import apply_pillow_jpeg, apply_scipy_blur, generate_images, save_class_directories
from torchvision import transforms

from dalideg import Augment, InputError, Loader, degrade, sweep
from dalideg.degradations.syntax import make_replay_paths_absolute, parse_mixture
from dalideg.loading.crop_config import ResizeCropConfig

sides = st.integers(8, 90)


def make_pillow_thumbnail(image, max_side):
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((max_side, max_side), Image.BICUBIC, reducing_gap=None)
    return np.asarray(thumbnail)


def write_profile(directory, text):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "levels.csv").write_text(text)
    return f"profile:{directory}"


@given(height=sides, width=sides, scale=st.integers(1, 8))
def test_downscale_equals_pillow_resize(backend, height, width, scale):
    images = generate_images(2, height, width)
    expected = [Image.fromarray(image).resize((width // scale, height // scale)) for image in images]
    np.testing.assert_array_equal(backend.degrade(images, "downscale", scale), expected)


@given(height=sides, width=sides, max_side=st.integers(12, 100))
def test_max_side_then_jpeg_equals_pillow_thumbnail_and_save(height, width, max_side):
    image = generate_images(1, height, width)[0]
    expected = apply_pillow_jpeg(make_pillow_thumbnail(image, max_side), 15)
    np.testing.assert_array_equal(degrade(image, f"max-side={max_side}+jpeg", 15), expected)


@pytest.mark.parametrize(("name", "encoder"), [("h264", "libx264"), ("h265", "libx265")])
def test_video_codec_equals_a_one_frame_video_file(name, encoder):
    image = generate_images(1, 64, 80)[0]
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream(encoder, 25, {"crf": "35"}, width=80, height=64)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")), *stream.encode(None)])
    with av.open(io.BytesIO(file.getvalue())) as container:
        (expected,) = (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
    np.testing.assert_array_equal(degrade(image, name, 35), expected)


@pytest.mark.parametrize("name", ["h264", "h265"])
def test_video_codec_error_grows_with_crf_at_an_odd_size(name):
    images = generate_images(1, 33, 7).repeat(3, axis=0)
    errors = np.abs(degrade(images, name, [10, 35, 51]).astype(int) - images).mean((1, 2, 3))
    assert errors[0] < errors[1] < errors[2]


def test_replay_resizes_to_the_row_size_and_then_degrades(backend, tmp_path):
    name = write_profile(tmp_path, "path,blur,noise,jpeg,height,width\na.jpg,,,15,50,20\n")
    images = generate_images(2, 40, 60)
    expected = [
        apply_pillow_jpeg(np.asarray(Image.fromarray(image).resize((30, 20))), 15) for image in images
    ]
    np.testing.assert_array_equal(backend.degrade(images, name, ()), expected)


def test_replay_keeps_the_levels_of_a_row_together(tmp_path):
    name = write_profile(tmp_path, "Blur;Noise;JPEG\n2;;\n;;10\n\n;;10\n;;10\n")
    image = generate_images(1, 16, 16)[0]
    actual = degrade(image[None].repeat(400, axis=0), name, seed=0)
    is_blurred = np.abs(actual - apply_scipy_blur(image, 2)).max((1, 2, 3)) < 0.6
    assert (is_blurred | (actual == apply_pillow_jpeg(image, 10)).all((1, 2, 3))).all()
    assert is_blurred.mean() == pytest.approx(0.25, abs=0.06)


def test_replay_of_a_clean_row_returns_a_copy(tmp_path):
    image = generate_images(1, 9, 12)[0]
    actual = degrade(image, write_profile(tmp_path, "path,blur,noise,jpeg\na.png,,,\n"))
    assert np.array_equal(actual, image) and not np.shares_memory(actual, image)


def test_replay_scales_the_levels_of_files_above_the_maximum_side(tmp_path):
    name = write_profile(tmp_path, "blur,noise,jpeg,height,width\n,40,,4096,4096\n")
    actual = degrade(np.full((8, 8, 3), 128, np.uint8), name)
    assert actual.shape == (1024, 1024, 3)
    assert actual.std() == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot replay"),
        ("blur,noise,jpeg\n", "at least one row"),
        ("blur,noise\n1,2\n", "needs the columns"),
        ("blur,noise,jpeg\n1,2,500\n", "jpeg quality must be"),
        ("blur,noise,jpeg\n1,high,50\n", "high"),
        ("blur,noise,jpeg,height,width\n1,2,50,0,0\n", "at least 1"),
    ],
)
def test_replay_rejects_an_invalid_table(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        degrade(generate_images(1, 8, 8), write_profile(tmp_path, text))


def test_parser_separates_a_profile_directory_from_its_weight(tmp_path, monkeypatch):
    chains = parse_mixture("profile:runs/7:3, blur=1 + profile:2,jpeg:2")
    assert [chain.weight for chain in chains] == [3, 1, 2]
    assert [chain.steps[-1].name for chain in chains] == ["profile:runs/7", "profile:2", "jpeg"]
    monkeypatch.chdir(tmp_path)
    assert make_replay_paths_absolute("profile:p:3,jpeg") == f"profile:{tmp_path}/p:3,jpeg"
    with pytest.raises(InputError, match="create it with dalideg profile"):
        Augment("profile:missing")


def test_loader_applies_only_size_changing_chains_before_the_resize(tmp_path):
    images = [generate_images(1, 45 + 9 * (seed % 5), 90, seed)[0] for seed in range(12)]
    save_class_directories(tmp_path, images, "a" * 12)
    augment = Augment("max-side=40+jpeg=15,jpeg=15", "degraded", flip=False, pad=0)
    crop_config = ResizeCropConfig("none", (32, 32))
    loader = Loader(tmp_path, augment, 12, split="all", crop=crop_config, mean=(0,), std=(1,), device="cpu")
    preprocess = transforms.Compose(
        [Image.fromarray, transforms.Resize(32), transforms.CenterCrop(32), np.array]
    )
    chain_indices = []
    for batch in loader.batches():
        for sample, actual in zip(batch.ids, (batch.images * 255).round().permute(0, 2, 3, 1), strict=True):
            image = np.asarray(Image.open(loader.split.location(sample)))
            uploaded = preprocess(apply_pillow_jpeg(make_pillow_thumbnail(image, 40), 15))
            candidates = [uploaded, apply_pillow_jpeg(preprocess(image), 15)]
            chain_indices.append([np.array_equal(actual, item) for item in candidates].index(True))
    assert set(chain_indices) == {0, 1}


def test_random_crop_follows_the_change_of_size():
    image = np.broadcast_to(np.linspace(0, 255, 120).astype(np.uint8)[:, None], (8, 80, 120, 3)).copy()
    augment = Augment("downscale=2", "degraded", flip=False)
    loader = Loader(
        (image, [0] * 8), augment, 8, split="all", crop="resized", image_size=16, mean=(0,), std=(1,)
    )
    (batch,) = loader.batches(clean=True)
    torch.testing.assert_close(batch.images, batch.clean, atol=3 / 255, rtol=0)


def test_size_changing_degradation_is_rejected_where_no_resize_follows(tmp_path):
    with pytest.raises(InputError, match="max-side changes the image size"):
        Augment("max-side=8")(generate_images(1, 16, 16))
    name = write_profile(tmp_path, "blur,noise,jpeg,height,width\n,,9,8,8\n,,9,9,9\n")
    with pytest.raises(InputError, match="must have one size"):
        degrade(generate_images(20, 16, 16), name, seed=0)


def test_run_replays_its_profile_from_another_directory(npz, tmp_path, monkeypatch, capsys):
    write_profile(tmp_path / "phone", "blur,noise,jpeg,height,width\n1,9,9,8,8\n,,50,30,30\n")
    monkeypatch.chdir(tmp_path)
    flags = [*FAST_TRAINING_FLAGS, "--data", npz, "--degradation", "profile:phone", "--out", "run"]
    assert main("train", *flags) == 0
    monkeypatch.chdir(tmp_path / "run")
    assert main("eval", ".", "--report", "false") == 0
    assert pd.read_csv("curve.csv")["degradation"].tolist() == ["profile:phone"] * 2
    assert main("check", ".", "--at", "profile:../phone", "--min", 0) == 0
    other = write_profile(tmp_path / "other" / "phone", "blur,noise,jpeg\n1,,\n")
    error = run_expecting_error(capsys, "eval", ".", "--degradation", f"profile:../phone,{other}")
    assert "two different profiles have the name profile:phone" in error


def test_sweep_of_an_upload_chain_equals_a_sweep_of_the_uploaded_files(tmp_path):
    images = [generate_images(1, 62 + seed, 90, seed)[0] for seed in range(3)]
    uploads = [apply_pillow_jpeg(make_pillow_thumbnail(image, 40), 15) for image in images]
    inputs = []

    def record_inputs(batch):
        inputs.append(batch.clone())
        return batch[:, :, 0, 0]

    options = {"mean": 0, "std": 1, "crop": "resized", "image_size": 32, "device": "cpu"}
    sweep(record_inputs, images, "max-side=40+jpeg", [15], **options)
    actual = inputs[-1]
    sweep(record_inputs, uploads, "noise", [0], **options)
    assert len(actual) == 3 and torch.equal(actual, inputs[-1])
