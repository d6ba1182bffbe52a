"""Every supported layout is indexed without losing, duplicating or mislabeling an image."""

import io
import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from command_line import run_expecting_error
from PIL import Image
from references import generate_images, save_class_directories

from dalideg import InputError
from dalideg.data.dataset import compute_held_out_mask
from dalideg.data.readers import open_data
from dalideg.data.readers.downloads import resolve_data_root
from dalideg.data.source import FileSource
from dalideg.data.split import Split


def encode_png(seed=0):
    file = io.BytesIO()
    Image.fromarray(generate_images(1, 4, 4, seed)[0]).save(file, "PNG")
    return file.getvalue()


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode_png())
    return root


def list_samples(data, **options):
    return {
        name: [(key, split.classes[label]) for key, label in zip(split.keys(), split.labels, strict=True)]
        for name, split in open_data(data, **options).splits.items()
    }


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("train", "val", "val"),
        ("Train", "VALID", "val"),
        ("TRAIN", "Validation", "val"),
        ("train", "Test", "test"),
        ("training_set", "test_set", "test"),
    ],
)
def test_split_directories_allow_any_case_nesting_and_missing_classes(tmp_path, train, other, split):
    write_images(
        tmp_path,
        f"{train}/cat/b.png",
        f"{train}/cat/deep/er/a.PNG",
        f"{train}/ant/c.png",
        f"{other}/cat/d.png",
    )
    assert list_samples(tmp_path) == {
        "train": [
            (f"{train}/ant/c.png", "ant"),
            (f"{train}/cat/b.png", "cat"),
            (f"{train}/cat/deep/er/a.PNG", "cat"),
        ],
        split: [(f"{other}/cat/d.png", "cat")],
    }
    assert open_data(tmp_path).split().labels.tolist() == [1]


def test_a_class_may_be_called_train(tmp_path):
    write_images(tmp_path, "train/steam/a.png", "car/b.png")
    assert list_samples(tmp_path) == {"all": [("car/b.png", "car"), ("train/steam/a.png", "train")]}


def test_unlabeled_test_directory_is_neither_a_split_nor_a_class(tmp_path):
    assert list_samples(write_images(tmp_path, "train/cat/a.png", "test1/b.png")) == {
        "train": [("train/cat/a.png", "cat")]
    }


def test_flat_directory_is_one_class(tmp_path, caplog):
    assert list_samples(write_images(tmp_path / "cat", "a.png")) == {"all": [("a.png", "cat")]}
    assert "of the class 'cat' or have no labels" in caplog.text


def test_class_names_are_unicode_normalized(tmp_path):
    dataset = open_data(write_images(tmp_path, "train/caf\u00e9/a.png", "test/cafe\u0301/b.png"))
    assert dataset.split().classes == ("caf\u00e9",)


def test_system_files_are_ignored_and_images_are_detected_by_header(tmp_path, caplog):
    unusual_names = ["a/no extension", "a/wrong.txt", "a/new\nline é 猫.JPG", os.fsdecode(b"a/\xff.png")]
    write_images(
        tmp_path,
        *unusual_names,
        "a/._b.png",
        "a/.hidden/c.png",
        "__MACOSX/a/d.png",
        "a/Thumbs.db",
        ".git/e.png",
        "loose.png",
    )
    (tmp_path / "a" / "notes.txt").write_text("not a picture")
    os.mkfifo(tmp_path / "a" / "pipe")
    assert list_samples(tmp_path) == {"all": [(name, "a") for name in sorted(unusual_names)]}
    assert "loose.png" in caplog.text


def test_symlinks_are_followed_without_loops_or_duplicates(tmp_path):
    root = write_images(tmp_path / "data", "b/1.png")
    (root / "far").symlink_to(write_images(tmp_path / "elsewhere", "2.png"))
    (root / "b" / "up").symlink_to(root)
    (root / "a").symlink_to(root / "b")
    (root / "b" / "file.png").symlink_to(write_images(tmp_path, "3.png") / "3.png")
    (root / "b" / "self").symlink_to(root / "b" / "self")
    assert list_samples(root) == {"all": [("b/1.png", "b"), ("b/file.png", "b"), ("far/2.png", "far")]}


