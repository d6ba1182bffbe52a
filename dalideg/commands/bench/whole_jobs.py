"""Benchmarks of whole training epochs and whole sweeps, against the loops that users would write."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.base.flags import parse_flags
from dalideg.base.precision import PRECISIONS, autocast, resolve_precision
from dalideg.commands.bench.augmentation import BenchmarkContext, ResultRow
from dalideg.commands.bench.baselines import MEAN, STD, is_installed
from dalideg.commands.bench.end_to_end import build_loader, build_training_split
from dalideg.commands.bench.file_baselines import PillowDataset, build_data_loader_workload, select_stock_dali
from dalideg.commands.bench.flags import DEFAULT_MODEL
from dalideg.commands.bench.timing import Workload
from dalideg.data.split import Split
from dalideg.degradations import references
from dalideg.loading.augment import Augment
from dalideg.loading.crop_config import DEFAULT_IMAGE_SIZE
from dalideg.models.create import create_model
from dalideg.models.outputs import get_main_output
from dalideg.runs.settings import TrainSettings
from dalideg.tasks import build_train_settings
from dalideg.tasks.classify.task import Classification
from dalideg.tasks.sweep import sweep
from dalideg.training.objective import Objective
from dalideg.training.trainer import Trainer

TRAINING_BATCH_COUNTS = {"cpu": 2, "cuda": 64}
SWEEP_IMAGE_COUNTS = {"cpu": 4, "cuda": 1024}
SWEEP_QUALITIES = range(100, 0, -1)
MAX_SWEEP_REPEATS = 2
BASELINE_BATCH_SIZE = 128


def _list_models(bench: BenchmarkContext, *gpu_defaults: str) -> Sequence[str]:
    if bench.settings.model or bench.device.type == "cpu":
        return [bench.settings.model or DEFAULT_MODEL]
    return gpu_defaults


def _create_model(
    bench: BenchmarkContext, name: str, class_count: int | None, size: Any, **options: Any
) -> nn.Module:
    model: Any = create_model(name, class_count, image_size=size, **options)
    return model.to(bench.device, memory_format=torch.channels_last)


def _build_trainer_workload(
    bench: BenchmarkContext,
    model: nn.Module,
    settings: TrainSettings,
    split: Split,
    augment: Augment,
    **options: Any,
) -> tuple[Workload, Any]:
    """Return a workload of one epoch of `dalideg train`, and its loader."""
    precision = resolve_precision("auto", bench.device)
    loader = build_loader(bench, split, augment, dtype=PRECISIONS[precision], **options)
    task = Classification(settings)
    objective = Objective(task.metric, task.losses, task.scores)
    trainer = Trainer(model, objective, settings, DistributedContext(bench.device), precision)

    def run_epoch() -> int:
        sample_count = int(trainer.train_epoch(loader, lambda: None)["n"])
        trainer.end_epoch()
        return sample_count

    return run_epoch, loader


def _run_plain_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor) -> int:
    """Run an eager AMP step, which has no loss scaling and reads no value on the host."""
    optimizer.zero_grad()
    with autocast(images.device, resolve_precision("auto", images.device)):
        logits = get_main_output(model(images.contiguous(memory_format=torch.channels_last)))
        loss = nn.functional.cross_entropy(logits, images.new_zeros(len(images), dtype=torch.int64))
    loss.backward()
    optimizer.step()
    return len(images)


def _measure_speedups(
    bench: BenchmarkContext, model_name: str, workloads: dict[str, Workload], **columns: Any
) -> list[ResultRow]:
    """Time `workloads`, of which dalideg's is the first, so that each ratio is its speedup."""
    rows = bench.measure_rows(workloads, degradation="jpeg", **columns)
    return [row | {"contender": f"{model_name}, {row['contender']}"} for row in rows]


