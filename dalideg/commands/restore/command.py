"""`dalideg restore`: apply a trained restorer to image files."""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import nn

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.base.progress import iterate_with_progress
from dalideg.base.threads import prefetch
from dalideg.commands.apply_inputs import find_images, list_input_directories, load_inference_model
from dalideg.commands.restore.flags import RestoreSettings
from dalideg.data.decoder import BadFiles
from dalideg.data.encoded_image import DecodeError
from dalideg.data.source import FileSource
from dalideg.evaluation.inference import inference_context
from dalideg.models.create import create_restorer
from dalideg.models.metadata import ModelMetadata, get_metadata
from dalideg.models.published import compute_weights_digest
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.run_directory import CONFIG_FILE, WEIGHTS_FILE
from dalideg.tasks.restore.images import read_image
from dalideg.tasks.restore.task import Restoration
from dalideg.tasks.restore.tiles import describe_restorer, restore_image, to_model_input


def _resolve_positionals(settings: RestoreSettings) -> RestoreSettings:
    """Treat the first positional argument as an image if there is a --model, and it is not a run."""
    images = settings.images or []
    is_run = any(
        os.path.exists(os.path.expanduser(f"{settings.run}/{name}")) for name in (CONFIG_FILE, WEIGHTS_FILE)
    )
    if settings.model and not is_run:
        return replace(settings, run="", images=[settings.run, *images])
    if not images:
        raise InputError("pass a run directory or --model, and then the images")
    if settings.weights or settings.scale:
        raise InputError("--weights and --scale apply only to --model without a run")
    return settings


@contextmanager
def _load_restorer(settings: RestoreSettings) -> Iterator[tuple[nn.Module, ModelMetadata, torch.device]]:
    if settings.run:
        with load_inference_model(Restoration, settings, "predict") as (model, device):
            yield model, get_metadata(model), device
        return
    model = create_restorer(settings.model or "", settings.weights, settings.scale)
    with inference_context([model], resolve_device(settings.device), "32") as inference:
        metadata = replace(get_metadata(model), **describe_restorer(model, inference.device))
        inference.set_up_model(model, tuple(metadata.input_size or ()))
        yield model, metadata, inference.device


def run(settings: RestoreSettings) -> None:
    """Restore the images that have no output yet. Report a bad file only after the others are written."""
    settings = _resolve_positionals(settings)
    names_by_path = find_images(settings.images or [])
    files = FileSource("", list(names_by_path))
    out = OutputDirectory(settings.out, list_input_directories(settings))
    names = _get_output_names(list(names_by_path.values()), out)
    bad_files = BadFiles("skip")
    with _load_restorer(settings) as (model, metadata, device), out.lock():
        model_tag = f"{compute_weights_digest(model)} {settings.tile}"
        pending = [
            index
            for index, name in enumerate(names)
            if not _is_up_to_date(out, name, files, index, model_tag)
        ]
        with closing(prefetch(_iterate_images(files, pending, metadata.raw_white, bad_files))) as images:
            for index, image in zip(iterate_with_progress(pending, "Restoring"), images, strict=True):
                if image is None:
                    continue
                result = restore_image(
                    model,
                    to_model_input(image, metadata.raw_white, device),
                    metadata.scale or 1,
                    settings.tile,
                )
                file = io.BytesIO()
                output = Image.fromarray(result[0].permute(1, 2, 0).cpu().numpy())
                output.save(
                    file, "PNG", compress_level=3, icc_profile=_read_rgb_profile(files.location(index))
                )
                out.write(names[index], file.getvalue(), _compute_origin_tag(files, index, model_tag))
    print(f"Saved {len(names) - len(bad_files):,} of {len(names):,} images in {out.path}")
    if bad_files and (settings.on_bad == "error" or len(bad_files) == len(names)):
        path, reason = next(iter(bad_files.items()))
        raise DecodeError(reason, path)


def _read_rgb_profile(path: str) -> bytes | None:
    """Return the file's ICC profile, unless it is for gray or CMYK values, which the output does not have."""
    with Image.open(path) as image:
        profile = image.info.get("icc_profile")
    return profile if profile and profile[16:20] == b"RGB " else None


def _get_output_names(names: list[str], out: OutputDirectory) -> list[str]:
    """Map `a.jpg` to `a.png`, or to `a.jpg.png` if two inputs have the same stem."""
    stems = [os.path.splitext(name)[0] for name in names]
    counts = Counter(stems)
    outputs = [f"{stem if counts[stem] == 1 else name}.png" for name, stem in zip(names, stems, strict=True)]
    name, count = Counter(outputs).most_common(1)[0]
    if count > 1:
        raise InputError(f"{out / name} would be written for two of the images; restore them separately")
    return outputs


def _compute_origin_tag(files: FileSource, index: int, model_tag: str) -> str:
    return hashlib.sha256(model_tag.encode() + files.read(index)).hexdigest()[:32]


def _is_up_to_date(out: OutputDirectory, name: str, files: FileSource, index: int, model_tag: str) -> bool:
    if not os.path.lexists(out / name):
        return False
    if out.get_origin_tag(name) != _compute_origin_tag(files, index, model_tag):
        raise InputError(f"{out / name} already exists; choose another --out")
    return True


def _iterate_images(
    files: FileSource, indices: list[int], raw_white: int | None, bad_files: BadFiles
) -> Generator[np.ndarray | None, None, None]:
    for index in indices:
        try:
            yield read_image(files, index, raw_white)
        except DecodeError as error:
            bad_files.record(str(error.path), error.reason)
            yield None