def test_tiny_imagenet_opens_by_path_and_by_name(tmp_path):
    root = write_images(
        tmp_path / "tiny-imagenet-200",
        "train/n1/images/a.JPEG",
        "train/n2/images/b.JPEG",
        "val/images/v0.JPEG",
        "val/images/v1.JPEG",
        "test/images/t.JPEG",
    )
    (root / "train/n1/n1_boxes.txt").write_text("a.JPEG\t0\t0\t1\t1\n")
    (root / "val/val_annotations.txt").write_text(
        "v1.JPEG\tn1\t0\t0\t1\t1\r\nv0.JPEG\tn2\t0\t0\t1\t1\r\n\r\n"
    )
    expected = {
        "train": [("train/n1/images/a.JPEG", "n1"), ("train/n2/images/b.JPEG", "n2")],
        "val": [("val/images/v0.JPEG", "n2"), ("val/images/v1.JPEG", "n1")],
    }
    assert list_samples(root) == list_samples("tiny-imagenet", data_root=tmp_path) == expected
    assert list_samples(root / "val") == {"all": [("images/v0.JPEG", "n2"), ("images/v1.JPEG", "n1")]}
    (root / "val/images/v1.JPEG").unlink()
    with pytest.raises(InputError, match=r"v1\.JPEG"):
        open_data(root)


@pytest.mark.parametrize(
    ("names", "directories", "message"),
    [
        ([], [], "has no images"),
        (["train/a/1.png"], ["test/a"], "test split .* is empty"),
        (["train/1.png", "val/2.png"], [], "in no class directory"),
        (["a/train/1.png", "a/test/2.png", "b/train/1.png", "b/test/2.png"], [], "splits inside its classes"),
        (["train/a/1.png", "val/2.png"], [], "val are in no class directory"),
        (["train/a/1.png", "train/b/1.png", "rest/a/2.png", "rest/b/2.png"], [], "train may be a split"),
        (["part0/a/1.png", "part0/b/1.png", "part1/a/2.png", "part1/b/2.png"], [], "look like splits"),
        (["3/a.png", "03/a.png"], [], "one class or two"),
        (["train/a/1.png", "val/a/2.png", "valid/a/3.png"], [], "two directories for one split"),
    ],
)
def test_ambiguous_or_empty_directories_are_rejected(tmp_path, names, directories, message):
    for directory in directories:
        (tmp_path / directory).mkdir(parents=True)
    with pytest.raises(InputError, match=message):
        open_data(write_images(tmp_path, *names))


def test_hold_out_is_stratified_and_keeps_a_training_image_per_class():
    def make_split(labels):
        return Split.from_source(
            "all", FileSource("", [f"{index}.png" for index in range(len(labels))]), labels, ()
        )

    labels = np.random.default_rng(0).permutation(np.repeat(range(5), [500, 300, 198, 1, 1]))
    mask = compute_held_out_mask(make_split(labels))
    assert np.bincount(labels[mask], minlength=5).tolist() == [50, 30, 20, 0, 0]
    assert compute_held_out_mask(make_split(np.arange(40))).sum() == 4
    assert (compute_held_out_mask(make_split(np.append(labels, 0)))[:-1] != mask).sum() <= 1


def test_wrapper_directories_are_skipped(tmp_path):
    write_images(tmp_path, "zip/data/train/a/1.png", "zip/data/train/b/2.png", "zip/data/test/test/3.png")
    assert list_samples(tmp_path) == {"train": [("train/a/1.png", "a"), ("train/b/2.png", "b")]}


def test_classes_without_training_images_are_reported(tmp_path, caplog):
    write_images(tmp_path, "train/cat/1.png", "test/Cat/2.png")
    with pytest.raises(InputError, match=r"no class .* such as 'Cat'"):
        open_data(tmp_path).get_training_splits()
    open_data(write_images(tmp_path, "test/cat/3.png")).get_training_splits()
    assert "no training images: 'Cat'" in caplog.text


