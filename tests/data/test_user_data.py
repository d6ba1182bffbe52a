"""Datasets, Parquet files, label tables, file lists and unlabeled shards."""

import io
import json
import random
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from command_line import FAST_TRAINING_FLAGS, main, run_expecting_error
from PIL import Image
from references import generate_images, save_class_directories
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from dalideg import Augment, InputError, Loader, degrade
from dalideg.data.encoded_image import decode_content
from dalideg.data.readers import open_data
from dalideg.tasks.restore.pairs import open_pairs

IMAGES = generate_images(12, 10, 10)
RAW = {"mean": [0], "std": [1], "device": "cpu", "split": "all"}


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def load_arrays(data, **options):
    images, labels = zip(*Loader(data, batch_size=5, **RAW | options), strict=True)
    return (torch.cat(images) * 255).round().permute(0, 2, 3, 1).numpy(), torch.cat(labels).tolist()


def list_samples(data, split="all"):
    samples = open_data(data).split(split)
    return sorted(
        (decode_content(samples.read(index)).tobytes(), samples.classes[samples.labels[index]])
        for index in range(len(samples))
    )


@pytest.mark.parametrize("cache_gb", [0, 1])
@pytest.mark.parametrize(
    "item",
    [
        lambda x, y: (Image.fromarray(x), y),
        lambda x, y: (encode_png(x), torch.tensor(y)),
        lambda x, y: {"image": x, "label": str(y)},
        lambda x, y: (torch.tensor(x).permute(2, 0, 1), np.int8(y)),
    ],
)
def test_loader_reads_map_style_datasets(item, cache_gb):
    images, labels = load_arrays(
        [item(image, index % 3) for index, image in enumerate(IMAGES)], cache_gb=cache_gb
    )
    np.testing.assert_array_equal(images, IMAGES)
    assert labels == [0, 1, 2] * 4


def test_image_folder_transforms_run_in_every_epoch(tmp_path):
    save_class_directories(tmp_path, IMAGES, "aaaaaabbbbbb")
    np.testing.assert_array_equal(load_arrays(datasets.ImageFolder(tmp_path))[0], IMAGES)
    assert (
        load_arrays(datasets.ImageFolder(tmp_path, target_transform=lambda y: 1 - y))[1] == [1] * 6 + [0] * 6
    )
    loader = Loader(datasets.ImageFolder(tmp_path, lambda x: x.rotate(random.random() * 90)), **RAW)
    assert not torch.equal(next(iter(loader))[0], next(iter(loader))[0])
    with pytest.raises(InputError, match="convert floats"):
        load_arrays(datasets.ImageFolder(tmp_path, lambda x: np.array(x) / 255))
    (tmp_path / "b" / "0007.png").write_bytes(b"x")
    broken = datasets.ImageFolder(tmp_path, np.array)
    assert len(load_arrays(broken, on_bad="skip")[1]) == 11
    with pytest.raises(InputError, match="item 7"):
        load_arrays(broken)


def save_parquet(path, images, labels, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(
        {"img": [{"bytes": encode_png(image), "path": None} for image in images], "label": labels, **columns}
    )
    features = {"info": {"features": {"label": {"names": ["zebra", "ant", "moth"]}}}}
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(features)}), path, row_group_size=3
    )


def test_hub_parquet_layout_gives_splits_and_class_names(tmp_path, capsys, monkeypatch):
    for name, part, labels in (
        ("train-00000-of-00002", IMAGES[:4], [0, 1, 2, 0]),
        ("train-00001-of-00002", IMAGES[4:8], [1, 1, 2, 2]),
        ("validation-00000-of-00001", IMAGES[8:10], [2, 0]),
        ("test-00000-of-00001", IMAGES[10:], [-1, -1]),
    ):
        save_parquet(tmp_path / "set" / "data" / f"{name}.parquet", part, labels)
    dataset = open_data(tmp_path / "set")
    assert dataset.classes == ("zebra", "ant", "moth") and list(dataset.splits) == ["train", "val"]
    images, labels = load_arrays(tmp_path / "set", split="train", cache_gb=0)
    np.testing.assert_array_equal(images, IMAGES[:8])
    assert labels == [0, 1, 2, 0, 1, 1, 2, 2] and len(set(dataset.split("train").keys())) == 8
    two = tmp_path / "two.parquet"
    save_parquet(two, IMAGES, [0] * 12, coarse_label=["a", "b"] * 6)
    assert "--label_column" in run_expecting_error(capsys, "train", "--data", two)
    assert (
        main(
            "train",
            "--data",
            two,
            "--label_column",
            "coarse_label",
            *FAST_TRAINING_FLAGS,
            "--out",
            tmp_path / "run",
        )
        == 0
    )
    assert main("eval", tmp_path / "run", "--levels", 5) == 0
    two.write_bytes(two.read_bytes()[:-9])
    assert "not a readable Parquet" in run_expecting_error(capsys, "train", "--data", two)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in run_expecting_error(capsys, "train", "--data", two)


