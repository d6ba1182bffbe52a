"""Run the manual's examples, and compare what they print with the output that the manual shows."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import main
from PIL import Image
from references import generate_color_classes, save_class_directories
from timm.data import ImageNetInfo
from torch import nn

from dalideg.data.readers import digits

DOCS = Path(__file__).parents[1] / "docs"
# Flags appended to the manual's commands to make them fast.
CLASSIFIER_FLAGS = {"train": "--model tiny-cnn --epochs 1 --image_size 16"}
RESTORER_FLAGS = {
    "train": "--model edsr-small --model_args.blocks 1 --model_args.width 4 --image_size 24 --patches 1 "
    "--epochs 1"
}


def read_section(page, heading):
    return re.split(r"\n##+ ", (DOCS / page).read_text().split(f"# {heading}\n")[1])[0]


def run_examples(text, **flags):
    """Save each block that begins with a file name, and run the others with each command's `flags`."""
    scope = {}
    blocks = re.findall(r"```(python|sh|yaml)\n(.*?)```", text, re.DOTALL)
    assert blocks
    for language, code in blocks:
        if match := re.match(r"# (\S+\.(py|yaml))\n", code):
            Path(match[1]).write_text(code)
        elif language == "python":
            exec(code, scope)
        else:
            for line in code.replace("\\\n", "").splitlines():
                command, *arguments = shlex.split(line, comments=True)[1:]
                assert main(command, *arguments, *flags.get(command, "").split()) == 0, line
    return scope


def get_shown_output(text):
    return next(code for language, code in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL) if not language)


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    return save_class_directories(tmp_path / "photos", *generate_color_classes(12, size=32))


@pytest.mark.parametrize("heading", ["A degradation", "A data source", "A model source", "A task"])
def test_each_extension_example_trains_a_model(heading, npz, tmp_path):
    shutil.copy(npz, tmp_path)
    run_examples(read_section("design.md", heading))
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 1


def test_label_table_examples_find_every_image_and_class(photos, capsys):
    shutil.copytree("photos", "val")
    rows = "".join(f"{path.stem},kind-{path.parent.name}\n" for path in photos)
    Path("val.csv").write_text(f"ImageId,Class\n{rows}")
    Path("survey.csv").write_text(f"photo,species\n{rows}")
    run_examples(read_section("data.md", "Tables of labels"))
    assert capsys.readouterr().out.count("all 12; 3 classes (kind-0, kind-1, kind-2)") == 2


def test_pack_contains_the_documented_files(photos):
    text = read_section("data.md", "Packs")
    run_examples(text, **CLASSIFIER_FLAGS)
    listed = re.findall(r"^\| `(\S+)` \|", text, re.MULTILINE)
    assert sorted(listed) == sorted(path.name for path in Path("photos.pack").iterdir())


@pytest.mark.parametrize("heading", ["Mixup, CutMix and other transforms", "Distillation"])
def test_training_examples_save_weights(heading, tmp_path, monkeypatch):
    images, labels = generate_color_classes(20)
    np.savez("cifar10.npz", train_x=images[:14], train_y=labels[:14], test_x=images[14:], test_y=labels[14:])
    monkeypatch.setenv("DALIDEG_DATA", str(tmp_path))
    run_examples(read_section("training.md", heading), **CLASSIFIER_FLAGS)
    assert list(Path().glob("runs/*/model.safetensors"))


def test_real_esrgan_example_stores_its_constants(photos):
    assert run_examples(read_section("restoration.md", "Real-ESRGAN"), **RESTORER_FLAGS)["small"].shape == (
        2,
        16,
        16,
        3,
    )
    assert "jpeg_range2" in Path("runs/mild/config.yaml").read_text()


def test_super_resolution_example_saves_weights(photos):
    save_class_directories(Path("Set5"), generate_color_classes(2, size=32, seed=1)[0], "aa")
    run_examples(read_section("restoration.md", "Super-resolution"), **RESTORER_FLAGS)
    assert list(Path().glob("runs/*/model.safetensors"))


def test_paired_directories_example_saves_weights(photos):
    shutil.copytree("photos", "sharp")
    save_class_directories(Path("blurry"), *generate_color_classes(12, size=16))
    run_examples(read_section("restoration.md", "Data"), **RESTORER_FLAGS)
    assert list(Path().glob("runs/*/model.safetensors"))


def test_api_examples_print_the_shown_output(photos, capsys):
    headings = ["Python API", "`degrade`", "`corrupt`", "`Augment`", "In your own DALI pipeline"]
    text = "".join(read_section("api.md", heading) for heading in headings)
    scope = run_examples(text)
    assert capsys.readouterr().out == get_shown_output(text)
    images, _ = scope["pipeline"]("photos", "cpu", batch_size=2, num_threads=1, device_id=None).run()
    assert images.shape() == [(224, 224, 3)] * 2


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("own-models-and-data.md", "Functions"),
        ("own-models-and-data.md", "Custom metrics"),
        ("own-models-and-data.md", "Datasets"),
        ("own-models-and-data.md", "As a transform"),
        ("corruptions.md", "In Python"),
    ],
)
def test_standalone_python_examples_run(page, heading):
    run_examples(read_section(page, heading))


