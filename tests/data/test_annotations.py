"""COCO, YOLO, mask and multi-label files: their variants, and their errors."""

import json
import shutil

import numpy as np
import pytest
import scenes
from PIL import Image

from dalideg import InputError
from dalideg.data.annotations.detection import find_box_splits
from dalideg.data.annotations.label_sets import open_label_sets, read_label_matrix
from dalideg.data.annotations.masks import find_masked_split, read_mask
from dalideg.data.decoder import BadFiles
from dalideg.tasks.detect.task import open_box_samples

IMAGES, OBJECTS = scenes.generate_scenes(4)


def read_objects(path, labels=None):
    """Return each image's objects in the format of `generate_scenes`."""
    (read,) = find_box_splits(path, labels).values()
    annotations = read()
    assert len(annotations.split.read(0))
    return [
        [
            (scenes.CLASSES.index(annotations.split.classes[entry["label"]]), *entry["box"].round(6))
            for entry in annotations.get_objects(sample, image.shape[:2])
        ]
        for sample, image in enumerate(IMAGES)
    ]


def update_entries(content, section, function):
    return content | {section: [entry | function(entry) for entry in content[section]]}


@pytest.mark.parametrize(
    "change",
    [
        lambda content: update_entries(
            content,
            "annotations",
            lambda entry: {"image_id": str(entry["image_id"]), "bbox": list(map(str, entry["bbox"]))},
        ),
        lambda content: update_entries(
            content, "annotations", lambda entry: {"id": 0, "iscrowd": False, "area": None}
        ),
        lambda content: update_entries(
            content, "images", lambda entry: {"file_name": f"C:\\data\\{entry['file_name']}"}
        ),
        lambda content: update_entries(
            content, "images", lambda entry: {"file_name": f"val2017/{entry['file_name']}", "width": None}
        ),
        lambda content: (
            content | {"images": content["images"][::-1], "categories": content["categories"][::-1]}
        ),
    ],
)
def test_coco_variants_give_the_same_objects(change, tmp_path):
    scenes.save_images(tmp_path / "val2017", IMAGES)
    (tmp_path / "result.JSON").write_text(json.dumps(change(scenes.build_coco(IMAGES, OBJECTS))), "utf-8-sig")
    assert read_objects(tmp_path) == read_objects(tmp_path / "result.JSON") == OBJECTS


def test_coco_images_are_found_in_the_official_layout_or_in_data(tmp_path):
    path = scenes.save_coco(tmp_path, IMAGES, OBJECTS)
    (path.parent / "captions_val2017.json").write_text(path.read_text())
    assert read_objects(tmp_path) == read_objects(path) == read_objects(tmp_path / "val2017", path) == OBJECTS


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"annotations\[1\] \(id 2\): bbox must be"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\] \(id 2\): bbox must be"),
        ("annotations", {"bbox": [100, 2, 3, 4]}, r"annotations\[1\].*outside its 64 x 32 image"),
        ("annotations", {"image_id": 99}, r"annotations\[1\].*image_id, 99, is not in images"),
        ("annotations", {"category_id": 1}, r"annotations\[1\].*category_id, 1, is not in categories"),
        ("annotations", {"iscrowd": 2}, r"annotations\[1\].*iscrowd must be 0 or 1"),
        ("images", {"id": 1}, r"images\[1\] \(id 1\): an earlier entry has the same id"),
        ("images", {"file_name": "000.png"}, "images 1 and 2 are both the file 000.png"),
        ("images", {"width": 128}, r"gives the size 128 x 40 for .*001.png, but it is 64 x 40"),
    ],
)
def test_bad_coco_entries_are_named(section, changes, message, tmp_path):
    path = scenes.save_coco(tmp_path, IMAGES, OBJECTS)
    content = json.loads(path.read_text())
    content[section][1] |= changes
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"instances_val2017.json.*{message}"):
        read_objects(path)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda box: [value / 64 for value in box], "in pixels"),
        (lambda box: [40, 20, 50, 30], "not two corners"),
    ],
)
def test_coco_boxes_in_another_convention_are_rejected(convert, message, tmp_path):
    path = scenes.save_coco(tmp_path, IMAGES, OBJECTS)
    path.write_text(
        json.dumps(
            update_entries(
                json.loads(path.read_text()), "annotations", lambda entry: {"bbox": convert(entry["bbox"])}
            )
        )
    )
    with pytest.raises(InputError, match=message):
        read_objects(path)