def test_an_is_valid_column_is_the_split(tmp_path):
    (tmp_path / "m.csv").write_text("path,label,is_valid\na,cat,False\nb,cat,True\n")
    assert list_samples(tmp_path / "m.csv") == {"train": [("a", "cat")], "val": [("b", "cat")]}


def test_undivided_data_is_split_for_training_but_not_for_evaluation(tmp_path, caplog):
    save_class_directories(tmp_path, generate_images(40, 4, 4), np.arange(40) % 2)
    dataset = open_data(tmp_path)
    assert len(dataset.split()) == 40 and not caplog.text
    train, test = set(dataset.split("train").keys()), set(dataset.split("test").keys())
    assert (len(train), len(test), len(train | test)) == (
        36,
        4,
        40,
    ) and "4 of its 40 images are held out" in caplog.text


CLEAN_MANIFEST = {"train": [("i/a.png", "cat"), ("i/b c.png", "dog")], "test": [("i/d.png", "dog")]}


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\ni/a.png,cat,train\ni/b c.png,dog,train\ni/d.png,dog,test\n",
        "\ufeffPath;LABEL;Split\r\ni/d.png;dog;Test\r\n;;\r\n\r\ni\\a.png;cat;TRAIN\r\n./i/b c.png;dog;train",
        'My photos,,\n\n"split", "notes", "Class", "File name"\n'
        'train, "x, y", cat , i/a.png\ntrain,,dog,"i/b c.png"\ntest,,dog,i/d.png,,\n',
        "sep=\t\n\tpath\tlabel\tsplit\n0\ti/a.png\tcat\ttrain\n1\ti/b c.png\tdog\ttrain\n"
        "\tpath\tlabel\tsplit\n2\ti/d.png\tdog\ttest\n",
        "path|label|split\ri/a.png|cat|train\ri/b c.png|dog|train\ri/d.png|dog|test\r",
    ],
)
def test_manifest_dialects_give_the_same_samples(tmp_path, text):
    (tmp_path / "m.CSV").write_bytes(text.encode())
    assert list_samples(tmp_path / "m.CSV") == CLEAN_MANIFEST


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,cat\n", "needs a header row"),
        (b"path,label,class\na.png,cat,dog\n", "--label_column.*m.csv:label"),
        (b"path;label\na.png;1,000\nb.png;1\n", "may be 1 or 1000"),
        (b"path,label\n", "lists no images"),
        (b"path,label\na.png,\nb.png,cat\n", "line 2: the label is empty"),
        (b"path,label\na.png,cat,dog\n", "line 2: more cells"),
        (b"path,label,label\na.png,cat,dog\n", "two columns are named label"),
        (
            b"path,label,split\na.png,cat,train\n./a.png,cat,test\n",
            "line 3: a.png is already listed on line 2",
        ),
        (b"path,label\na.png,cat\nb.png,Cat\n", "differ only in case"),
        (b"path,label,split\na.png,cat,other\n", "line 2: the split must be"),
        (b'path,label\na.png,"cat\nb.png,dog\n', "line 2: a quote"),
        ("path,label\na.png,cat\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_manifests_name_the_cause(tmp_path, content, message):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "m.csv")


def test_spreadsheet_number_formats_parse_as_class_indices(tmp_path):
    (tmp_path / "m.csv").write_text("path;label\na;3\nb;3\nc;3.0\nd;3,00\ne;1.20E+01\n")
    assert open_data(tmp_path / "m.csv").split().labels.tolist() == [3, 3, 3, 3, 12]


def write_shard(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def test_shards_give_splits_images_and_labels(tmp_path):
    write_shard(
        tmp_path / "train-00.tar",
        {"./b.png": encode_png(1), "./b.cls": b"2\n", "._b.png": b"x", "a.cls": b"0", "a.png": encode_png(2)},
    )
    write_shard(
        tmp_path / "train-01.tar",
        {"a.input.png": encode_png(3), "a.json": b'{"label": 1}', "a.txt": b"caption"},
    )
    write_shard(tmp_path / "val-00.tar", {"a.png": encode_png(4), "a.cls": b"2"})
    dataset = open_data(tmp_path)
    for split in (dataset.split("train"), open_data(tmp_path / "train-{00..01}.tar").split()):
        actual = {split.read(index): label for index, label in enumerate(split.labels)}
        assert actual == {encode_png(1): 2, encode_png(2): 0, encode_png(3): 1}
    assert dataset.split().read(0) == encode_png(4)
    with pytest.raises(OSError, match="train-02"):
        open_data(tmp_path / "train-{00..99999999}.tar")


def test_incomplete_or_compressed_shards_are_rejected(tmp_path):
    valid_members, path = (
        {"a.png": encode_png(), "a.cls": b"0", "b.png": encode_png(), "b.cls": b"1"},
        tmp_path / "s.tar",
    )
    for members, mode, length, message in (
        (valid_members | {"c.png": encode_png()}, "w", None, "sample c lacks a .cls"),
        ({"a.cls": b"0"}, "w", None, "sample a lacks an image"),
        (valid_members, "w:gz", None, "uncompressed"),
        (valid_members, "w", 2048, "truncated"),
        (valid_members, "w", 2600, "not a complete"),
    ):
        write_shard(path, members, mode)
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match=message):
            open_data(path)


def test_partly_labeled_shards_are_rejected(tmp_path):
    write_shard(tmp_path / "s-0.tar", {"a.png": encode_png()}, "w")
    assert not open_data(tmp_path).split("all").has_labels
    write_shard(tmp_path / "s-1.tar", {"b.png": encode_png(1), "b.cls": b"0"}, "w")
    with pytest.raises(InputError, match=r"s-0.tar/a.png: the label is empty"):
        open_data(tmp_path)


class Payload:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_x": np.zeros((2, 4, 4, 3))}, "train split .* must be uint8"),
        ({"test_x": np.zeros((0, 4, 4, 3), np.uint8), "test_y": np.zeros(0, int)}, "test split .* is empty"),
        ({"train_y": [0, 1, 1]}, "2 images, but the labels"),
        ({"train_y": [0, -1]}, "labels must be from 0"),
        ({"train_y": [0, 0.5]}, "must be integers"),
        ({"classes": ["a"]}, "labels must be from 0 to 0"),
        ({"classes": ["a", "a"]}, "same name"),
        ({"classes": np.array([Payload()])}, "plain arrays"),
        ({"test_y": None}, "no array 'test_y'"),
    ],
)
def test_invalid_npz_arrays_are_rejected(tmp_path, change, message):
    arrays = {
        "train_x": generate_images(2, 4, 4),
        "train_y": [0, 1],
        "test_x": generate_images(2, 4, 4),
        "test_y": [1, 0],
    } | change
    np.savez(tmp_path / "d.npz", **{key: value for key, value in arrays.items() if value is not None})
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "d.npz")


