"""The README's jobs at a small size, and the JPEG files that they read."""

import shutil
from pathlib import Path

import matplotlib.cbook
import numpy as np
from PIL import Image

MODELS = "timm/resnet18.a1_in1k,timm/resnet50.a1_in1k"
CLASS_COUNT = 4


def generate_photos(directory, count):
    """Save `count` distinct crops of matplotlib's sample photo as unlabeled JPEG files."""
    directory.mkdir(parents=True)
    random = np.random.default_rng(0)
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    for index in range(count):
        left, top, width, height = random.integers((0, 0, 280, 280), (100, 180, 412, 420)).tolist()
        photo.crop((left, top, left + width, top + height)).save(directory / f"{index}.jpg", quality=92)
    return directory


def copy_into_classes(photo_directory, output_directory, count):
    """Give up to `count` JPEG files arbitrary labels, so that a classifier can train on any photos."""
    paths = sorted(path for path in photo_directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"--data {photo_directory} has no JPEG files")
    for index, path in enumerate(paths[:count]):
        target = output_directory / f"class{index % CLASS_COUNT}" / f"{index}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    return output_directory


def list_readme_jobs(photos, classes, output_directory, models, image_count):
    """Return each job as a dict of names and dalideg arguments, which run in order."""
    audit, run, hardened, restorer = (Path(output_directory, name) for name in ("audit", "run", "hard", "x4"))
    first_model = models.split(",")[0]
    audit_flags = ["--model", models, "--data", photos, "--levels", "50,20,10", "--limit", image_count]
    training_flags = ["--data", classes, "--epochs", 2]
    restorer_flags = ["--degradation", "real-esrgan", "--model", "edsr-small", "--patches", 1]
    return [
        {
            "audit": ["eval", *audit_flags, "--out", audit],
            "check": ["check", audit, "--at", "jpeg=20", "--min", 0.01],
        },
        {
            "train": ["train", *training_flags, "--model", "timm/resnet18", "--cache_gb", 0, "--out", run],
            "eval": ["eval", run, "--levels", "50,10"],
        },
        {"harden": ["harden", "--model", first_model, "--data", classes, "--epochs", 1, "--out", hardened]},
        {
            "train a restorer": [
                "train",
                "--task",
                "restore",
                *training_flags,
                *restorer_flags,
                "--out",
                restorer,
            ],
            "restore": [
                "restore",
                restorer,
                Path(classes, "class0", "0.jpg"),
                "--out",
                restorer / "restored",
            ],
        },
    ]
