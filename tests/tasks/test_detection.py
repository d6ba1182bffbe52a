"""Detection: scores against pycocotools, the bootstrap, and the commands."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import scenes
import torch
from command_line import SUPPORT_DIRECTORY, main, run_expecting_error
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dalideg
from dalideg.data.annotations.boxes import build_object_table
from dalideg.degradations.corruptions import STANDARD_CORRUPTIONS
from dalideg.evaluation.bootstrap import sample_bootstrap_weights
from dalideg.report.performance import build_performance_tables
from dalideg.report.series import build_cohorts, read_runs
from dalideg.runs.corruption_performance import iterate_performance_tables
from dalideg.runs.examples import read_example_images
from dalideg.runs.sweeps import Sweep, read_sweep
from dalideg.tasks.detect import average_precision

FACTORY = f"{SUPPORT_DIRECTORY}/scenes.py:create_detector"
COLUMNS = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large"]
IMAGES, OBJECTS = scenes.generate_scenes(12)


def score_with_pycocotools(content, results):
    truth = COCO()
    truth.dataset = {"info": {}, **copy.deepcopy(content)}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return np.where(evaluation.stats[:6] < 0, np.nan, evaluation.stats[:6])


def generate_random_case(seed, image_count=8):
    """Return objects and detections on a coarse grid, so that IoUs and scores tie."""
    random = np.random.default_rng(seed)
    objects, detections = [], []
    for sample in range(image_count):
        boxes = 16.0 * random.integers([0, 0, 1, 1], [4, 4, 9, 9], (random.integers(7), 4))
        objects += [
            (sample, random.integers(3), random.random() < 0.2, box, box[2:].prod() * random.choice([1, 0.5]))
            for box in boxes
        ]
        candidates = np.vstack([boxes, [[0, 0, 32, 32]]])
        count = 330 if sample == 0 else random.integers(15)
        found = candidates[random.integers(len(candidates), size=count)] + 4 * random.integers(
            -1, 2, (count, 4)
        )
        detections.append(
            (
                found,
                random.integers(1, 20, count).astype(np.float32) / 32,
                random.integers(4 if sample else 3, size=count).astype(np.int32),
            )
        )
    return build_object_table(objects), detections


def score_case(objects, detections, weights):
    parts = []
    for sample, image_detections in enumerate(detections):
        parts.append(
            average_precision.match_detections(*image_detections, objects[objects["sample"] == sample])[0]
        )
        parts[-1]["sample"] = sample
    object_records = average_precision.build_object_records(objects)
    object_records["sample"] = objects["sample"]
    return average_precision.compute_mean_average_precisions(np.concatenate(parts), object_records, weights)


def score_case_with_pycocotools(objects, detections, samples):
    """Score a copy of each of `samples`, which may repeat."""
    annotations = [
        {
            "image_id": image_id,
            "category_id": label,
            "iscrowd": int(is_crowd),
            "bbox": list(box),
            "area": area,
        }
        for image_id, sample in enumerate(samples)
        for _, label, is_crowd, box, area in objects[objects["sample"] == sample].tolist()
    ]
    content = {
        "images": [{"id": index} for index in range(len(samples))],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
    }
    results = [
        {"image_id": image_id, "bbox": box.tolist(), "score": float(score), "category_id": int(label)}
        for image_id, sample in enumerate(samples)
        for box, score, label in zip(*detections[sample], strict=True)
    ]
    return score_with_pycocotools(content, results)


@pytest.mark.parametrize("seed", range(5))
def test_scores_equal_pycocotools_with_crowds_ties_and_over_100_detections(seed):
    objects, detections = generate_random_case(seed)
    scores = score_case(objects, detections, np.ones((8, 1), np.float32))
    expected = score_case_with_pycocotools(objects, detections, range(8))
    np.testing.assert_allclose(np.hstack([scores[name] for name in COLUMNS]), expected, atol=1e-12)


def test_bootstrap_scores_equal_pycocotools_on_the_resampled_images():
    objects, detections = generate_random_case(7)
    random = np.random.default_rng(0)
    detections = [(boxes, random.random(len(boxes), np.float32), labels) for boxes, _, labels in detections]
    weights = sample_bootstrap_weights(8)
    assert (weights.sum(0) == 8).all()
    scores = score_case(objects, detections, weights)["map"]
    for column in (0, 1, 200):
        samples = np.repeat(np.arange(8), weights[:, column].astype(int))
        assert scores[column] == pytest.approx(score_case_with_pycocotools(objects, detections, samples)[0])


@pytest.fixture(scope="module")
def coco_file(tmp_path_factory):
    return scenes.save_coco(tmp_path_factory.mktemp("coco"), IMAGES, OBJECTS)


def sweep_detector(data, model=None, degradation="blur", levels=(1, 2), **options):
    return dalideg.sweep(model or dalideg.create_model(FACTORY), data, degradation, levels, **options)


def compute_expected_scores(degradation, level):
    results = []
    for index, image in enumerate(dalideg.degrade(IMAGES, degradation, level, seed=0)):
        output = scenes.ColorDetector(labels=scenes.CATEGORY_IDS).detect(
            image.transpose(2, 0, 1) / np.float32(255)
        )
        scale = len(IMAGES[index]) / len(image)
        for box, score, label in zip(*(values.tolist() for values in output.values()), strict=True):
            bbox = (scale * np.array([*box[:2], box[2] - box[0], box[3] - box[1]])).tolist()
            results.append({"image_id": index + 1, "bbox": bbox, "score": score, "category_id": label})
    return score_with_pycocotools(scenes.build_coco(IMAGES, OBJECTS), results)


def test_sweep_equals_pycocotools_on_images_degraded_at_their_native_size(coco_file, device):
    table = sweep_detector(coco_file, degradation="noise", levels=[10, 40], device=device, batch_size=2)
    expected = [compute_expected_scores("noise", level) for level in (None, 10, 40)]
    np.testing.assert_allclose(table[COLUMNS], expected, atol=1e-12)
    assert table["map"].is_monotonic_decreasing and table["map"].iloc[-1] < 0.9


def test_boxes_from_a_downscaled_image_are_scaled_back(coco_file):
    table = sweep_detector(coco_file, degradation="downscale", levels=[2])
    np.testing.assert_allclose(table[COLUMNS].iloc[1], compute_expected_scores("downscale", 2), atol=1e-12)


def test_yolo_files_datasets_and_category_ids_give_the_same_scores(coco_file, tmp_path):
    expected = sweep_detector(coco_file)
    pd.testing.assert_frame_equal(sweep_detector(scenes.save_yolo(tmp_path, IMAGES, OBJECTS)), expected)
    nameless = scenes.ColorDetector(labels=scenes.CATEGORY_IDS)
    pd.testing.assert_frame_equal(sweep_detector(coco_file.parents[1], nameless, task="detect"), expected)
    rows = [np.reshape(entries, (-1, 5)) for entries in OBJECTS]
    targets = [
        {"boxes": np.hstack([row[:, 1:3], row[:, 1:3] + row[:, 3:]]), "labels": row[:, 0]} for row in rows
    ]
    pd.testing.assert_frame_equal(sweep_detector(list(zip(IMAGES, targets, strict=True))), expected)


def test_unknown_class_names_need_a_class_map(coco_file):
    with pytest.raises(dalideg.InputError, match=r"instances_val2017.json: .*'blue'.*set a class_map"):
        sweep_detector(coco_file, classes=["red", "green", "navy"])
    table = sweep_detector(
        coco_file, classes=["red", "green", "navy"], class_map={"red": 0, "green": "green", "blue": "navy"}
    )
    assert table["map"].iloc[0] == 1


def test_yolo_indices_are_not_matched_to_labels_that_begin_with_the_background(tmp_path):
    scenes.save_yolo(tmp_path, IMAGES[:1], OBJECTS[:1])
    detector = type("Detector", (scenes.ColorDetector,), {"__module__": "torchvision.models.detection.ssd"})(
        labels=(1, 2, 3)
    )
    with pytest.raises(dalideg.InputError, match="label 0 is usually the background"):
        sweep_detector(tmp_path, detector)
    classes = ["__background__", *scenes.CLASSES]
    assert sweep_detector(tmp_path, detector, classes=classes)["map"].iloc[0] == 1
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(dalideg.InputError, match="has no class names"):
        sweep_detector(tmp_path, detector, classes=classes)


def test_without_labels_the_clean_detections_are_the_reference(coco_file):
    table = sweep_detector(coco_file.parents[1] / "val2017")
    pd.testing.assert_frame_equal(table, sweep_detector(coco_file, ignore_labels=True))
    assert table["map"].iloc[0] == 1 > table["map"].iloc[-1]
    with pytest.raises(dalideg.InputError, match="lower min_score"):
        sweep_detector(coco_file, scenes.ColorDetector(2), task="detect", ignore_labels=True)


def test_interrupted_sweep_resumes_with_the_same_scores(coco_file, tmp_path):
    calls = []

    def detect_until_interrupted(_module, inputs):
        calls.extend(inputs[0])
        if len(calls) == 20:
            raise KeyboardInterrupt

    model = scenes.ColorDetector(labels=scenes.CATEGORY_IDS)
    options = {"task": "detect", "pictures": False, "batch_size": 1}
    with torch.nn.modules.module.register_module_forward_pre_hook(detect_until_interrupted):
        with pytest.raises(KeyboardInterrupt):
            sweep_detector(coco_file, model, out=tmp_path, **options)
        table = sweep_detector(coco_file, model, out=tmp_path, **options)
    assert len(calls) == 12 * 3 + 2
    pd.testing.assert_frame_equal(table, sweep_detector(coco_file))


def test_skipped_bad_image_is_left_out_with_its_boxes(tmp_path):
    path = scenes.save_coco(tmp_path, IMAGES, OBJECTS)
    (tmp_path / "val2017" / "000.png").write_bytes(b"damaged")
    table = sweep_detector(path, on_bad="skip")
    assert table["n"].iloc[0] == 11 and table["map"].iloc[0] == 1


@pytest.fixture(scope="module")
def audit(coco_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit")
    models = f"{FACTORY},{FACTORY.replace('create_', 'create_weak_')}"
    assert (
        main(
            "eval",
            "--model",
            models,
            "--data",
            coco_file,
            "--degradation",
            "blur",
            "--levels",
            3,
            "--out",
            out,
        )
        == 0
    )
    return out


def test_report_shows_lost_boxes_and_a_paired_difference(audit):
    strong, weak = sorted(audit.glob("*scenes*"))
    failures = pd.read_csv(strong / "failures.csv")
    assert len(failures) and set(failures["lost_class"]) <= set(scenes.CLASSES)
    assert any(key.kind == "failure" for key in read_example_images(strong))
    page = (audit / "report.html").read_text()
    assert f"{failures['lost_class'][0]} lost" in page and "Most frequently lost classes" in page
    difference = pd.read_csv(audit / "tables" / "blur-differences.csv").set_index("interval").loc["clean"]
    first, second = (read_sweep(directory).per_image.bootstrap["", 0] for directory in (strong, weak))
    assert difference["difference"] == pytest.approx(first[0] - second[0])
    half_width = 2.201 * np.std((first - second)[1:], ddof=1)  # Student's t for 12 images
    assert difference["high"] - difference["difference"] == pytest.approx(half_width, rel=1e-3)


def test_check_fails_a_weaker_detector_and_passes_the_same_one(audit):
    strong, weak = sorted(audit.glob("*scenes*"))
    assert main("check", weak, "--baseline", strong) == 1
    assert main("check", strong, "--baseline", strong) == 0
    assert main("check", strong, "--at", "clean", "--metric", "map_50", "--min", 0.99) == 0


def test_mpc_is_the_mean_over_the_15_corruptions_and_rpc_is_relative_to_clean(audit):
    values = np.random.default_rng(0).random((15, 5)) * 0.4
    rows = [
        (f"coco-c/{name}", step, step or np.nan, 12, score)
        for name, scores in zip(STANDARD_CORRUPTIONS, values, strict=True)
        for step, score in enumerate([0.4, *scores])
    ]
    curve = pd.DataFrame(rows, columns=["degradation", "step", "level", "n", "map"])
    (run,) = read_runs([str(min(audit.glob("*scenes*")))])
    sweep = Sweep(audit, run.sweep.metadata, curve, None)
    (table,) = iterate_performance_tables(sweep)
    assert (table.summary["mpc"], table.summary["rpc"]) == pytest.approx((values.mean(), values.mean() / 0.4))
    (report_table,) = build_performance_tables(*build_cohorts([type(run)(run.name, sweep, None)]))
    assert report_table.rows[-2] == ["mPC", f"{100 * values.mean():.1f}"]
    (partial_table,) = iterate_performance_tables(Sweep(audit, run.sweep.metadata, curve[:-1], None))
    assert partial_table.summary["mpc"] is None and "jpeg_compression" in partial_table.verdict


def test_changed_annotations_do_not_merge_with_a_stored_sweep(tmp_path):
    path = scenes.save_coco(tmp_path / "data", IMAGES[:3], OBJECTS[:3])
    sweep_detector(path, out=tmp_path / "out", pictures=False)
    content = json.loads(path.read_text())
    content["annotations"][0]["bbox"][2] += 1
    path.write_text(json.dumps(content))
    with pytest.raises(dalideg.InputError, match="another data"):
        sweep_detector(path, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "segment"], "is a model for task detect, not segment"),
        (["--degrade_at", "resized"], "omit degrade_at"),
        (["--image_size", 32], "image_size is for models that"),
        (["--degradation", "fgsm"], "fgsm is for classifiers"),
        (["--split", "train"], "has no train split"),
    ],
)
def test_inapplicable_flags_are_rejected(flags, message, coco_file, tmp_path, capsys):
    assert message in run_expecting_error(
        capsys, "eval", "--model", FACTORY, "--data", coco_file, "--out", tmp_path, *flags
    )


def test_training_a_detector_is_rejected(coco_file, tmp_path, capsys):
    assert "only for dalideg eval" in run_expecting_error(
        capsys, "train", "--task", "detect", "--data", coco_file, "--out", tmp_path
    )


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (torch.zeros(3), "must return a list with a dict"),
        ([{"boxes": torch.zeros(1, 4), "scores": torch.ones(1)}], "labels"),
        ([{"boxes": torch.full((1, 4), torch.nan), "scores": [1], "labels": [0]}], "not finite"),
    ],
)
def test_malformed_detector_outputs_are_rejected(output, message, coco_file):
    with pytest.raises(dalideg.InputError, match=message):
        sweep_detector(coco_file, lambda images: output, task="detect", batch_size=1)


def test_labels_that_are_not_the_category_ids_are_rejected(coco_file):
    with pytest.raises(dalideg.InputError, match="where the data has 'blue', the model predicts 2"):
        sweep_detector(coco_file, scenes.ColorDetector(), task="detect")
    class_map = {"red": 0, "green": 1, "blue": 2}
    assert (
        sweep_detector(coco_file, scenes.ColorDetector(), task="detect", class_map=class_map)["map"][0] == 1
    )


def test_yolo_indices_are_not_matched_to_a_class_named_background(tmp_path):
    (scenes.save_yolo(tmp_path, IMAGES[:1], OBJECTS[:1]) / "data.yaml").unlink()
    options = {"task": "detect", "classes": ["Background", *scenes.CLASSES]}
    detector = scenes.ColorDetector(labels=(1, 2, 3))
    with pytest.raises(dalideg.InputError, match="has no class names"):
        sweep_detector(tmp_path, detector, **options)
    assert sweep_detector(tmp_path, detector, class_map={0: 1, 1: 2, 2: 3}, **options)["map"][0] == 1


def test_voc_spellings_match_coco_class_names(tmp_path):
    config = scenes.save_yolo(tmp_path, IMAGES[:4], OBJECTS[:4]) / "data.yaml"
    config.write_text("val: images/val\nnames: [motorcycle, potted plant, tv]")
    detector = scenes.ColorDetector(labels=(2, 1, 0))
    table = sweep_detector(config, detector, task="detect", classes=["tvmonitor", "pottedplant", "motorbike"])
    assert table["map"][0] == 1


def test_yolo_val_split_of_training_images_is_rejected(tmp_path):
    config = scenes.save_yolo(tmp_path, IMAGES[:2], OBJECTS[:2]) / "data.yaml"
    config.write_text(config.read_text() + "train: images/val")
    with pytest.raises(dalideg.InputError, match="2 of the 2 images of the val split"):
        sweep_detector(config)
    assert sweep_detector(config, allow_overlap=True)["map"][0] == 1


def test_detections_as_fractions_of_the_image_are_rejected(coco_file):
    output = {"boxes": [[0.1, 0.1, 0.5, 0.5]], "scores": [0.9], "labels": [3]}
    with pytest.raises(dalideg.InputError, match="in pixels"):
        sweep_detector(coco_file, lambda images: [output] * len(images), task="detect")


def test_boxes_refer_to_the_image_after_its_exif_orientation(tmp_path):
    scenes.save_yolo(tmp_path, IMAGES[:1], OBJECTS[:1])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(IMAGES[0])).save(tmp_path / "images" / "val" / "000.png", exif=exif)
    assert sweep_detector(tmp_path)["map"][0] == 1