def convert_to_polygon(line):
    label, x, y, width, height = map(float, line.split())
    return " ".join(
        map(str, [int(label), x - width / 2, y, x, y - height / 2, x + width / 2, y + height / 2])
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda line: f"{line}\r\n",
        lambda line: line.replace(" ", "\t"),
        lambda line: line.replace(" ", ","),
        lambda line: line.replace(".", ","),
        lambda line: f"{line[0]}.0{line[1:]}",
        convert_to_polygon,
    ],
)
def test_yolo_variants_give_the_same_objects(change, tmp_path):
    for path in scenes.save_yolo(tmp_path, IMAGES, OBJECTS).rglob("*.txt"):
        path.write_text("\n".join(map(change, path.read_text().splitlines())), "utf-8-sig")
    assert read_objects(tmp_path) == OBJECTS


def test_yolo_layouts_give_the_same_objects(tmp_path):
    scenes.save_yolo(tmp_path, IMAGES, OBJECTS)
    images, labels = tmp_path / "images" / "val", tmp_path / "labels" / "val"
    assert read_objects(images) == read_objects(images, labels) == OBJECTS
    (tmp_path / "data.yaml").write_text(
        "path: /elsewhere\nval: ../images/val\nnames: {0: red, 1: green, 2: blue}"
    )
    assert read_objects(tmp_path / "data.yaml") == OBJECTS
    (tmp_path / "data.yaml").unlink()
    shutil.copytree(labels, tmp_path / "darknet")
    shutil.copytree(images, tmp_path / "darknet", dirs_exist_ok=True)
    (tmp_path / "darknet" / "classes.txt").write_text("red\ngreen\nblue\n\n")
    assert read_objects(tmp_path / "darknet") == OBJECTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 10 10 5 5", "fractions"),
        ("3 .5 .5 .1 .1", "not among the 3 class names"),
        ("0 .5 .5 .1 .1 .9", "got 6 values"),
        ("red .5 .5 .1 .1", "'red'"),
    ],
)
def test_bad_yolo_lines_are_named(line, message, tmp_path):
    (scenes.save_yolo(tmp_path, IMAGES, OBJECTS) / "labels" / "val" / "001.txt").write_text(f"\n{line}")
    with pytest.raises(InputError, match=f"001.txt, line 2: .*{message}"):
        read_objects(tmp_path)


def test_annotations_in_an_unknown_format_are_not_ignored(tmp_path):
    scenes.save_images(tmp_path, IMAGES)
    (tmp_path / "000.xml").write_text("<annotation/>")
    with pytest.raises(InputError, match=r"000.xml may have annotations"):
        open_box_samples(tmp_path, None, None, ignores_labels=False)
    assert open_box_samples(tmp_path, None, None, ignores_labels=True)[1] is None


MASKS = list(map(scenes.draw_mask, IMAGES, OBJECTS))


def save_masks(directory, name="{:03}.png", convert=lambda mask: mask):
    directory.mkdir(parents=True)
    for index, mask in enumerate(MASKS):
        convert(Image.fromarray(mask)).save(directory / name.format(index))


def add_palette(mask):
    mask.putpalette(np.arange(768, dtype=np.uint8)[::-1].tobytes())
    return mask


@pytest.mark.parametrize(
    ("image_directory", "mask_directory", "name", "convert"),
    [
        ("images", "masks", "{:03}.png", add_palette),
        ("val/images", "val/Masks", "{:03}_mask.png", lambda mask: mask.convert("RGB")),
        ("images/validation", "annotations/validation", "{:03}.tif", lambda mask: mask.convert("I")),
    ],
)
def test_mask_variants_give_the_same_values(image_directory, mask_directory, name, convert, tmp_path):
    scenes.save_images(tmp_path / image_directory, IMAGES)
    save_masks(tmp_path / mask_directory, name, convert)
    for paths in ((tmp_path, None), (tmp_path / image_directory, tmp_path / mask_directory)):
        split = find_masked_split(*paths, None, BadFiles("error"))
        assert all(np.array_equal(read_mask(split, sample), mask) for sample, mask in enumerate(MASKS))


@pytest.mark.parametrize(
    ("name", "convert", "message"),
    [
        ("{:03}.jpg", lambda mask: mask, "000.jpg is a JPEG file"),
        ("{:03}.png", lambda mask: add_palette(mask).convert("RGB"), "000.png has colors"),
        ("{}.png", lambda mask: mask, "no image in .* has a mask of the same name"),
    ],
)
def test_bad_masks_are_named(name, convert, message, tmp_path):
    scenes.save_images(tmp_path / "images", IMAGES)
    save_masks(tmp_path / "masks", name, convert)
    with pytest.raises(InputError, match=message):
        read_mask(find_masked_split(tmp_path, None, None, BadFiles("error")), 0)


def test_image_without_a_mask_is_an_error_unless_skipped(tmp_path):
    scenes.save_images(tmp_path / "images", IMAGES)
    save_masks(tmp_path / "masks")
    (tmp_path / "masks" / "002.png").unlink()
    with pytest.raises(InputError, match=r"002.png: it has no mask"):
        find_masked_split(tmp_path, None, None, BadFiles("error"))
    assert len(find_masked_split(tmp_path, None, None, BadFiles("skip"))) == 3


