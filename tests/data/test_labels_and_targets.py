"""Every format gives the same samples, labels and splits, and no target is dropped."""

import io
import json
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from command_line import main, run_expecting_error
from PIL import Image
from references import generate_images, save_class_directories
from torch.utils.data import ConcatDataset, Subset
from torchvision import tv_tensors

import dalideg
from dalideg import Augment, InputError, Loader
from dalideg.data.readers import open_data

FORMATS = ["csv", "parquet", "shards", "metadata.csv", "metadata.jsonl", "metadata.parquet"]
IMAGES = generate_images(24, 8, 8)


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def write_data(root, data_format, labels, splits=None, images=IMAGES):
    root.mkdir()
    files = list(map(encode_png, images[: len(labels)]))
    names = [f"{index:03}.png" for index in range(len(files))]
    columns = {"label": labels} | ({"split": splits} if splits else {})
    if data_format == "parquet":
        pq.write_table(pa.table({"image": files, **columns}), root / "data.parquet")
        save_class_directories(root, IMAGES[:1], ["assets"])
        return root
    if data_format == "shards":
        with tarfile.open(root / "data.tar", "w") as archive:
            for index, file in enumerate(files):
                fields = json.dumps({name: values[index] for name, values in columns.items()}).encode()
                for suffix, content in (("png", file), ("json", fields)):
                    member = tarfile.TarInfo(f"{index:03}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        return root
    for name, file in zip(names, files, strict=True):
        (root / name).write_bytes(file)
    table = pd.DataFrame({"file_name": names, **columns}, dtype=object)
    if data_format.endswith("jsonl"):
        table.to_json(root / data_format, orient="records", lines=True)
    elif data_format.endswith("parquet"):
        pq.write_table(pa.table({"file_name": names, **columns}), root / data_format)
    else:
        table.to_csv(root / ("data.csv" if data_format == "csv" else data_format), index=False)
    return root / "data.csv" if data_format == "csv" else root


def test_every_format_gives_the_same_curve(tmp_path):
    labels = sorted(map(str, np.arange(24) % 12))  # in the order of their directories
    images = IMAGES // 32 + np.array([20 * int(label) for label in labels], np.uint8)[:, None, None, None]
    save_class_directories(tmp_path / "directories", images, labels)
    sources = [tmp_path / "directories", list(zip(images, labels, strict=True))]
    sources += [
        write_data(tmp_path / f"as-{index}", name, labels, images=images)
        for index, name in enumerate(FORMATS)
    ]

    def classify(batch):
        return -((batch.mean((1, 2, 3))[:, None] * 255 - 4 - 20 * torch.arange(12)) ** 2) / 100

    options = {"mean": 0, "std": 1, "split": "all", "classes": list(map(str, range(12)))}
    curves = [dalideg.sweep(classify, source, "noise", [20, 50], **options) for source in sources]
    assert curves[0]["top1"].iloc[0] == 1 > curves[0]["top1"].iloc[-1]
    for curve in curves[1:]:
        pd.testing.assert_frame_equal(curve, curves[0])


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("missing", [-1, None])
def test_split_columns_and_missing_labels_mean_the_same_in_every_format(tmp_path, data_format, missing):
    splits = ["train", "train", "dev", "Eval"]
    dataset = open_data(write_data(tmp_path / "whole", data_format, [0, 1, 1, missing], splits))
    assert {name: split.labels.tolist() for name, split in dataset.splits.items()} == {
        "train": [0, 1],
        "val": [1],
    }
    with pytest.raises(InputError, match="the label is empty or a missing value"):
        open_data(write_data(tmp_path / "partial", data_format, [0, 1, missing]))


@pytest.mark.parametrize("data_format", ["csv", "parquet", "shards"])
@pytest.mark.parametrize(
    "labels",
    [["cat", "cat dog", "dog"], ["a;b", "b;c", "d"], ["0 1", "1", "0"], ["cat,dog", "cat", "dog,bird"]],
)
def test_multi_label_data_is_refused(tmp_path, data_format, labels):
    with pytest.raises(InputError, match="multi-label"):
        open_data(write_data(tmp_path / "data", data_format, labels))


@pytest.mark.parametrize(
    "labels",
    [
        ["sea lion", "lion", "mountain lion", "tiger cat"],
        [
            "joker",
            *(
                f"{rank} of {suit}"
                for rank in ("ace", "two", "six", "ten")
                for suit in ("clubs", "hearts", "spades")
            ),
        ],
        ["mask", "no mask", "helmet", "no helmet"],
        ["maillot", "maillot, tank suit"],
        ["none", "mild", "severe"],
    ],
)
def test_compound_and_ambiguous_class_names_are_single_labels(tmp_path, labels):
    assert open_data(write_data(tmp_path / "data", "csv", labels)).classes == tuple(sorted(labels))


def test_parquet_cells_may_hold_only_a_path(tmp_path):
    paths = save_class_directories(tmp_path, IMAGES[:2], ["images"] * 2)
    cells = [
        {"bytes": None, "path": f"images/{paths[0].name}"},
        {"bytes": paths[1].read_bytes(), "path": None},
    ]
    pq.write_table(pa.table({"image": cells, "label": [0, 1]}), tmp_path / "data.parquet")
    split = open_data(tmp_path).split()
    assert [split.read(0), split.read(1)] == [path.read_bytes() for path in paths]


def test_class_names_survive_wrappers_and_tuples():
    class Named(list):
        classes = (("tench", "Tinca tinca"), ("goldfish",))

    items = Named(zip(IMAGES[:4], [0, 1, 0, 1], strict=True))
    assert open_data(Subset(ConcatDataset([items, items]), [0, 5])).classes == (
        "tench, Tinca tinca",
        "goldfish",
    )


@pytest.mark.parametrize(
    "make_target",
    [
        lambda index: index / 7,
        lambda index: index * 50_000,
        lambda index: index - 5,
        lambda index: torch.tensor(float(index % 2)),
        lambda index: np.bool_(index % 2),
        lambda index: np.array([index % 2, 1, 0, 1], np.float32),
        lambda index: {"age": index + 0.5, "group": index % 3},
    ],
)
def test_loader_passes_targets_through_as_a_dataloader_would(make_target):
    items = [(image, make_target(index)) for index, image in enumerate(IMAGES)]
    for batch in Loader(items, Augment(seed=0), 10, device="cpu").batches():
        expected = torch.utils.data.default_collate([make_target(int(index)) for index in batch.ids])
        torch.testing.assert_close(batch.targets, expected, check_dtype=False)


def test_loader_yields_every_element_of_a_longer_item():
    items = [(image, index % 2, index, f"name{index}") for index, image in enumerate(IMAGES)]
    _, labels, indices, names = next(iter(Loader(items, Augment(seed=0), 10, device="cpu")))
    assert torch.equal(labels, indices % 2) and names == [f"name{index}" for index in indices.tolist()]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda index: [1] * (index % 2 + 1), "one shape"),
        (lambda _: {"boxes": [[1, 1, 4, 4]]}, "may be boxes"),
    ],
)
def test_loader_refuses_targets_that_it_cannot_keep(target, message):
    with pytest.raises(InputError, match=message):
        Loader([(image, target(index)) for index, image in enumerate(IMAGES)])


