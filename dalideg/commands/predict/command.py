"""`dalideg predict`: classify image files with a run's model."""

import sys
from pathlib import Path
from typing import Any

from dalideg.base.errors import InputError
from dalideg.base.files import encode_csv, write_atomically
from dalideg.base.outputs import check_new_file
from dalideg.base.progress import track_progress
from dalideg.commands.apply_inputs import find_images, list_input_directories, load_inference_model
from dalideg.commands.predict.flags import PredictSettings
from dalideg.commands.stored_run import read_intensity_window
from dalideg.data.intensity_window import WindowedSource
from dalideg.data.source import FileSource
from dalideg.data.split import Split
from dalideg.loading.loader import Loader
from dalideg.models.metadata import get_metadata
from dalideg.models.output_kinds import compute_probabilities, convert_to_logits, detect_output_kind
from dalideg.models.placement import create_dummy_input
from dalideg.tasks.classify.task import Classification


def run(settings: PredictSettings) -> None:
    paths = list(find_images(settings.images))
    output_path = Path(settings.out).expanduser() if settings.out else None
    if output_path:
        check_new_file(output_path, list_input_directories(settings))
    split = Split.from_source("input", FileSource("", paths))
    if window := read_intensity_window(settings.run):
        split = Split.from_source("input", WindowedSource(split.source, window))
    rows: list[Any] = [("path", "rank", "class", "probability")]
    with (
        load_inference_model(Classification, settings, "restore") as (model, device),
        track_progress("Predicting", len(paths)) as advance,
    ):
        metadata = get_metadata(model)
        classes = metadata.label_names or ()
        dummy_input = create_dummy_input((3, *metadata.crop_config.size), device)
        kind = detect_output_kind(model, dummy_input, metadata.output_kind)
        lists_likely_classes = kind.is_multi_label and settings.top is None
        top = len(classes) if lists_likely_classes else settings.top or 1
        loader = Loader(
            None,
            batch_size=settings.batch_size,
            split=split,
            device=device,
            mean=metadata.mean,
            std=metadata.std,
            crop=metadata.crop_config,
            cache_gb=0,
            on_bad=settings.on_bad,
        )
        for batch in loader.batches():
            logits = convert_to_logits(model(batch.images), kind)
            probabilities = compute_probabilities(
                logits[:, -1:] if len(classes) == 1 else logits[:, : len(classes)], kind
            )
            if not probabilities.isfinite().all():
                raise InputError("the model's outputs are not finite, so no class can be predicted")
            ranked = probabilities.sort(dim=1, descending=True, stable=True)
            values = ranked.values[:, :top].tolist()
            labels = ranked.indices[:, :top].tolist()
            for index, sample_id in enumerate(batch.ids.tolist()):
                for rank, (label, value) in enumerate(zip(labels[index], values[index], strict=True), 1):
                    if lists_likely_classes and rank > 1 and value <= 0.5:
                        break
                    rows.append((paths[sample_id], rank, classes[label], round(value, 6)))
            advance(len(batch.ids))
    summary = f"{len(paths) - len(loader.bad_files):,} images at {metadata.crop_config.summary()}"
    if output_path:
        write_atomically(output_path, encode_csv(rows))
        print(f"Saved the classes of {summary} in {output_path}")
    else:
        sys.stdout.write(encode_csv(rows).decode())
        print(f"Classified {summary}", file=sys.stderr)