def test_check_example_passes_an_identical_model(trained, capsys):
    for name in ("new", "released"):
        shutil.copytree(trained, Path("runs", name))
    assert main("eval", "runs/released", "--levels", "30,60,90", "--report", "false") == 0
    run_examples(read_section("reports.md", "A gate for CI"))
    output = capsys.readouterr().out
    assert "**Passed** all" in output and "FAIL" not in output


def read_introduction(page):
    """Return `page` up to the end of the first output that it shows."""
    text = (DOCS / page).read_text()
    return "".join(text.partition(f"```\n{get_shown_output(text)}```")[:2])


def assert_output_matches(actual, text, ignore_numbers=False):
    """Assert that `actual` contains the consecutive lines that `text` shows, where `...` matches anything.

    Set `ignore_numbers` where the manual's scores come from data, weights or hardware that tests lack.
    """

    def normalize(output):
        output = re.sub(r"[+-]?\b\d+([.,]\d+)*", "0", output) if ignore_numbers else output
        return "".join(" ".join(line.split()) + "\n" for line in output.splitlines())

    parts = normalize(get_shown_output(text)).replace("\n...\n", "\n...").split("...")
    pattern = ".*".join(map(re.escape, parts))
    assert re.search(f"^{pattern}", normalize(actual), re.DOTALL | re.MULTILINE), actual


@pytest.mark.parametrize("actual", ["top1 0.6\nSaved\n", "top3 0.5\nSaved\n", "top1 0.5\n"])
def test_output_comparison_rejects_changed_or_missing_lines(actual):
    text = "```\ntop1 0.5\n...\nSaved\n```"
    assert_output_matches("top1  0.5\nother\nSaved\n", text)
    with pytest.raises(AssertionError):
        assert_output_matches(actual, text)


def test_study_dry_run_prints_the_shown_output(capsys):
    text = read_introduction("studies.md")
    run_examples(text)
    assert_output_matches(capsys.readouterr().out, text)


def test_doctor_prints_the_shown_output(capsys):
    images = iter(generate_color_classes(500, size=32)[0])
    for split, count in (("train", 200), ("test", 50)):
        for name in ("cat", "dog"):
            Path("pets", split, name).mkdir(parents=True)
            for index in range(count):
                Image.fromarray(next(images)).save(f"pets/{split}/{name}/{index}.png")
    truncated = Path("pets/train/dog/7.png")
    truncated.write_bytes(truncated.read_bytes()[:200])
    text = read_introduction("data.md")
    assert "dalideg doctor --data pets\n" in text and main("doctor", "--data", "pets") == 2
    assert_output_matches("".join(capsys.readouterr()), text)


def test_pack_prints_the_shown_output(capsys):
    names = ["n01491361", "n01592084", "n01667114", "n01704323", "n01728572"]
    save_class_directories(Path("photos"), generate_color_classes(5)[0], names)
    assert main("pack", "--data", "photos", "--out", "photos.pack") == 0
    assert_output_matches(capsys.readouterr().out, read_section("data.md", "Packs"), ignore_numbers=True)


def test_train_and_eval_print_the_shown_lines(monkeypatch, capsys):
    monkeypatch.setattr(digits, "COUNTS", {"train": 40, "test": 10})
    monkeypatch.setattr(digits, "generate_digits", digits.generate_digits.__wrapped__)
    for page in ("training.md", "evaluation.md"):
        text = read_introduction(page)
        run_examples(text, train="--device cpu --precision 32")
        assert_output_matches(capsys.readouterr().out, text, ignore_numbers=True)


def test_restoration_prints_the_shown_table(photos, capsys):
    Image.open(photos[0]).save("photo.jpg")
    text = read_introduction("restoration.md")
    run_examples(text, **RESTORER_FLAGS)
    assert_output_matches(capsys.readouterr().out, text, ignore_numbers=True)
    assert [path.stem for path in Path("restored").glob("*.png")] == ["photo"]


@pytest.fixture
def offline_timm(monkeypatch):
    """Replace each pretrained timm model with a small random one."""

    def create_model(*_, **__):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 8, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1000)
        )
        model.pretrained_cfg = {"mean": [0] * 3, "std": [1] * 3, "input_size": [3, 32, 32], "crop_pct": 1}
        return model

    monkeypatch.setattr("timm.create_model", create_model)


def test_harden_prints_the_shown_lines(offline_timm, capsys):
    save_class_directories(Path("photos"), generate_color_classes(60, size=32)[0], [""] * 60)
    text = read_introduction("hardening.md")
    run_examples(text, harden="--image_size 32 --epochs 2 --allow_degraded")
    assert_output_matches(capsys.readouterr().out, text, ignore_numbers=True)


def test_imagenet_c_prints_the_shown_tables(offline_timm, capsys):
    save_class_directories(Path("photos"), generate_color_classes(1000)[0], ImageNetInfo().label_names())
    text = read_introduction("corruptions.md")
    # For speed, evaluate only the first model of the first command.
    text = re.sub(r",timm/resnet50\S*|dalideg eval runs/cifar.*\n|timm/resnet50\S*: error[^`]*", "", text)
    run_examples(text, eval="--limit 2 --report false")
    assert_output_matches(capsys.readouterr().out, text, ignore_numbers=True)