def test_sweep_refuses_targets_that_are_not_classes():
    items = [(image, index / 7) for index, image in enumerate(IMAGES)]
    with pytest.raises(InputError, match="targets are not classes"):
        dalideg.sweep(lambda batch: batch.mean((2, 3)), items, "blur", [1], mean=0, std=1)


def test_augment_treats_a_list_as_a_batch():
    augment, ids = Augment("noise", seed=0), [7, 8, 9, 10]
    masks = [tv_tensors.Mask(torch.eye(8))] * 4
    batch = augment(
        {"image": list(map(Image.fromarray, IMAGES[:4])), "label": [2, 3, 4, 5], "mask": masks}, ids=ids
    )
    assert np.array_equal(batch["image"], augment(IMAGES[:4], ids=ids)) and batch["label"] == [2, 3, 4, 5]
    for image, sample, mask in zip(IMAGES, ids, batch["mask"], strict=False):
        assert torch.equal(mask, augment(image, masks[0], ids=[sample])[1])


@pytest.mark.parametrize(
    "boxes", [[[2, 2, 5, 5]], (2, 2, 5, 5), {"object": [{"bndbox": {"xmin": "2"}}]}, {"x1": 2}]
)
def test_augment_refuses_boxes_that_it_cannot_move(boxes):
    with pytest.raises(InputError, match="may be boxes"):
        Augment()(IMAGES[0], boxes)


