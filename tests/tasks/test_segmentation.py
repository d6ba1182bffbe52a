"""Segmentation: scores against TorchMetrics, mask values, and the command."""

import numpy as np
import pandas as pd
import pytest
import scenes
import torch
from command_line import SUPPORT_DIRECTORY, main
from torchmetrics.functional.classification import multiclass_jaccard_index

import dalideg
from dalideg.evaluation.bootstrap import sample_bootstrap_weights
from dalideg.runs.examples import read_example_images
from dalideg.runs.sweeps import read_sweep

FACTORY = f"{SUPPORT_DIRECTORY}/scenes.py:create_segmenter"
IMAGES, OBJECTS = scenes.generate_scenes(6)
MASKS = list(map(scenes.draw_mask, IMAGES, OBJECTS))
for mask in MASKS:
    mask[:, 20:23] = 255


def sweep_segmenter(masks, model=None, **options):
    data = list(zip(IMAGES, masks, strict=True))
    return dalideg.sweep(model or scenes.ColorSegmenter(), data, "blur", [2], task="segment", **options)


def predict_masks(level):
    images = [
        torch.from_numpy(image).permute(2, 0, 1)[None] / 255
        for image in dalideg.degrade(IMAGES, "blur", level)
    ]
    return [scenes.ColorSegmenter()(image).argmax(1) for image in images]


def compute_expected_miou(level, samples):
    predictions = predict_masks(level)
    pixels = [
        torch.cat([torch.as_tensor(masks[sample]).ravel() for sample in samples])
        for masks in (predictions, MASKS)
    ]
    return multiclass_jaccard_index(*pixels, num_classes=4, ignore_index=255).item()


def test_miou_and_its_bootstrap_equal_torchmetrics(tmp_path, device):
    scenes.save_images(tmp_path / "data" / "images", IMAGES)
    scenes.save_images(tmp_path / "data" / "masks", MASKS)
    flags = ["--degradation", "blur", "--levels", 2, "--report", "false", "--device", device]
    assert (
        main("eval", "--model", FACTORY, "--data", tmp_path / "data", "--out", tmp_path / "out", *flags) == 0
    )
    sweep = read_sweep(tmp_path / "out")
    assert sweep.curve["miou"].tolist() == pytest.approx([1, compute_expected_miou(2, range(6))])
    samples = np.repeat(np.arange(6), sample_bootstrap_weights(6)[:, 1].astype(int))
    assert sweep.per_image.bootstrap["blur", 2][1] == pytest.approx(compute_expected_miou(2, samples))
    assert set(pd.read_csv(tmp_path / "out" / "failures.csv")["lost_class"]) <= set(scenes.CLASSES)
    assert any(key.kind == "failure" for key in read_example_images(tmp_path / "out"))


def test_ignore_index_class_map_and_index_outputs_give_the_same_scores():
    expected = sweep_segmenter(MASKS)
    negative = [np.where(mask == 255, -100, mask.astype(int)) for mask in MASKS]
    pd.testing.assert_frame_equal(sweep_segmenter(negative, ignore_index=-100), expected)
    shifted = [mask + 1 for mask in MASKS]  # 255 wraps to 0
    pd.testing.assert_frame_equal(
        sweep_segmenter(shifted, class_map={0: "ignore", 1: 0, 2: 1, 3: 2, 4: 3}), expected
    )
    reducing = scenes.ColorSegmenter()
    reducing.pretrained_cfg = {"reduces_labels": True}
    pd.testing.assert_frame_equal(sweep_segmenter(shifted, reducing), expected)
    pd.testing.assert_frame_equal(
        sweep_segmenter(MASKS, lambda images: scenes.ColorSegmenter()(images).argmax(1)), expected
    )


@pytest.mark.parametrize("activation", [lambda logits: logits, torch.sigmoid])
def test_255_is_the_foreground_of_binary_masks(activation):
    masks = [np.uint8(255) * (image.max(2) > 127) for image in IMAGES]
    table = sweep_segmenter(masks, lambda images: activation(images.amax(1, keepdim=True) - 0.5))
    assert table["miou"].iloc[0] == 1 > table["miou"].iloc[1]


def test_small_logits_are_upsampled_to_the_mask():
    def segment_at_half_size(images):
        return torch.nn.functional.avg_pool2d(scenes.ColorSegmenter()(images), 2)

    def upsample(images):
        return torch.nn.functional.interpolate(segment_at_half_size(images), scale_factor=2, mode="bilinear")

    pd.testing.assert_frame_equal(
        sweep_segmenter(MASKS, segment_at_half_size), sweep_segmenter(MASKS, upsample)
    )


def test_without_masks_the_clean_predictions_are_the_reference():
    table = dalideg.sweep(scenes.ColorSegmenter(), IMAGES, "blur", [2], task="segment")
    pd.testing.assert_frame_equal(table, sweep_segmenter([mask.numpy() for mask in predict_masks(None)]))


@pytest.mark.parametrize(
    ("last_mask", "message"),
    [
        (MASKS[-1] * 0 + 9, "item 5 has the value 9, but the model has 4 classes"),
        (MASKS[-1][1:], "item 5 is 64 x 39, and its image is 64 x 40"),
    ],
)
def test_masks_that_do_not_fit_are_named(last_mask, message):
    with pytest.raises(dalideg.InputError, match=message):
        sweep_segmenter([*MASKS[:-1], last_mask])


def test_mask_values_that_are_shifted_from_the_outputs_are_rejected():
    def segment_with_unused_class(images):
        return torch.nn.functional.pad(scenes.ColorSegmenter()(images), (0, 0, 0, 0, 0, 1))

    shifted = [np.where(mask == 255, mask, mask + 1) for mask in MASKS]
    with pytest.raises(dalideg.InputError, match="where the data has '1', the model predicts 0"):
        sweep_segmenter(shifted, segment_with_unused_class)


def test_255_is_not_assumed_to_be_class_1_of_a_model_with_more_classes():
    with pytest.raises(dalideg.InputError, match="only the values 0 and 255"):
        sweep_segmenter([np.uint8(255) * (image.max(2) > 127) for image in IMAGES])


def test_masks_in_an_unknown_layout_are_not_scored_as_images(tmp_path):
    scenes.save_images(tmp_path / "JPEGImages", IMAGES)
    scenes.save_images(tmp_path / "SegmentationClass", MASKS)
    with pytest.raises(dalideg.InputError, match=r"SegmentationClass/000.png may be a mask"):
        dalideg.sweep(scenes.ColorSegmenter(), tmp_path, "blur", [2], task="segment")