def benchmark_recipe(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time epochs of Endo's VGG16 recipe with augmentation, against an eager AMP loop on cached batches."""
    split, crop_config, batch_size = build_training_split(bench)
    recipe = parse_flags("train", TrainSettings, ["--config", "cifar10-jpeg", "--config", "vgg16"])
    settings = build_train_settings(*recipe, {"epochs": 10**6})
    torch.backends.cudnn.benchmark = True
    (name,) = _list_models(bench, settings.model.name)
    model, plain_model = (_create_model(bench, name, len(split.classes), crop_config.size) for _ in range(2))
    run_epoch, loader = _build_trainer_workload(
        bench,
        model,
        settings,
        split,
        Augment("jpeg", settings.degradation.method),
        batch_size=batch_size,
        crop=crop_config,
    )
    batches = [images.clone() for images, _ in loader]
    optimizer = torch.optim.RAdam(
        plain_model.parameters(),
        settings.optimizer.lr,
        weight_decay=settings.optimizer.weight_decay,
        decoupled_weight_decay=True,
    )
    run_step = partial(_run_plain_step, plain_model, optimizer)
    workloads = {"dalideg": run_epoch, "plain loop": lambda: sum(map(run_step, batches))}
    yield _measure_speedups(bench, name, workloads, size=crop_config.size[0], batch=batch_size)


def _measure_file_training(bench: BenchmarkContext, name: str, split: Split) -> list[ResultRow]:
    batch_size = bench.get_batch_size(DEFAULT_IMAGE_SIZE)
    settings = build_train_settings({"data": "bench", "optimizer": "sgd", "lr": 0.001, "epochs": 10**6})
    model, plain_model = (_create_model(bench, name, 1000, DEFAULT_IMAGE_SIZE) for _ in range(2))
    optimizer = torch.optim.SGD(plain_model.parameters(), 0.001, 0.9, weight_decay=5e-4, nesterov=True)
    options = {"batch_size": batch_size, "crop": "resized", "image_size": DEFAULT_IMAGE_SIZE}
    workloads = {
        "dalideg": _build_trainer_workload(
            bench, model, settings, split, Augment("jpeg", "degraded"), **options
        )[0]
    }
    run_step = partial(_run_plain_step, plain_model, optimizer)
    paths = [split.location(sample) for sample in range(len(split))]
    if is_installed("nvidia.dali") and all(map(os.path.isfile, paths)):
        workloads["stock DALI"], _ = select_stock_dali(bench, paths, batch_size, run_step)
    workloads["torchvision"] = build_data_loader_workload(
        bench, PillowDataset(split.read, len(split)), batch_size, run_step
    )
    return _measure_speedups(bench, name, workloads, size=DEFAULT_IMAGE_SIZE, batch=batch_size)


def benchmark_file_training(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time training epochs from JPEG files, against an eager AMP loop fed by stock DALI or torchvision."""
    split = bench.inputs.files
    if split.pixels is None:
        torch.backends.cudnn.benchmark = True
        file_count = TRAINING_BATCH_COUNTS[bench.device.type] * bench.get_batch_size(DEFAULT_IMAGE_SIZE)
        split = split.take("sample", np.arange(min(len(split), file_count)))
        split = replace(split, labels=np.zeros_like(split.labels))
        for name in _list_models(bench, "timm/resnet18", "timm/resnet50"):
            yield _measure_file_training(bench, name, split)


class _PillowSweepDataset(torch.utils.data.Dataset[Any]):
    """Every file clean and at each quality, as a loop over levels with a DataLoader reads it."""

    def __init__(self, files: Split, size: int) -> None:
        from torchvision import transforms

        self.files = files
        self.crop = transforms.Compose([transforms.Resize(int(size / 0.875)), transforms.CenterCrop(size)])

    def __len__(self) -> int:
        return len(self.files) * (1 + len(SWEEP_QUALITIES))

    def __getitem__(self, index: int) -> torch.Tensor:
        step, sample = divmod(index, len(self.files))
        pixels = np.array(self.crop(Image.open(io.BytesIO(bytes(self.files.read(sample)))).convert("RGB")))
        return torch.tensor(references.degrade("jpeg", pixels, SWEEP_QUALITIES[step - 1]) if step else pixels)


def _measure_full_sweep(bench: BenchmarkContext, name: str, split: Split, size: int) -> list[ResultRow]:
    model, weights = None, "pretrained"
    with suppress(InputError, OSError):  # the fraction of recomputed predictions depends on the weights
        model = _create_model(bench, name, None, size, pretrained=True)
    if model is None:
        model, weights = _create_model(bench, name, 1000, size), "random"
    model.eval()
    options = {
        "split": split.without_labels(),
        "mean": MEAN,
        "std": STD,
        "crop": "resized",
        "image_size": size,
    }
    agreements = []

    def run_sweep(**overrides: Any) -> int:
        table = sweep(model, None, "jpeg", SWEEP_QUALITIES, device=bench.device, **options, **overrides)
        agreements.append(table["agreement"])
        return int(table["n"].sum())

    @torch.no_grad()
    def predict_batch(images: torch.Tensor) -> int:
        with autocast(bench.device, resolve_precision("auto", bench.device)):
            return len(get_main_output(model(images)).argmax(1))

    workloads = {
        "dalideg": run_sweep,
        "32 bits, eager": lambda: run_sweep(precision=32, cuda_graph=False, batch_size=BASELINE_BATCH_SIZE),
        "Pillow and AMP": build_data_loader_workload(
            bench, _PillowSweepDataset(split, size), BASELINE_BATCH_SIZE, predict_batch
        ),
    }
    timer = replace(bench.timer, repeats=min(bench.timer.repeats, MAX_SWEEP_REPEATS), timeout=0)
    rows = _measure_speedups(
        replace(bench, timer=timer), name, workloads, size=size, batch=BASELINE_BATCH_SIZE
    )
    differing_count = int((np.ptp(agreements, axis=0) > 0).sum())
    rows[0]["note"] = f"{weights} weights; agreement differs from 32 bits at {differing_count} levels"
    return rows


def benchmark_full_sweep(bench: BenchmarkContext) -> Iterator[list[ResultRow]]:
    """Time a sweep of 100 JPEG qualities, against eager 32 bits and a DataLoader with Pillow and AMP."""
    files = bench.inputs.files
    if files.pixels is None:
        torch.backends.cudnn.benchmark = False
        split = files.take("sample", np.arange(min(len(files), SWEEP_IMAGE_COUNTS[bench.device.type])))
        for name in _list_models(bench, "timm/resnet50.a1_in1k", "timm/vit_base_patch16_224"):
            yield _measure_full_sweep(bench, name, split, max(bench.sizes))