def test_unseeded_augment_follows_torch_manual_seed():
    def draw_twice():
        torch.manual_seed(0)
        return [Augment("noise", "degraded")(IMAGES) for _ in range(2)]

    first, second = draw_twice()
    assert np.array_equal([first, second], draw_twice()) and not np.array_equal(first, second)


def test_narrow_16_bit_range_needs_an_intensity_window(tmp_path):
    values = (32768 + np.arange(1024)).reshape(32, 32).astype(np.uint16)
    values[0, 0] = 0  # padding must not hide the narrow range
    Image.fromarray(values).save(tmp_path / "scan.png")
    options = {"split": "all", "mean": 0, "std": 1, "device": "cpu"}
    with pytest.raises(InputError, match=r"5 gray levels.*--intensity_window"):
        list(Loader(tmp_path, **options))
    ((images, _),) = Loader(f"{tmp_path}::intensity_window=32768,33788", **options)
    expected = np.rint((values.clip(32768, 33788) - 32768) / 4)
    assert np.array_equal((images[0, 1] * 255).round(), expected)


@pytest.mark.parametrize("short_side", [0, 4])
def test_damaged_pack_is_refused(tmp_path, capsys, short_side):
    save_class_directories(tmp_path / "data", IMAGES, np.arange(24) % 2)
    assert (
        main("pack", "--data", tmp_path / "data", "--out", tmp_path / "pack", "--short_side", short_side) == 0
    )
    np.load(tmp_path / "pack" / "pixels.npy", mmap_mode="r+")[-1] ^= 1
    assert "do not match their checksum" in run_expecting_error(capsys, "doctor", "--data", tmp_path / "pack")


@pytest.mark.parametrize("new_size", [(12, 9), (90, 70)])
def test_file_replaced_by_one_of_equal_length_is_read_again(tmp_path, new_size):
    def write_jpeg(size):
        file = io.BytesIO()
        Image.linear_gradient("L").resize(size).save(file, "JPEG")
        (tmp_path / "0.jpg").write_bytes(file.getvalue().ljust(9000, b"\0"))

    def create_loader():
        options = {"cache_gb": 0, "crop": "resized", "image_size": 16, "mean": 0, "std": 1, "device": "cpu"}
        return Loader(tmp_path, Augment(seed=0), split="all", **options)

    write_jpeg((40, 30))
    loader = create_loader()
    list(loader)
    write_jpeg(new_size)
    loader.seek(0, 0)
    assert torch.equal(next(iter(loader))[0], next(iter(create_loader()))[0])


@pytest.mark.parametrize("data_format", ["csv", "parquet", "shards"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0", "1", "-100"], "not a class name or index"),
        (["0", "1", "None"], "a missing value"),
        (["0", "NA", "1"], "a missing value"),
        (["cat", "dog", "Cat"], "differ only in case"),
    ],
)
def test_placeholder_and_misspelled_labels_do_not_become_classes(tmp_path, data_format, labels, message):
    splits = ["train", "train", "test"] if "Cat" in labels else None
    with pytest.raises(InputError, match=message):
        open_data(write_data(tmp_path / "data", data_format, labels, splits))


def test_parquet_subset_column_with_an_unknown_split_is_rejected(tmp_path):
    columns = {"image": list(map(encode_png, IMAGES[:2])), "label": [0, 1], "subset": ["train", "holdout"]}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    with pytest.raises(InputError, match="the split must be"):
        open_data(tmp_path / "data.parquet")


def test_shards_reject_a_column_option(tmp_path):
    with pytest.raises(InputError, match="--label_column is for a table"):
        open_data(f"{write_data(tmp_path / 'data', 'shards', [0, 1])}::label_column=species")


def test_augment_degrades_every_image_of_nested_lists():
    augment = Augment("noise", "degraded", seed=0, flip=False, pad=0)
    clips = augment([list(IMAGES[:2]), list(IMAGES[2:4])], ids=range(4))
    assert np.array_equal(np.concatenate(clips), augment(IMAGES[:4], ids=range(4)))


def test_augment_selects_the_image_by_key_before_position():
    augment, annotation = Augment("noise", "degraded", seed=0, flip=False, pad=0), IMAGES[1]
    sample = augment({"annotation": annotation, "image": IMAGES[0]}, ids=[0])
    assert sample["annotation"] is annotation and np.array_equal(sample["image"], augment(IMAGES[0], ids=[0]))
