"""Read a stored sweep: its curve, its grid, each image's result, and its metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from scipy.special import stdtrit

from dalideg.base.errors import InputError
from dalideg.base.files import encode_npz, read_arrays, read_json
from dalideg.degradations.level_range import LevelRange
from dalideg.degradations.registry import find_degradation
from dalideg.runs.migrations import migrate_sweep_metadata
from dalideg.runs.sweep_metadata import SweepMetadata

SWEEP_FILE = "sweep.json"
CURVE_FILE = "curve.csv"
GRID_FILE = "grid.csv"
INTERVALS_FILE = "intervals.csv"
PLOT_FILE = "curve.png"
IMAGE_RESULTS_FILE = "images.npz"
CROPS_FILE = "crops.npz"
CORRUPTIONS_FILE = "corruptions.csv"
CORRUPTION_SUMMARY_FILE = "corruptions.json"
FAILURES_FILE = "failures.csv"
FAILURE_ARRAYS_FILE = "failures.npz"
EXAMPLE_IMAGES_FILE = "pictures.npz"
SWEEP_BAD_FILES_CSV = "bad_files_in_sweep.csv"
REPORT_PAGE_FILE = "report.html"
REPORT_INDEX_FILE = "report.json"
CLEAN_KEY = ("", 0.0)  # the key of the clean images, among those of (degradation, level)


@dataclass(frozen=True)
class ImageResults:
    """The contents of images.npz: each image's main score, keyed by (degradation, level)."""

    ids: np.ndarray
    labels: np.ndarray
    classes: Sequence[str]
    values: Mapping[tuple[str, float], np.ndarray]
    # The predicted output, kept without labels so that `dalideg check` can compare it across models
    predictions: Mapping[tuple[str, float], np.ndarray] = field(default_factory=dict)
    # For a main score that is not a mean: its value on all images, and then on each bootstrap resample
    bootstrap: Mapping[tuple[str, float], np.ndarray] = field(default_factory=dict)

    def get_observations(self, key: tuple[str, float]) -> np.ndarray:
        """Return values whose mean is the main score, and whose standard error of the mean is the score's.

        They are each image's score, or else rescaled bootstrap scores. Sweeps of the same images have the
        same resamples, so in both cases they pair by index.
        """
        if not self.bootstrap:
            return self.values[key]
        score, resampled = self.bootstrap[key][0], self.bootstrap[key][1:]
        # Few images have fewer degrees of freedom than the resamples, which widens a 95% interval.
        widening = stdtrit(max(len(self.ids) - 1, 1), 0.975) / stdtrit(len(resampled) - 1, 0.975)
        return score + (resampled - resampled.mean()) * np.sqrt(len(resampled)) * widening

    @classmethod
    def read(cls, path: Path) -> "ImageResults":
        arrays = read_arrays(path, "ids", "labels", "classes", "degradation", "level", "values")
        keys = list(zip(arrays["degradation"].tolist(), arrays["level"].tolist(), strict=True))
        values = dict(zip(keys, arrays["values"], strict=True))
        predictions = dict(zip(keys, arrays.get("predictions", ()), strict=False))
        bootstrap = dict(zip(keys, arrays.get("bootstrap", ()), strict=False))
        return cls(
            arrays["ids"], arrays["labels"], arrays["classes"].tolist(), values, predictions, bootstrap
        )

    def encode_npz(self) -> bytes:
        names, levels = zip(*self.values, strict=True)
        is_complete = self.predictions.keys() == self.values.keys()
        return encode_npz(
            ids=self.ids,
            labels=self.labels,
            classes=np.array(self.classes, str),
            degradation=np.array(names),
            level=np.array(levels, float),
            values=np.array(list(self.values.values())),
            predictions=np.array([self.predictions[key] for key in self.values if is_complete], np.int32),
            bootstrap=np.array([self.bootstrap[key] for key in self.values if self.bootstrap]),
        )


@dataclass(frozen=True)
class Sweep:
    """A sweep as stored in `directory`."""

    directory: Path
    metadata: SweepMetadata
    curve: pd.DataFrame
    grid: pd.DataFrame | None

    @cached_property
    def scales(self) -> dict[str, LevelRange]:
        stored = self.metadata.scales
        return {
            name: LevelRange(**stored[name]) if name in stored else find_degradation(name)
            for name in self.curve["degradation"].unique()
        }

    @cached_property
    def per_image(self) -> ImageResults | None:
        return (
            ImageResults.read(self.directory / IMAGE_RESULTS_FILE)
            if (self.directory / IMAGE_RESULTS_FILE).exists()
            else None
        )


def get_main_metric(curve: pd.DataFrame) -> str:
    """Return the name of the first metric column, which follows the column `n`."""
    return str(curve.columns[list(curve).index("n") + 1])


def _read_rows(path: Path) -> pd.DataFrame:
    try:
        # Read as text, because pandas' default float parser may change the last digit.
        cells = pd.read_csv(path, dtype=object)
        rows = cells.astype({name: int if name in ("step", "n") else float for name in cells.columns[1:]})
        clean_rows = rows.drop_duplicates("degradation")
        if clean_rows["level"].notna().any() or rows[get_main_metric(rows)].isna().any() or rows.empty:
            raise ValueError("a clean row or a score is missing")
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return rows


def _check_no_rows_missing(sweep: Sweep) -> None:
    """Check the row counts in sweep.json. Without them, check the steps and images.npz for gaps."""
    row_counts = sweep.metadata.rows
    for name, rows in ((CURVE_FILE, sweep.curve), (GRID_FILE, sweep.grid)):
        has_missing_rows = (0 if rows is None else len(rows)) < row_counts.get(name, 0)
        if rows is not None:
            has_missing_rows |= not rows["step"].equals(rows.groupby("degradation").cumcount())
        if name == CURVE_FILE and not row_counts and sweep.per_image:
            curve_keys = set(zip(sweep.curve["degradation"], sweep.curve["level"], strict=True))
            has_missing_rows |= not sweep.per_image.values.keys() <= {CLEAN_KEY, *curve_keys}
        if has_missing_rows:
            raise InputError(
                f"{sweep.directory / name} has missing rows; delete it, and run dalideg eval again"
            )


def read_sweep(directory: Path) -> Sweep:
    if not (directory / SWEEP_FILE).is_file() or not (directory / CURVE_FILE).is_file():
        raise InputError(f"{directory} contains no sweep; run dalideg eval first")
    grid = _read_rows(directory / GRID_FILE) if (directory / GRID_FILE).exists() else None
    content = read_json(
        directory / SWEEP_FILE, "model", "data", "preprocessing", migrate=migrate_sweep_metadata
    )
    try:
        metadata = SweepMetadata.from_dict(content)
    except msgspec.ValidationError as error:
        raise InputError(f"{directory / SWEEP_FILE} is damaged: {error}") from error
    sweep = Sweep(directory, metadata, _read_rows(directory / CURVE_FILE), grid)
    _check_no_rows_missing(sweep)
    return sweep
