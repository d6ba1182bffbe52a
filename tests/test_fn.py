"""`dalideg.fn` inside a user's own pipeline, and the example pipelines."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from dali_graphs import assert_operators_have_backends
from nvidia.dali import fn, pipeline_def
from references import (
    BASIC_DEGRADATIONS,
    apply_pillow_jpeg,
    generate_color_classes,
    generate_images,
    save_class_directories,
)

import dalideg
from dalideg.cli import main

IMAGES = [generate_images(1, 17 + 3 * index, 40 - 2 * index, index)[0] for index in range(6)]
IDS = np.arange(6) + 100
EXAMPLES = Path(__file__).parents[1] / "pipelines"


def make_source(values):
    return fn.external_source(lambda: values)


def define_pipeline(graph, device, conditionals=False, device_id=None, **options):
    @pipeline_def(
        batch_size=8, num_threads=2, device_id=device_id, enable_conditionals=conditionals, **options
    )
    def pipeline():
        images = fn.external_source(lambda: IMAGES, layout="HWC" if conditionals else None)
        return graph(images.gpu() if device == "cuda" else images)

    return pipeline()


def run_pipeline(graph, device="cpu", conditionals=False, **options):
    (batch,) = define_pipeline(graph, device, conditionals, 0 if device == "cuda" else None, **options).run()
    return [np.array(image) for image in batch.as_cpu()]


def assert_images_equal(outputs, expected):
    for actual, reference in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, reference)


@pytest.mark.parametrize("conditionals", [False, True])
@pytest.mark.parametrize("name", BASIC_DEGRADATIONS)
def test_fn_augment_equals_augment_class(name, conditionals, device):
    epochs = np.array([3, 3, 3, 3, 4, 4])
    outputs = run_pipeline(
        lambda images: dalideg.fn.augment(
            images, name, ids=make_source(IDS), epoch=make_source(epochs), seed=7
        ),
        device,
        conditionals,
    )
    augment = dalideg.Augment(name, seed=7)
    assert_images_equal(outputs, [augment(IMAGES[i], ids=IDS[i], epoch=epochs[i]) for i in range(6)])


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("jpeg", np.arange(6) * 19 + 1),
        ("blur", np.arange(6, dtype=np.float32)),
        ("noise", np.arange(6) * 9.5),
        ("salt-pepper", np.arange(6) / 6),
    ],
)
def test_operators_accept_per_sample_levels(name, levels, device):
    operator = getattr(dalideg.fn, name.replace("-", "_"))
    is_random = name in ("noise", "salt-pepper")
    outputs = run_pipeline(
        lambda images: operator(
            images, make_source(levels), **({"ids": make_source(IDS)} if is_random else {})
        ),
        device,
    )
    expected = [
        dalideg.degrade(image, name, level, ids=sample)
        for image, level, sample in zip(IMAGES, levels, IDS, strict=True)
    ]
    assert_images_equal(outputs, expected)


def test_erase_and_cutblur_use_same_rectangular_box(device):
    erased = run_pipeline(lambda images: dalideg.fn.erase(images | np.uint8(1), ids=make_source(IDS)), device)
    pasted = run_pipeline(
        lambda images: dalideg.fn.cutblur(images, images ^ np.uint8(255), ids=make_source(IDS)), device
    )
    for image, black, both in zip(IMAGES, erased, pasted, strict=True):
        box = black == 0
        rows, columns = box.any((1, 2)).sum(), box.any((0, 2)).sum()
        assert box.sum() == rows * columns * 3 and len(image) // 8 <= rows <= len(image) * 0.75
        np.testing.assert_array_equal(both, np.where(box, 255 - image, image))


@pytest.mark.parametrize("condition", [[1, 0, 0, 1, 1, 0], [0] * 6, [1] * 6])
def test_operators_apply_only_to_samples_in_conditional_branch(condition):
    def graph(images):
        if make_source(np.array(condition)):
            images = dalideg.fn.noise(dalideg.fn.jpeg(images, 10), 0)
        return images

    expected = [
        apply_pillow_jpeg(image, 10) if taken else image
        for image, taken in zip(IMAGES, condition, strict=True)
    ]
    assert_images_equal(run_pipeline(graph, conditionals=True), expected)


def test_noise_without_ids_varies_per_call_and_follows_pipeline_seed():
    def graph(images):
        return dalideg.fn.noise(images, 30), dalideg.fn.noise(images, 30)

    def sample_outputs(seed):
        pipeline = define_pipeline(graph, "cpu", seed=seed)
        return [np.array(batch[0]).tobytes() for _ in range(2) for batch in pipeline.run()]

    assert sample_outputs(1) == sample_outputs(1) and len({*sample_outputs(1), *sample_outputs(2)}) == 8


def test_operators_reject_out_of_range_levels():
    with pytest.raises(ValueError, match="from 1 to 100"):
        run_pipeline(lambda images: dalideg.fn.jpeg(images, 0))
    with pytest.raises(Exception, match="from 0 to 20, not 100"):
        run_pipeline(lambda images: dalideg.fn.blur(images, make_source(IDS)))


@pytest.mark.parametrize("name", BASIC_DEGRADATIONS)
def test_operators_have_gpu_backends(name):
    def graph(images):
        return dalideg.fn.cutblur(
            dalideg.fn.augment(images, name), dalideg.fn.erase(dalideg.fn.degrade(images, name, 1))
        )

    assert_operators_have_backends(define_pipeline(graph, "cuda"))


def test_example_pipelines_yield_all_batches_and_match_sweep(tmp_path, capsys):
    for split in ("train", "test"):
        images, labels = generate_color_classes(70, seed=len(split))
        save_class_directories(tmp_path / "data" / split, images, [f"c{label}" for label in labels])
    runpy.run_path(str(EXAMPLES / "train_pipeline.py"))["main"](str(tmp_path / "data" / "train"), size=16)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["32", "32", "6"]

    run_directory = tmp_path / "run"
    flags = ["--model", "tiny-cnn", "--epochs", "2", "--batch_size", "8", "--out", str(run_directory)]
    assert main(["train", "--data", str(tmp_path / "data"), *flags]) == 0
    capsys.readouterr()
    runpy.run_path(str(EXAMPLES / "eval_pipeline.py"))["main"](
        str(run_directory), str(tmp_path / "data" / "test")
    )
    expected = dalideg.sweep(dalideg.load_model(run_directory), tmp_path / "data", "noise", [10, 25, 50])[
        "top1"
    ]
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == [
        f"{top1:.4f}" for top1 in expected
    ]
