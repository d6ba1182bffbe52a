"""Example images for the report: one image at several levels, and the earliest failures."""

import base64
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd

from dalideg.evaluation.plots import format_level, remove_directories, replace_unprintable
from dalideg.report.markup import Table
from dalideg.report.series import Section, Series
from dalideg.runs.examples import ExampleKey, read_example_images, read_failures

MAX_CONFUSIONS = 5
MIN_CONFUSION_IMAGES = 3  # fewer show no pattern
MAX_NAME_LENGTH = 60


def encode_data_uri(content: bytes) -> str:
    image_format = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _format_class_name(text: object) -> str:
    """Return a class name without a leading synset id, shortened at a word boundary."""
    name = re.sub(r"^n\d{8} (?=\S)", "", replace_unprintable(str(text)))
    shortened = textwrap.shorten(name, MAX_NAME_LENGTH, placeholder="…")
    return shortened if shortened != "…" else f"{name[:MAX_NAME_LENGTH]}…"


def _read_series_failures(series: Series) -> pd.DataFrame | None:
    rows = read_failures(series.runs[0].sweep.directory)
    return None if rows is None else rows[rows["degradation"] == series.degradation]


def _describe_failure(row: Mapping[Any, Any]) -> tuple[str, str]:
    """Return what the model found in the clean image, and in the degraded one."""
    if "lost_class" in row:
        name = _format_class_name(row["lost_class"])
        return f"{name}, {row['clean_score']:.0%}", f"{name} lost"
    return (
        f"{_format_class_name(row['true_class'])}, {row['clean_probability']:.0%}",
        f"{_format_class_name(row['predicted_class'])}, {row['predicted_probability']:.0%}",
    )


def build_gallery(series: Series, section: Section) -> dict[str, Any]:
    """Return (caption, data URI) pairs: one per level in `strip`, and two per image in `failures`."""
    name = series.degradation
    files = read_example_images(series.runs[0].sweep.directory)
    strip = [
        ("clean" if key.level is None else format_level(section.scale, key.level), encode_data_uri(content))
        for key, content in files.items()
        if (key.degradation, key.kind) == (name, "strip")
    ]
    pairs = []
    rows = _read_series_failures(series)
    for row in [] if rows is None else rows.head(len(files)).to_dict("records"):
        keys = [ExampleKey(name, "failure", row["id"], level) for level in (None, row["level"])]
        if all(key in files for key in keys):
            clean_text, degraded_text = _describe_failure(row)
            captions = f"clean: {clean_text}", f"{format_level(section.scale, row['level'])}: {degraded_text}"
            captioned_images = [
                (caption, encode_data_uri(files[key])) for caption, key in zip(captions, keys, strict=True)
            ]
            pairs.append(
                {
                    "path": replace_unprintable(remove_directories(row["path"])) or f"image {row['id']}",
                    "sides": captioned_images,
                }
            )
    return {"label": series.label, "strip": strip, "failures": pairs}


def build_confusion_table(section: Section) -> Table | None:
    """Return the most frequent (true, predicted) pairs or lost classes, if there are failures."""
    counts = []
    for series in section.series:
        rows = _read_series_failures(series)
        if rows is not None and len(rows):
            columns = ["lost_class"] if "lost_class" in rows else ["true_class", "predicted_class"]
            pairs = rows.groupby(columns).size().sort_values(ascending=False, kind="stable")
            pairs = pairs[pairs >= MIN_CONFUSION_IMAGES]
            counts.append(pairs.head(MAX_CONFUSIONS).reset_index(name="images").assign(series=series.label))
    if not sum(map(len, counts)):
        return None
    frame = pd.concat(counts)[["series", *columns, "images"]]
    cells = [
        [label, *map(_format_class_name, names), str(count)]
        for label, *names, count in frame.to_numpy().tolist()
    ]
    if "lost_class" in columns:
        note = "The first class that each image loses, among those found when clean. See failures.csv."
        return Table("losses", "Most frequently lost classes", note, ["", "class", "images"], cells, frame)
    note = "Among images that are right when clean, at the mildest level that each fails. See failures.csv."
    return Table(
        "confusions", "Most frequent confusions", note, ["", "class", "predicted as", "images"], cells, frame
    )