def test_a_pickle_named_npz_is_not_opened(tmp_path):
    (tmp_path / "d.npz").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="plain arrays"):
        open_data(tmp_path / "d.npz")


def test_cifar_is_downloaded_verified_and_reused(tmp_path, monkeypatch):
    """Mock the download with an archive in the official layout, with two images per batch."""
    from torchvision.datasets import CIFAR10
    from torchvision.datasets.utils import calculate_md5

    images, directory = generate_images(2, 32, 32), tmp_path / CIFAR10.base_folder
    directory.mkdir()
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(2, -1), "labels": [1, 0]}
    for name, content in (("train", batch), ("test", batch), ("meta", {"label_names": ["plane", "car"]})):
        (directory / name).write_bytes(pickle.dumps(content))
    archive = shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, directory.name)
    monkeypatch.setattr(
        "torchvision.datasets.utils._urlretrieve", lambda url, path: shutil.copy(archive, path)
    )
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
    with pytest.raises(InputError, match="could not be downloaded"):  # the real checksum refuses it
        open_data("cifar10", tmp_path / "root")

    monkeypatch.setattr(CIFAR10, "tgz_md5", calculate_md5(archive))
    monkeypatch.setattr(CIFAR10, "train_list", [["train", calculate_md5(directory / "train")]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test", calculate_md5(directory / "test")]])
    monkeypatch.setattr(
        CIFAR10, "meta", {"filename": "meta", "key": "label_names", "md5": calculate_md5(directory / "meta")}
    )
    open_data("cifar10", tmp_path / "root")
    os.remove(archive)
    split = open_data("cifar10", tmp_path / "root").split()
    assert (
        (split.array == images).all()
        and split.labels.tolist() == [1, 0]
        and split.classes == ("plane", "car")
    )


def test_digits_are_balanced_unmirrored_and_share_no_image_between_splits():
    digits = open_data("digits")
    train, test = digits.split("train"), digits.split("test")
    assert train.array.shape == (10_000, 32, 32, 3) and np.bincount(test.labels).tolist() == [200] * 10
    assert len({image.tobytes() for image in (*train.array, *test.array)}) == 12_000 and not digits.mirrorable


@pytest.mark.parametrize(
    ("train", "test", "unlabeled"),
    [
        ("train/images", "test/images", "pred"),
        ("train/train", "Test/Test", "unlabeled"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
    ],
)
def test_wrapper_directory_inside_a_split_is_skipped(tmp_path, train, test, unlabeled, caplog):
    write_images(tmp_path, f"{train}/a/1.png", f"{train}/b/2.png", f"{test}/b/3.png", f"{unlabeled}/4.png")
    actual = {split: [label for _, label in samples] for split, samples in list_samples(tmp_path).items()}
    assert actual == {"train": ["a", "b"], "test": ["b"]} and "Left out 1 images" in caplog.text


def test_classes_prefix_reads_split_names_as_classes(tmp_path):
    pets = write_images(tmp_path / "pets", "cat/1.png", "dog/2.png", "test/3.png")
    assert open_data(pets).classes == ("cat", "dog")
    assert open_data(f"classes:{pets}").classes == ("cat", "dog", "test")
    results = write_images(tmp_path / "results", "positive test/1.png", "negative test/2.png")
    assert open_data(results).classes == ("negative test", "positive test")


def test_metadata_csv_supplies_labels(tmp_path):
    flat = write_images(tmp_path / "flat", "part0/1.png", "part1/2.png")
    (flat / "metadata.csv").write_text("file_name,label\npart0/1.png,dog\npart1/2.png,cat\n")
    assert list_samples(flat) == {"all": [("part0/1.png", "dog"), ("part1/2.png", "cat")]}
    divided = write_images(tmp_path / "divided", "train/1.png", "test/1.png")
    for split in ("train", "test"):
        (divided / split / "metadata.csv").write_text(f"file_name,label\n1.png,{split}ed\n")
    assert list_samples(divided) == {
        "train": [("train/1.png", "trained")],
        "test": [("test/1.png", "tested")],
    }


def test_column_suffix_selects_the_label_column(tmp_path):
    (tmp_path / "m.csv").write_text("path,label,Coarse Class\na,cat,animal\n")
    assert list_samples(f"{tmp_path}/m.csv:coarse_class") == {"all": [("a", "animal")]}


def test_one_class_cannot_be_trained_on(tmp_path, capsys):
    save_class_directories(tmp_path / "data", generate_images(9, 4, 4), ["cat"] * 9)
    assert "one class" in run_expecting_error(
        capsys, "train", "--data", tmp_path / "data", "--out", tmp_path / "run"
    )


def test_data_root_follows_the_cache_directory_unless_home_has_downloads(tmp_path, monkeypatch):
    monkeypatch.delenv("DALIDEG_DATA", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert resolve_data_root(None) == tmp_path / "xdg" / "dalideg"
    write_images(
        tmp_path / "home" / ".cache" / "dalideg" / "tiny-imagenet-200", "train/a/1.png", "val/a/2.png"
    )
    assert list_samples("tiny-imagenet")["val"] == [("val/a/2.png", "a")]
