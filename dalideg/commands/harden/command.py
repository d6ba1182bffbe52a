"""`dalideg harden`: train, then compare the original and the hardened model on held-out images."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dalideg.base.devices import resolve_device
from dalideg.base.distributed import DistributedContext
from dalideg.base.errors import InputError
from dalideg.base.settings import replace_settings, unflatten_settings
from dalideg.data.readers import open_data
from dalideg.degradations.mixtures import resolve_mixture
from dalideg.evaluation.plots import FRACTION_METRICS, get_metric_label
from dalideg.evaluation.samples import select_run_samples
from dalideg.evaluation.settings import SweepSettings
from dalideg.models.metadata import get_metadata
from dalideg.report.page import write_report
from dalideg.report.statistics import compute_paired_difference
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.run_directory import load_model, read_settings
from dalideg.runs.settings import TrainSettings
from dalideg.runs.sweeps import CLEAN_KEY, CURVE_FILE, EXAMPLE_IMAGES_FILE, Sweep, get_main_metric, read_sweep
from dalideg.tasks.sweep import sweep_models
from dalideg.tasks.train import run_training
from dalideg.training.trackers import list_tracker_names, log_results

COMPARISON_DIRECTORY = "hardening"
MAX_IMAGE_COUNT = 2000
LEVEL_COUNT = 4  # per degradation


class _OriginalModel(nn.Module):
    """The model inside a hardened run, with the run's preprocessing and classes but not its identity."""

    def __init__(self, hardened: Any) -> None:
        super().__init__()
        self.model = hardened.model
        self.pretrained_cfg = replace(get_metadata(hardened), run_directory=None, checkpoint=None).to_dict()

    def forward(self, images: torch.Tensor) -> Any:
        return self.model(images)


def run(requested: TrainSettings) -> None:
    run_directory = run_training(requested)
    if os.environ.get("RANK", "0") != "0":
        return
    output_directory = run_directory / COMPARISON_DIRECTORY
    if not (output_directory / "report.html").exists():
        _sweep_before_and_after(run_directory, requested, output_directory)
    sweep_directories = [str(output_directory / "before"), str(output_directory / "after")]
    for directory in () if requested.run.pictures else sweep_directories:
        OutputDirectory(directory).remove(EXAMPLE_IMAGES_FILE)
    write_report(
        sweep_directories,
        output_directory,
        "Before and after hardening",
        labels=["before", "after"],
        pictures=requested.run.pictures,
    )
    log_results(run_directory, list_tracker_names(requested), {}, output_directory)
    print(
        _summarize_comparison(read_sweep(output_directory / "before"), read_sweep(output_directory / "after"))
    )


def _sweep_before_and_after(run_directory: Path, requested: TrainSettings, output_directory: Path) -> None:
    run_settings = read_settings(run_directory)
    hardened: Any = load_model(run_directory, trust_code=requested.run.trust_code)
    data = run_settings.data
    options = {
        "limit": MAX_IMAGE_COUNT,
        "pictures": requested.run.pictures,
        "on_bad": data.on_bad,
        "degrade_at": run_settings.degradation.degrade_at,
        "allow_overlap": data.allow_overlap,
    }
    settings = unflatten_settings(
        SweepSettings, options | {"device": requested.run.device, "data_root": data.data_root}
    )
    split = select_run_samples(
        run_directory, data.name, settings.samples, lambda name: open_data(name, data.data_root)
    ).split
    original = _OriginalModel(hardened)
    ranks = DistributedContext(resolve_device(requested.run.device))
    for chain in resolve_mixture(run_settings.degradation.name).chains:
        grid = chain.scale.sort_by_severity(run_settings.degradation.levels)
        levels = sorted(
            {grid[-(-len(grid) * number // LEVEL_COUNT) - 1] for number in range(1, LEVEL_COUNT + 1)}
        )
        for name, model in (("before", original), ("after", hardened)):
            chain_settings = replace_settings(
                settings,
                split=split,
                degradation=[chain.spec_text],
                levels=levels,
                out=str(output_directory / name),
            )
            try:
                (result,) = sweep_models({name: model}, data.name, chain_settings, ranks, lambda _: None)
                validation_error = result.validation_error
            except InputError as error:
                validation_error = str(error)
            if validation_error and (not split.has_labels or (output_directory / name / CURVE_FILE).exists()):
                raise InputError(validation_error)
            if validation_error:
                print(f"Scoring by agreement, since the labels cannot be used: {validation_error}")
                split = split.without_labels()
                sweep_models(
                    {name: model},
                    data.name,
                    replace_settings(chain_settings, split=split),
                    ranks,
                    lambda _: None,
                )


def _summarize_comparison(before: Sweep, after: Sweep) -> str:
    old, new = before.per_image, after.per_image
    assert old and new
    metric = get_main_metric(after.curve)
    scale = 100 if metric in FRACTION_METRICS else 1

    def describe_change(keys: list[Any]) -> tuple[str, float, float]:
        """Return the change in the mean score over `keys` as text, and its 95% interval's bounds."""
        new_scores, old_scores = (
            np.mean([results.values[key] for key in keys], axis=0, dtype=float)[None]
            for results in (new, old)
        )
        mean, low, high = (scale * value for value in compute_paired_difference(new_scores, old_scores))
        interval = f"95% interval {low:+z.3g} to {high:+z.3g}"
        return (
            f"{scale * old_scores.mean():.4g} to {scale * new_scores.mean():.4g} ({mean:+z.3g}; {interval})",
            low,
            high,
        )

    degraded, degraded_lower_bound, _ = describe_change([key for key in new.values if key != CLEAN_KEY])
    clean, _, clean_upper_bound = describe_change([CLEAN_KEY])
    reference = "" if metric == "top1" else " with the original model's clean outputs"
    lines = [
        f"On {len(new.ids):,} held-out images, "
        f"{get_metric_label(metric)} went from {degraded} when degraded.",
        f"On clean ones, {get_metric_label(metric)}{reference} went from {clean}.",
    ]
    if clean_upper_bound < -0.01 * scale:
        lines.append("Warning: hardening has clearly changed the results on clean images.")
    if degraded_lower_bound <= 0:
        lines.append(
            "Nothing was gained that these images can show. Keep the model as it was, or use more images."
        )
    return "\n".join(lines)
