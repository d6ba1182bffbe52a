"""The data and commands behind tests/format-2. Run this file to store a release's artifacts:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/support/released_formats.py OUTPUT_DIRECTORY

It uses only documented interfaces, so that any release can run it.
"""

import hashlib
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import dalideg

ROOT_PLACEHOLDER = "/ROOT_DIRECTORY"
MANIFEST_FILE = ".dalideg-files"
MODEL_SOURCE = """\
import os
import signal

from torch import nn


def create(num_classes=3):
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(4, num_classes))

    def terminate_when_due(module, inputs):
        if module.training and str(int(model[1].num_batches_tracked)) == os.environ.get("TERMINATE_AT_STEP"):
            signal.raise_signal(signal.SIGTERM)

    model.register_forward_pre_hook(terminate_when_due)
    return model


def create_fixed():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    nn.init.eye_(model[2].weight)
    return model
"""
TRAINING = "--data images --batch_size 8 --device cpu --precision 32"
AUDIT = "--model model.py:create_fixed --mean 0.5,0.5,0.5 --std 0.2,0.2,0.2 --data images --split all"
# For each stored sweep, the command that adds a level to it
EXTENSION_COMMANDS = {
    "classifier": "eval classifier --levels 30",
    "audit": f"eval {AUDIT} --levels 30 --out audit",
    "hardened": "eval hardened --degradation noise --levels 30",
    "restorer": "eval restorer --levels 30",
}


def generate_image(index, height=24, width=32):
    """Return noise in which channel `index % 3` is brightest. Hashing makes it independent of NumPy's RNG."""
    noise = np.frombuffer(hashlib.shake_128(bytes([index])).digest(height * width * 3), np.uint8)
    return (noise.reshape(height, width, 3) // 8 + 80 + 60 * (np.arange(3) == index % 3)).astype(np.uint8)


def write_inputs(directory):
    """Write the datasets and the model file. BMP files have the same size with any version of Pillow."""
    (directory / "model.py").write_text(MODEL_SOURCE)
    for name, count in (("images", 60), ("pack-source", 9)):
        for index in range(count):
            path = directory / name / f"class{index % 3}" / f"{index:02}.bmp"
            path.parent.mkdir(parents=True, exist_ok=True)
            width = 24 if name == "images" else 24 + 2 * index
            Image.fromarray(generate_image(index, 24, width)).save(path)


def replace_root(directory, old_root, new_root):
    """Rewrite the absolute paths in stored text files, and those files' digests in the manifests."""
    digests = {}
    for path in (*directory.rglob("*.yaml"), *directory.rglob("*.json")):
        old_content = path.read_bytes()
        new_content = old_content.replace(str(old_root).encode(), str(new_root).encode())
        path.write_bytes(new_content)
        digests[hashlib.sha256(old_content).hexdigest()[:32]] = hashlib.sha256(new_content).hexdigest()[:32]
    for path in directory.rglob(MANIFEST_FILE):
        manifest = path.read_text()
        for old_digest, new_digest in digests.items():
            manifest = manifest.replace(old_digest, new_digest)
        path.write_text(manifest)


@torch.no_grad()
def compute_outputs(run_directory, checkpoint="last"):
    """Return the outputs of a run's model for three clean and three very noisy uint8 images."""
    images = np.stack([generate_image(100 + index, 12, 12) for index in range(6)])
    images[3:] *= 7  # wraps around
    model = dalideg.load_model(run_directory, checkpoint=checkpoint, trust_code=True)
    return model(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()


def load_pack(pack_directory):
    """Return the images and labels of a pack's training and test splits, as the loader yields them."""
    options = {"batch_size": 9, "device": "cpu", "image_size": 8, "mean": [0] * 3, "std": [1] * 3}
    batches = [
        next(iter(dalideg.Loader(pack_directory, split=name, **options))) for name in ("train", "test")
    ]
    images, labels = map(torch.cat, zip(*batches, strict=True))
    return (255 * images).round().byte().numpy(), labels.numpy()


def run_dalideg(arguments, expected_status=0, environment=()):
    command = ["env", *environment, sys.executable, "-m", "dalideg", *shlex.split(arguments)]
    assert subprocess.run(command).returncode == expected_status, arguments


def create_artifacts():
    """Train, sweep and pack in the working directory."""
    classifier = "--model fast-cnn --model_args.width 2 --lr 0.03 --epochs 4 --val_share 0.2"
    run_dalideg(f"train {TRAINING} {classifier} --out classifier")
    run_dalideg("eval classifier --levels 90,50,5")
    run_dalideg(f"eval {AUDIT} --levels 50,5 --pictures false --out audit")
    stopped = "--model model.py:create --lr 0.03 --epochs 3 --ema 0.9 --degradation jpeg,noise"
    run_dalideg(f"train {TRAINING} {stopped} --out stopped", 143, ["TERMINATE_AT_STEP=9"])
    hardening = "--model classifier --degradation noise=20..50 --optimizer sgd --momentum 0 --epochs 3"
    run_dalideg(f"harden {TRAINING} {hardening} --out hardened")
    run_dalideg("eval hardened --degradation noise --levels 50 --pictures false")
    restorer = "--model edsr-small --model_args.blocks 1 --model_args.width 2 --image_size 16 --patches 1"
    run_dalideg(f"train --task restore {TRAINING} {restorer} --degradation jpeg --epochs 2 --out restorer")
    run_dalideg("eval restorer --levels 10")
    run_dalideg("pack --data pack-source --short_side 12 --out pack")


def record_expected_results(output_directory):
    """Store what the release computes from its artifacts. This modifies those in the working directory."""
    output_directory.mkdir()
    run_dalideg("train --resume --out stopped")
    shutil.copy("stopped/log.csv", output_directory / "stopped-log.csv")
    for name, command in EXTENSION_COMMANDS.items():
        run_dalideg(f"{command} --report false")
        shutil.copy(f"{name}/curve.csv", output_directory / f"{name}-curve.csv")
    arrays = {name: compute_outputs(name) for name in ("classifier", "stopped", "hardened", "restorer")}
    arrays["classifier_best"] = compute_outputs("classifier", "best")
    arrays["pack_images"], arrays["pack_labels"] = load_pack("pack")
    np.savez_compressed(output_directory / "arrays.npz", **arrays)


def store_artifacts(output_directory):
    with tempfile.TemporaryDirectory() as root, chdir(root):
        write_inputs(Path(root))
        create_artifacts()
        regenerated = shutil.ignore_patterns(
            "*.png", "*.svg", "*.pdf", "report.*", "plots", "tables", ".lock"
        )
        for name in (*EXTENSION_COMMANDS, "stopped", "pack"):
            shutil.copytree(name, output_directory / name, ignore=regenerated)
        replace_root(output_directory, root, ROOT_PLACEHOLDER)
        record_expected_results(output_directory / "expected")


if __name__ == "__main__":
    store_artifacts(Path(sys.argv[1]).absolute())
