"""Training images are never scored as held out."""

import json

import numpy as np
import pandas as pd
import pytest
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from networks import create_color_classifier
from PIL import Image
from reference_logits import NORMALIZATION
from references import generate_color_classes, save_class_directories

import dalideg
from dalideg.data import digests
from dalideg.data.dataset import compute_held_out_mask
from dalideg.data.readers import open_data
from dalideg.data.source import FileSource
from dalideg.data.split import Split


def evaluate_clean_row(run_directory, *flags):
    out = run_directory.with_name(f"out{len(list(run_directory.parent.iterdir()))}")
    assert main("eval", run_directory, "--levels", 5, "--out", out, *flags) == 0
    return pd.read_csv(out / "curve.csv").loc[0, ["n", "loss"]].tolist()


def test_held_out_samples_are_identified_by_pixels_after_rename_or_conversion(tmp_path):
    data, run_directory = tmp_path / "data", tmp_path / "run"
    images, labels = generate_color_classes(60)
    paths = save_class_directories(data, images, labels)
    assert main("train", "--data", data, *FAST_TRAINING_FLAGS, "--out", run_directory) == 0
    before = evaluate_clean_row(run_directory)
    for path in paths:
        path.unlink()
    save_class_directories(data, images[::-1], labels[::-1], ".bmp")
    np.savez(tmp_path / "d.npz", train_x=images, train_y=labels)
    assert before[0] == 6
    assert (
        evaluate_clean_row(run_directory)
        == evaluate_clean_row(run_directory, "--data", tmp_path / "d.npz")
        == pytest.approx(before, rel=1e-3)
    )


def test_manifest_test_split_is_recovered_from_its_image_directory(tmp_path):
    images, labels = generate_color_classes(60)
    paths = save_class_directories(tmp_path / "data", images, labels)
    rows = [
        f"{path},{path.parent.name},{'train' if index < 50 else 'test'}" for index, path in enumerate(paths)
    ]
    (tmp_path / "m.csv").write_text("\n".join(["path,label,split", *rows]))
    assert main("train", "--data", tmp_path / "m.csv", *FAST_TRAINING_FLAGS, "--out", tmp_path / "run") == 0
    assert evaluate_clean_row(tmp_path / "run", "--data", tmp_path / "data")[0] == 10


def test_sweep_requires_split_when_training_images_are_unknown(tmp_path):
    save_class_directories(tmp_path, *generate_color_classes(30, classes=2))
    with pytest.raises(dalideg.InputError, match="Set split"):
        dalideg.sweep(create_color_classifier(2), tmp_path, "jpeg", [5], **NORMALIZATION)
    counts = [
        dalideg.sweep(create_color_classifier(2), tmp_path, "jpeg", [5], split=name, **NORMALIZATION)["n"][0]
        for name in ("test", "all")
    ]
    assert counts == [3, 30]


def test_duplicate_images_stay_in_one_split(tmp_path):
    images, labels = generate_color_classes(40)
    save_class_directories(tmp_path, [*images, *images], [*labels, *labels])
    splits = open_data(tmp_path).get_training_splits(0.2)
    pixels = [
        {Image.open(split.location(i)).tobytes() for i in range(len(split))} for split in splits.values()
    ]
    assert sum(map(len, pixels)) == 40 and sum(map(len, splits.values())) == 80


def test_hold_out_avoids_classes_with_a_single_image():
    labels = np.array([*range(35), *[35] * 5])
    split = Split.from_source("all", FileSource(".", [f"{index}.png" for index in range(40)]), labels)
    assert labels[compute_held_out_mask(split)].tolist() == [35] * 4


@pytest.mark.parametrize("duplicate_count", [2, 3])
def test_training_duplicates_in_test_split_are_counted_or_rejected(tmp_path, capsys, caplog, duplicate_count):
    (train_x, train_y), (test_x, test_y) = generate_color_classes(30), generate_color_classes(40, seed=1)
    test_x[:duplicate_count] = train_x[:duplicate_count]
    np.savez(tmp_path / "d.npz", train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y)
    command = ["train", "--data", tmp_path / "d.npz", *FAST_TRAINING_FLAGS, "--out", tmp_path / "run"]
    if duplicate_count == 3:
        assert "3 of the 40 images of the test split (7.5%)" in run_expecting_error(capsys, *command)
        with pytest.raises(dalideg.InputError, match="allow_overlap"):
            dalideg.sweep(create_color_classifier(3), tmp_path / "d.npz", **NORMALIZATION)
        command.append("--allow_overlap")
    assert main(*command) == main("eval", tmp_path / "run", "--levels", 5) == 0
    assert f"{duplicate_count} of the 40 images" in caplog.text
    assert json.loads((tmp_path / "run" / "sweep.json").read_text())["training_duplicates"] == duplicate_count


def test_overlap_check_includes_training_images_of_init_run(npz, trained, tmp_path, capsys):
    training_arrays = np.load(npz)
    train_x, train_y = generate_color_classes(30, seed=7)
    np.savez(
        tmp_path / "d.npz",
        train_x=train_x,
        train_y=train_y,
        test_x=training_arrays["train_x"],
        test_y=training_arrays["train_y"],
    )
    command = [
        "train",
        "--data",
        tmp_path / "d.npz",
        *FAST_TRAINING_FLAGS,
        "--init",
        trained,
        "--out",
        tmp_path / "run",
    ]
    assert "exact copies of training images" in run_expecting_error(capsys, *command)


def test_digest_cache_recomputes_only_changed_file(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MIN_CACHED_SAMPLES", 1)
    images, labels = generate_color_classes(6, classes=1)
    paths = save_class_directories(tmp_path, images, labels)
    before = digests.get_pixel_digests(open_data(tmp_path).split())
    Image.fromarray(images[0]).save(paths[1])
    decoded, compute_digest = [], digests.compute_digest
    monkeypatch.setattr(digests, "compute_digest", lambda image: decoded.append(1) or compute_digest(image))
    assert (
        digests.get_pixel_digests(open_data(tmp_path).split()).tolist() == before[[0, 0, 2, 3, 4, 5]].tolist()
    )
    assert len(decoded) == 1