def read_table(tmp_path, text, name="labels.csv"):
    scenes.save_images(tmp_path / "images", IMAGES[:3])
    (tmp_path / name).write_text(text)
    split = open_label_sets(tmp_path / name).split()
    return [[split.classes[label] for label in np.flatnonzero(row)] for row in read_label_matrix(split)]


@pytest.mark.parametrize(
    "text",
    [
        "path,labels\nimages/000.png,cat|dog\nimages/001.png,\nimages/002.png,dog\n",
        "My export\n\nImage_Name;Tags\n002;dog\n000;dog cat\n\n001;\n",
        'path,labels\n000.png,"cat, dog"\n001.png,\n002.png,dog\n',
        "path,labels\n000.png,\"['cat', 'dog']\"\n001.png,[]\n002.png,['dog']\n",
        "path,label\n000.png,cat\n000.png,dog\n001.png,\n002.png,dog\n",
        "path,cat,dog\n000.png,1.0e+00,1\n001.png,0.0e+00,0\n002.png,0E+00,1\n",
        "path,cat,dog\n000.png,1,1.0\n001.png,0,0\n002.png,FALSE,TRUE\n",
        "path\tcat\tdog\tage\n000.png\t1\t1\t30\n001.png\t-1\t-1\t4\n002.png\t-1\t1\t1\n",
        '{"file_name": "000.png", "labels": ["cat", "dog"]}\n{"file_name": "001.png", "labels": []}\n'
        '{"file_name": "002.png", "labels": ["dog"]}',
    ],
)
def test_multi_label_table_variants_give_the_same_label_sets(text, tmp_path):
    name = "labels.jsonl" if text.startswith("{") else "labels.csv"
    assert read_table(tmp_path, text, name) == [["cat", "dog"], [], ["dog"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,cat,dog\n000.png,1,0\n001.png,0,-1\n002.png,0,1\n", "line 3: dog must be 0 or 1, not '-1'"),
        ("path,cat,dog\n000.png,1,0\n001.png,0,\n002.png,0,1\n", "line 3: dog must be 0 or 1, not ''"),
        ("path,labels\n000.png,cat|dog\n001.png,Cat\n", "line 3: labels 'cat' and 'Cat' differ only in case"),
        ("path,labels,split\n000.png,cat,train\n000.png,dog,test\n", "line 3: .*already in the train split"),
    ],
)
def test_bad_multi_label_rows_are_named(text, message, tmp_path):
    with pytest.raises(InputError, match=f"labels.csv, {message}"):
        read_table(tmp_path, text)


@pytest.mark.parametrize(
    "cells",
    [
        ("[1. 1.]", "[0. 0.]", "[0. 1.]"),
        ('"[True, True]"', '"[False, False]"', '"[False, True]"'),
    ],
)
def test_printed_multi_hot_vectors_give_class_indices(cells, tmp_path):
    text = "path,labels\n" + "".join(f"{index:03}.png,{cell}\n" for index, cell in enumerate(cells))
    assert read_table(tmp_path, text) == [["0", "1"], [], ["1"]]


def test_class_names_with_spaces_are_not_split_into_words(tmp_path):
    text = 'path,labels\n000.png,"[car, stop sign]"\n001.png,[stop sign]\n002.png,[]\n'
    assert read_table(tmp_path, text) == [["car", "stop sign"], ["stop sign"], []]
    with pytest.raises(InputError, match="line 3: 'stop sign' may be one class or several"):
        read_table(tmp_path, "path,labels\n000.png,car\n001.png,stop sign\n002.png,stop sign\n")


def test_repeated_row_does_not_change_the_label_separator(tmp_path):
    text = "path,labels\n000.png,cat dog\n000.png,cat dog\n001.png,\n002.png,dog\n"
    assert read_table(tmp_path, text) == [["cat", "dog"], [], ["dog"]]


def open_boxes(data, split_name=None):
    return open_box_samples(data, split_name, None, ignores_labels=False)[1]


def test_yolo_label_names_may_differ_in_case_or_keep_the_image_extension(tmp_path):
    scenes.save_yolo(tmp_path, IMAGES, OBJECTS)
    images, labels = tmp_path / "images" / "val", tmp_path / "labels" / "val"
    (labels / "000.txt").rename(labels / "000.png.txt")
    (labels / "003.txt").rename(labels / "img.txt")
    (images / "003.png").rename(images / "IMG.PNG")
    assert read_objects(tmp_path) == OBJECTS
    (tmp_path / "images").rename(tmp_path / "Images")
    (tmp_path / "labels").rename(tmp_path / "Labels")
    assert read_objects(tmp_path / "Images") == OBJECTS