def test_tables_and_lists_label_a_flat_directory(tmp_path):
    save_class_directories(tmp_path, IMAGES[:4], ["train images"] * 4, ".png")
    save_class_directories(tmp_path, IMAGES[4:6], ["test images"] * 2, ".png")
    expected = sorted((image.tobytes(), str(index % 2)) for index, image in enumerate(IMAGES[:4]))
    for name, header, line in (
        ("train.csv", "image_id,label", "{:04},{}"),
        ("list.txt", "", "train images/{:04}.png {}"),
        ("mine.csv", "photo;kind;class", "{:04};{};9"),
    ):
        (tmp_path / name).write_text(
            "\n".join([header, *(line.format(index, index % 2) for index in range(4))])
        )
    assert list_samples(tmp_path / "train.csv") == list_samples(tmp_path / "list.txt") == expected
    columns = "::path_column=photo::label_column=kind"
    assert list_samples(f"{tmp_path / 'train images'}::labels={tmp_path / 'mine.csv'}{columns}") == expected
    with pytest.raises(InputError, match=r"0000 may be test images/0000\.png or train"):
        open_data(f"{tmp_path / 'mine.csv'}{columns}")


def test_shards_without_labels_are_unlabeled_data(tmp_path):
    with tarfile.open(tmp_path / "00000.tar", "w") as archive:
        for index, image in enumerate(IMAGES):
            for suffix, content in (
                ("png", encode_png(image)),
                ("json", b'{"url": ""}'),
                ("txt", b"a caption"),
            ):
                member = tarfile.TarInfo(f"{index:09}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    (tmp_path / "00000.parquet").touch()
    np.testing.assert_array_equal(load_arrays(tmp_path)[0], IMAGES)
    assert (
        not open_data(tmp_path).split().has_labels
        and len(open_pairs(tmp_path, None, None, False).dataset.split()) == 12
    )


def test_inputs_option_pairs_two_directories_by_name(tmp_path):
    save_class_directories(tmp_path, IMAGES, ["sharp"] * 12)
    paths = save_class_directories(tmp_path, IMAGES[:, ::2, ::2], ["soft"] * 12, ".bmp")
    name = f"{tmp_path / 'sharp'}::inputs={tmp_path / 'soft'}"
    pairs = open_pairs(name, None, None, False)
    pair = pairs.load(pairs.dataset.split("all"), 5, 0)
    assert pairs.scale == 2 and (pair.input == IMAGES[5, ::2, ::2]).all() and (pair.target == IMAGES[5]).all()
    flags = [
        "--task",
        "restore",
        "--data",
        tmp_path / "sharp",
        "--inputs",
        tmp_path / "soft",
        "--model",
        "edsr-small",
        "--epochs",
        1,
        "--patches",
        1,
        "--image_size",
        8,
    ]
    assert main("train", *flags, "--out", tmp_path / "run") == main("eval", tmp_path / "run") == 0
    paths[3].unlink()
    with pytest.raises(InputError, match=r"no input or target.*0003\.png"):
        open_pairs(name, None, None, False)


def test_degrade_preserves_the_type_and_shape_of_pil_and_gray_images():
    gray = IMAGES[0, :, :, 0]
    file = io.BytesIO()
    Image.fromarray(gray).save(file, "JPEG", quality=20)
    for image in (
        gray,
        gray[..., None],
        torch.tensor(gray),
        torch.tensor(gray)[None, None],
        Image.fromarray(gray),
    ):
        actual = degrade(image, "jpeg", 20)
        assert type(actual) is type(image) and np.shape(actual) == np.shape(image)
        np.testing.assert_array_equal(np.asarray(actual).reshape(10, 10), Image.open(file))
    np.testing.assert_array_equal(
        degrade(Image.fromarray(IMAGES[0]), "blur", 1), degrade(IMAGES[0], "blur", 1)
    )


def test_boxes_and_masks_follow_the_image_or_are_refused():
    mask = torch.zeros(30, 40, dtype=torch.uint8)
    mask[8:14, 5:17] = 1
    image = tv_tensors.Image(mask.expand(3, -1, -1) * 200)
    boxes = tv_tensors.BoundingBoxes([[5, 8, 17, 14]], format="XYXY", canvas_size=(30, 40))
    compose = v2.Compose([Augment(method="clean", seed=0), v2.Identity()])
    for _ in range(12):
        moved, target = compose(
            image, {"boxes": boxes, "masks": tv_tensors.Mask(mask), "labels": torch.tensor([7])}
        )
        rows, columns = moved[0].nonzero().T
        assert target["boxes"].tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
        assert (
            torch.equal(target["masks"] * 200, moved[0])
            and target["labels"] == 7
            and type(moved) is tv_tensors.Image
        )
    assert Augment()(Image.fromarray(IMAGES[0]), 3)[1] == 3
    for untyped_target in (mask, {"boxes": [[5, 8, 17, 14]]}, Image.fromarray(mask.numpy())):
        with pytest.raises(InputError, match="would leave behind"):
            compose(image, untyped_target)
    assert Augment(flip=False, pad=0)(image, mask)[1] is mask
