"""Describe how a cohort was evaluated."""

from typing import Any

import pandas as pd

from dalideg.degradations.registry import changes_size
from dalideg.degradations.syntax import list_step_names
from dalideg.evaluation.plots import replace_unprintable
from dalideg.report.markup import Table
from dalideg.report.series import Cohort, build_labels, group_by
from dalideg.runs.sweep_metadata import SweepMetadata

_DEGRADE_AT_DESCRIPTIONS = {
    "resized": "after the resize and crop",
    "native": "at each image's native size, before any resize",
}


def _format_numbers(values: Any) -> str:
    return ", ".join(f"{value:.3g}" for value in values)


def _describe_preprocessing(preprocessing: dict[str, Any]) -> str:
    if "scale" in preprocessing:
        return f"whole images at scale {preprocessing['scale']}"
    size = (
        "native size"
        if "input_size" not in preprocessing
        else "{1} x {2} px".format(*preprocessing["input_size"])
    )
    if preprocessing.get("crop") == "resized":
        size += f", {preprocessing['interpolation']}, crop {preprocessing['crop_pct']:.3g}"
    return size + (
        f"; mean {_format_numbers(preprocessing['mean'])}; sd {_format_numbers(preprocessing['std'])}"
        if "mean" in preprocessing
        else ""
    )


def _describe_degrade_at(metadata: SweepMetadata) -> str:
    return (
        "as whole images"
        if "scale" in metadata.preprocessing
        else _DEGRADE_AT_DESCRIPTIONS.get(metadata.degrade_at or "", "at a size that was not recorded")
    )


def describe_method(cohort: Cohort) -> str:
    descriptions = dict.fromkeys(_describe_degrade_at(run.sweep.metadata) for run in cohort.runs)
    pack = cohort.runs[0].sweep.metadata.data.get("pack")
    resize_note = f", shrunk to {pack['short_side']} px" if pack and pack["short_side"] else ""
    names = [
        section.scale.name
        for section in cohort.sections
        if any(map(changes_size, list_step_names(section.scale.name)))
    ]
    if names and _DEGRADE_AT_DESCRIPTIONS["resized"] in descriptions:
        native = _DEGRADE_AT_DESCRIPTIONS["native"]
        if len(names) == len(cohort.sections):
            descriptions = {native: None}
        else:
            descriptions[f"for a chain that changes the size, {native}"] = None
    return f"Degraded {' or '.join(descriptions)}." + (
        f" The images came from a pack{resize_note}." if pack else ""
    )


def build_method_table(cohort: Cohort) -> Table:
    groups = group_by(cohort.runs, lambda run: run.settings)
    rows = []
    for label, runs in zip(build_labels(groups), groups, strict=True):
        metadata = runs[0].sweep.metadata
        values = [
            _describe_preprocessing(metadata.preprocessing),
            _describe_degrade_at(metadata),
            metadata.precision,
            metadata.model.device or metadata.device,
            metadata.engine,
            metadata.seed,
        ]
        rows.append([label, *("" if value is None else replace_unprintable(str(value)) for value in values)])
    header = ["", "preprocessing", "degraded", "precision", "device", "engine", "seed of noise"]
    note = (
        "A level that is applied before a resize is milder for the model than the same level after it. "
        "A chain that changes the image size always runs before the resize."
    )
    return Table(
        "method",
        "How the numbers were made",
        note,
        header,
        rows,
        pd.DataFrame(rows, columns=["series", *header[1:]]),
    )