def test_yolo_splits_that_are_absent_matter_only_if_selected(tmp_path):
    config = scenes.save_yolo(tmp_path, IMAGES, OBJECTS) / "data.yaml"
    config.write_text(config.read_text() + "train: images/train\ntest: ../test/images\n")
    assert open_boxes(config).split.name == "val"
    with pytest.raises(InputError, match="train: there is no file or directory"):
        open_boxes(config, "train")


def test_yolo_training_split_does_not_replace_a_val_split_without_labels(tmp_path):
    config = scenes.save_yolo(tmp_path, IMAGES, OBJECTS) / "data.yaml"
    scenes.save_images(tmp_path / "images" / "unlabeled", IMAGES)
    config.write_text("train: images/val\nval: images/unlabeled\nnames: [red, green, blue]")
    with pytest.raises(InputError, match="has no test or val split"):
        open_boxes(config)
    assert open_boxes(config, "train").split.name == "train"


@pytest.mark.parametrize("line", ["images\\val\\{:03}.png", "data/images/val/{:03}.png"])
def test_yolo_image_lists_from_another_machine_give_the_same_objects(line, tmp_path):
    scenes.save_yolo(tmp_path, IMAGES, OBJECTS)
    (tmp_path / "val.txt").write_text("\n".join(map(line.format, range(4))))
    (tmp_path / "data.yaml").write_text("val: val.txt\nnames: [red, green, blue]")
    assert read_objects(tmp_path) == OBJECTS


def test_images_outside_the_yolo_image_directory_are_not_scored_as_empty(tmp_path):
    scenes.save_yolo(tmp_path, IMAGES, OBJECTS)
    (tmp_path / "data.yaml").unlink()
    scenes.save_images(tmp_path / "previews" / "val", IMAGES)
    with pytest.raises(InputError, match=r"previews/val/000.png is outside"):
        open_boxes(tmp_path)


def test_directory_with_a_split_word_in_its_name_is_not_a_split(tmp_path):
    for name in ("beaker", "test_tube"):
        scenes.save_images(tmp_path / "boxes" / name, IMAGES[:1])
        (tmp_path / "boxes" / name / "000.txt").write_text("0 .5 .5 .1 .1")
        scenes.save_images(tmp_path / "pairs" / "images" / name, IMAGES)
        save_masks(tmp_path / "pairs" / "masks" / name)
    assert len(open_boxes(tmp_path / "boxes").split) == 2
    assert len(find_masked_split(tmp_path / "pairs", None, None, BadFiles("error"))) == 8


def test_images_in_no_split_are_not_scored_as_all_images(tmp_path):
    for name in ("extra", "val"):
        scenes.save_images(tmp_path / name, IMAGES[:1])
        (tmp_path / name / "000.txt").write_text("0 .5 .5 .1 .1")
    with pytest.raises(InputError, match="set split to val"):
        open_boxes(tmp_path, "all")


def test_coco_test_file_without_annotations_yields_to_val(tmp_path):
    path = scenes.save_coco(tmp_path, IMAGES, OBJECTS)
    scenes.save_images(tmp_path / "test2017", IMAGES)
    content = json.loads(path.read_text())
    del content["annotations"]
    path.with_name("instances_test2017.json").write_text(json.dumps(content))
    assert open_boxes(tmp_path).split.name == "val"
    assert "test" not in open_label_sets(tmp_path).splits


def test_dataset_boxes_may_be_absent_but_not_fractions():
    target = {"boxes": [[0, 0, 8, 8]], "labels": [1]}
    assert open_boxes([(IMAGES[0], {"image_id": 0}), (IMAGES[1], target)]).objects["sample"].tolist() == [1]
    with pytest.raises(InputError, match="in pixels"):
        open_boxes([(IMAGES[0], target | {"boxes": [[0, 0, 0.5, 0.5]]})])


@pytest.mark.parametrize(
    ("image_directory", "mask_directory"), [("", ""), ("val_images", "val_masks"), ("images", "Ground Truth")]
)
def test_masks_beside_the_images_are_paired(image_directory, mask_directory, tmp_path):
    save_masks(tmp_path / "data" / mask_directory, "{:03}_mask.png")
    scenes.save_images(tmp_path / "data" / image_directory, IMAGES)
    split = find_masked_split(tmp_path / "data", None, None, BadFiles("error"))
    assert all(np.array_equal(read_mask(split, sample), mask) for sample, mask in enumerate(MASKS))


def test_mask_that_is_only_in_the_alpha_channel_is_rejected(tmp_path):
    scenes.save_images(tmp_path / "images", IMAGES)
    save_masks(tmp_path / "masks", convert=lambda mask: Image.merge("LA", [mask.point([0] * 256), mask]))
    with pytest.raises(InputError, match=r"000.png varies only in its alpha channel"):
        read_mask(find_masked_split(tmp_path, None, None, BadFiles("error")), 0)
