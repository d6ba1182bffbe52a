"""Check decoding, resizing and optimizer steps on the selected device."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from dalideg.base.distributed import DistributedContext
from dalideg.base.precision import PRECISIONS, resolve_precision
from dalideg.commands.doctor.pixels import CheckResult, generate_sample_images
from dalideg.data.source import FileSource
from dalideg.data.split import Split
from dalideg.engines.pixels import to_device
from dalideg.loading.augment import Augment
from dalideg.loading.cache import ImageCache
from dalideg.loading.crop_config import ResizeCropConfig
from dalideg.loading.loader import Loader
from dalideg.loading.resize import Resizer
from dalideg.models.create import create_model
from dalideg.tasks import build_train_settings
from dalideg.tasks.classify.task import Classification
from dalideg.training.objective import Objective, StepInputs
from dalideg.training.trainer import Trainer


def _compute_mean_error(actual: object, expected: np.ndarray) -> float:
    return float(np.abs(torch.as_tensor(actual).cpu().numpy().astype(int) - expected).mean())


def check_decoding(device: torch.device) -> Iterator[CheckResult]:
    with TemporaryDirectory() as directory:
        for file_format, tolerance in (("jpeg", 2 if device.type == "cuda" else 0), ("png", 0)):
            path = Path(directory, f"image.{file_format}")
            Image.fromarray(generate_sample_images()[0]).save(path)
            images = ImageCache(Split.from_source("all", FileSource("", [str(path)])), device, cache_gb=0)
            # A JPEG is decoded on the host the first time, so it is read twice.
            _, batch = images.iterate_decoded([np.arange(1), np.arange(1)])
            error = _compute_mean_error(batch.images[0], np.asarray(Image.open(path)))
            yield CheckResult("decode", file_format, f"mean error {error:.2f}", error <= tolerance)


def check_resizing(device: torch.device) -> Iterator[CheckResult]:
    image = generate_sample_images()[0]
    resized = Resizer(ResizeCropConfig("resized", (24, 32)), device)(
        [to_device(image, device)], np.array([[0.0, 0, *image.shape[:2]]])
    )
    error = _compute_mean_error(
        resized[0], np.asarray(Image.fromarray(image).resize((32, 24), Image.Resampling.BILINEAR))
    )
    yield CheckResult("resize", "bilinear", f"mean error {error:.2f}", error == 0)


def check_training(device: torch.device) -> Iterator[CheckResult]:
    precision = resolve_precision("auto", device)
    settings = build_train_settings({"data": "digits", "model": "tiny-cnn"})
    images = generate_sample_images()
    loader = Loader(
        (images, np.arange(len(images)) % 2), Augment(), device=device, dtype=PRECISIONS[precision]
    )
    x, y = next(iter(loader))
    model = create_model("tiny-cnn", 2).to(device)
    task = Classification(settings)
    trainer = Trainer(
        model,
        Objective(task.metric, task.losses, task.scores),
        settings,
        DistributedContext(device),
        precision,
    )

    def compute_loss() -> float:
        with torch.no_grad():
            return torch.nn.functional.cross_entropy(model(x.float()), y).item()

    initial_loss = compute_loss()
    for _ in range(10):
        trainer.step(StepInputs(x, y, y), len(y), settings.optimizer.lr)
    final_loss = compute_loss()
    yield CheckResult(
        "train",
        f"precision {precision}",
        f"loss from {initial_loss:.2f} to {final_loss:.2f}",
        final_loss < initial_loss,
    )
