"""Export a degraded copy of a split, as PNG files with a manifest for each level."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.base.files import encode_bad_files_csv, encode_csv, encode_json, write_atomically
from dalideg.base.progress import track_progress
from dalideg.base.threads import parallel_map
from dalideg.commands.export.flags import ExportSettings
from dalideg.commands.stored_run import open_run
from dalideg.data.readers import open_data, resolve_data_name
from dalideg.data.split import Split
from dalideg.evaluation.plan import FGSM, plan_sweep
from dalideg.evaluation.samples import Samples, open_image_stream, sample_stratified_ids, select_run_samples
from dalideg.evaluation.settings import apply_run_defaults
from dalideg.kernels.rng import check_seed
from dalideg.loading.crop_config import ResizeCropConfig, resolve_loader_crop_config
from dalideg.loading.pipeline import BatchPipeline
from dalideg.models.sources.timm_models import get_architecture_metadata
from dalideg.runs.run_directory import read_weights
from dalideg.tasks import find_task
from dalideg.tasks.classify.base import ClassifierTask
from dalideg.tasks.multilabel.task import MultiLabel


def _resolve_crop_config(settings: ExportSettings, split: Split) -> ResizeCropConfig:
    if settings.samples.crop or not (settings.run or settings.model):
        return resolve_loader_crop_config(split, settings.samples.crop, settings.samples.image_size)
    metadata = (
        read_weights(settings.run, settings.checkpoint)[0]
        if settings.run
        else get_architecture_metadata(settings.model or "")
    )
    if not metadata.input_size:
        raise InputError(
            f"{settings.model} has no resize and crop metadata; pass --crop and --image_size instead"
        )
    return metadata.crop_config.with_image_size(settings.samples.image_size)


def _select_samples(settings: ExportSettings, data: str) -> Samples:
    open_dataset = partial(open_data, data_root=settings.samples.data_root)
    if settings.run:
        return select_run_samples(
            Path(settings.run).expanduser(), data, settings.samples, open_dataset, settings.checkpoint
        )
    dataset = open_dataset(data)
    return Samples(dataset.split(settings.samples.split), dataset.summary())


def _write_pngs(directory: Path, file_names: list[str], pixels: np.ndarray) -> None:
    parallel_map(
        lambda index: Image.fromarray(pixels[index]).save(directory / file_names[index], compress_level=1),
        len(file_names),
    )


def export_data(settings: ExportSettings, output_directory: Path) -> str:
    """Write one directory of images per sweep step under `output_directory`. Return a summary."""
    train_settings = open_run(settings.run, settings.plugin, settings.trust_code)
    task = find_task(train_settings.run.task if train_settings else None)
    if not issubclass(task, ClassifierTask) or issubclass(task, MultiLabel):
        raise InputError(
            "export data supports only classifier runs with one label per image; omit the run and pass --data"
        )
    settings = apply_run_defaults(settings, train_settings)
    seed = settings.samples.seed
    check_seed("seed", seed)
    plan = plan_sweep(settings.degradation.name or (), settings.degradation.levels)
    if FGSM.name in plan.scales:
        raise InputError("fgsm depends on the model, and cannot be exported")
    data = resolve_data_name(settings.data or (train_settings.data.name if train_settings else ""))
    samples, summary, _ = _select_samples(settings, data)
    print(summary)
    ids = sample_stratified_ids(samples, settings.samples.limit, seed)
    crop_config = _resolve_crop_config(settings, samples)
    image_cache = open_image_stream(samples, resolve_device(settings.device), settings.samples)
    pipeline = BatchPipeline(
        image_cache,
        crop_config,
        settings.degradation.engine,
        settings.degradation.degrade_at or "resized",
        plan.changes_size,
    )
    step_directories = [
        output_directory / (f"{step.name.replace('/', '-')}-{step.levels[0]:.7g}" if step.levels else "clean")
        for step in plan.steps
    ]
    for directory in step_directories:
        directory.mkdir()

    rows: list[Any] = [("path", "label", "split", "id", "source")]
    group_size = pipeline.get_batches_per_chunk(1)
    groups = np.split(ids, range(group_size, len(ids), group_size))
    with (
        closing(pipeline.iterate_resized(groups)) as batches,
        track_progress("Exporting", len(ids) * len(step_directories)) as advance,
    ):
        for batch in batches:
            file_names = [f"{sample_id:0{len(str(len(samples)))}}.png" for sample_id in batch.ids]
            if not file_names:
                continue
            for step, directory in zip(plan.steps, step_directories, strict=True):
                pixels = pipeline.render(batch, step.build_plan(batch.ids, seed), None)
                _write_pngs(directory, file_names, torch.as_tensor(pixels).cpu().numpy())
                advance(len(file_names))
            for file_name, sample_id in zip(file_names, batch.ids.tolist(), strict=True):
                source_key = (
                    samples.source.key(samples.rows[sample_id]) if samples.source.array is None else ""
                )
                rows.append(
                    (file_name, samples.classes[samples.labels[sample_id]], "test", sample_id, source_key)
                )
    samples.check_has_valid_images(len(rows) - 1)
    for directory in step_directories:
        write_atomically(directory / "manifest.csv", encode_csv(rows))
    if image_cache.bad_files:
        write_atomically(output_directory / "bad_files.csv", encode_bad_files_csv(image_cache.bad_files))
    export_metadata = {
        "data": Path(data).name,
        "degrade_at": settings.degradation.degrade_at,
        "engine": settings.degradation.engine,
        "seed": seed,
        "limit": settings.samples.limit,
        "split": samples.name,
        "device": pipeline.device.type,
    }
    write_atomically(
        output_directory / "export.json",
        encode_json(
            export_metadata | {key: value for key, value in vars(crop_config).items() if key != "processor"}
        ),
    )
    return f"{len(rows) - 1:,} images, clean and at {len(step_directories) - 1} levels,"
