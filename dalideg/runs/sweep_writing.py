"""Write a sweep, merging its rows with stored ones that were measured with the same method."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from dalideg.base.errors import InputError
from dalideg.base.files import encode_dataframe_csv, encode_json, read_json
from dalideg.degradations.level_range import LevelRange
from dalideg.runs.intervals import compute_interval_means
from dalideg.runs.migrations import migrate_sweep_method
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweep_metadata import SweepMetadata
from dalideg.runs.sweeps import (
    CORRUPTION_SUMMARY_FILE,
    CORRUPTIONS_FILE,
    CROPS_FILE,
    CURVE_FILE,
    EXAMPLE_IMAGES_FILE,
    FAILURE_ARRAYS_FILE,
    FAILURES_FILE,
    GRID_FILE,
    IMAGE_RESULTS_FILE,
    INTERVALS_FILE,
    PLOT_FILE,
    REPORT_INDEX_FILE,
    REPORT_PAGE_FILE,
    SWEEP_BAD_FILES_CSV,
    SWEEP_FILE,
    ImageResults,
    Sweep,
    get_main_metric,
    read_sweep,
)


def read_compatible_sweep(
    directory: OutputDirectory, metadata: SweepMetadata, level_ranges: Mapping[str, LevelRange]
) -> Sweep | None:
    """Return the stored sweep to merge into, or None. Raise InputError if its method differs."""
    if directory.is_owned(SWEEP_FILE) and (directory / CURVE_FILE).exists():
        read_sweep(directory.path)  # report a corrupt file before a modified one
    directory.check_replaceable(
        SWEEP_FILE,
        CURVE_FILE,
        GRID_FILE,
        INTERVALS_FILE,
        PLOT_FILE,
        IMAGE_RESULTS_FILE,
        CROPS_FILE,
        SWEEP_BAD_FILES_CSV,
        CORRUPTIONS_FILE,
        CORRUPTION_SUMMARY_FILE,
        FAILURES_FILE,
        FAILURE_ARRAYS_FILE,
        EXAMPLE_IMAGES_FILE,
    )
    existing_files = [
        name for name in (CURVE_FILE, GRID_FILE, CROPS_FILE, CORRUPTIONS_FILE) if (directory / name).exists()
    ]
    if not existing_files:
        return None
    hint = f"choose another --out, or delete its {' and '.join(existing_files)} to start a new sweep"
    if CURVE_FILE not in existing_files or not (directory / SWEEP_FILE).exists():
        raise InputError(f"{directory.path} has a {existing_files[0]} of unknown origin; {hint}")
    stored = read_sweep(directory.path)
    new_method = metadata.get_method()
    stored_method = migrate_sweep_method(stored.metadata.get_method(), new_method)
    keys = list(new_method | stored_method)
    if not (metadata.features and stored.metadata.features):  # it only adds a column
        keys = [key for key in keys if key != "features"]
    is_limited = any("stratified_sample_of" in method["data"] for method in (stored_method, new_method))
    differences = [
        "data or --limit" if key == "data" and is_limited else key
        for key in keys
        if stored_method.get(key) != new_method.get(key)
    ]
    differences += [
        f"definition of {name}"
        for name, level_range in level_ranges.items()
        if stored.scales.get(name, level_range).digest != level_range.digest
    ]
    if differences:
        raise InputError(
            f"{directory.path} contains a sweep with another {' and '.join(differences)}; {hint}"
        )
    return stored


def _check_clean_scores_match(stored: Sweep, rows: pd.DataFrame) -> None:
    """Detect a change that no digest covers, such as in a library or in a file that the model reads."""
    common_metrics = [
        name for name in (get_main_metric(rows), "loss") if name in rows and name in stored.curve
    ]
    old, new = (table[table["degradation"] == rows["degradation"].iloc[0]] for table in (stored.curve, rows))
    tolerance = 0.01 + 1 / rows["n"].iloc[0]  # for another batch size or processor
    for name in common_metrics if len(old) else ():
        if not np.isclose(old[name].iloc[0], new[name].iloc[0], tolerance, tolerance, equal_nan=True):
            raise InputError(
                f"{stored.directory} contains a sweep with clean {name} {old[name].iloc[0]:.4g}, "
                f"but it is now {new[name].iloc[0]:.4g}, so the model has changed; choose another --out"
            )


def _merge_rows(
    stored: pd.DataFrame | None, new_rows: pd.DataFrame, level_ranges: Mapping[str, LevelRange]
) -> pd.DataFrame:
    """Merge rows by degradation and level. New values win, and columns that only `stored` has are kept."""
    keys = [name for name in ("degradation", "level", "level2") if name in new_rows]
    rows = pd.concat([stored, new_rows]).groupby(keys, sort=False, dropna=False, as_index=False).last()
    sorted_groups = []
    for name, degradation_rows in rows.groupby("degradation", sort=False):
        ordered = degradation_rows.sort_values(
            keys[1:], ascending=not level_ranges[str(name)].is_descending, na_position="first"
        )
        sorted_groups.append(ordered.assign(step=range(len(degradation_rows))))
    return pd.concat(sorted_groups, ignore_index=True)[list(dict.fromkeys([*new_rows, *rows]))]


def _encode_rows_csv(rows: pd.DataFrame) -> bytes:
    levels = {
        str(name): rows[name].map("{:.7g}".format, na_action="ignore") for name in rows.filter(like="level")
    }
    return encode_dataframe_csv(rows.assign(**levels))


def write_sweep(
    directory: OutputDirectory,
    metadata: SweepMetadata,
    rows: pd.DataFrame,
    per_image: ImageResults,
    level_ranges: Mapping[str, LevelRange],
) -> Sweep:
    """Merge `rows` into the sweep in `directory`, write its files, and return the merged sweep."""
    stored = read_compatible_sweep(directory, metadata, level_ranges)
    grid = stored.grid if stored else None
    if not stored:  # remove the remaining files of a sweep whose curve was deleted
        for name in (IMAGE_RESULTS_FILE, FAILURES_FILE, FAILURE_ARRAYS_FILE, EXAMPLE_IMAGES_FILE):
            directory.remove(name)
    if stored:
        _check_clean_scores_match(stored, rows)
        metadata = SweepMetadata.from_dict(stored.metadata.to_dict() | metadata.to_dict())
        level_ranges = {**stored.scales, **level_ranges}
        if stored.per_image and np.array_equal(stored.per_image.ids, per_image.ids):
            per_image = replace(
                per_image,
                values={**stored.per_image.values, **per_image.values},
                predictions={**stored.per_image.predictions, **per_image.predictions},
                bootstrap={**stored.per_image.bootstrap, **per_image.bootstrap},
            )
    if "level2" in rows:
        grid = _merge_rows(grid, rows, level_ranges)
        rows = rows[rows["step"] == 0].drop(columns="level2")
    curve = _merge_rows(stored.curve if stored else None, rows, level_ranges)

    # The row counts are updated last, so that a kill between two writes is not reported as missing rows.
    metadata = msgspec.structs.replace(
        metadata,
        scales={name: level_range.to_config() for name, level_range in level_ranges.items()},
        rows=metadata.rows or {CURVE_FILE: 0},
    )
    directory.write(SWEEP_FILE, encode_json(metadata.to_dict()))
    if per_image.values:
        directory.write(IMAGE_RESULTS_FILE, per_image.encode_npz())
    if grid is not None:
        directory.write(GRID_FILE, _encode_rows_csv(grid))
    directory.write(CURVE_FILE, _encode_rows_csv(curve))
    directory.write(INTERVALS_FILE, encode_dataframe_csv(compute_interval_means(curve, level_ranges)))
    metadata = msgspec.structs.replace(
        metadata, rows={CURVE_FILE: len(curve), GRID_FILE: 0 if grid is None else len(grid)}
    )
    directory.write(SWEEP_FILE, encode_json(metadata.to_dict()))
    return Sweep(directory.path, metadata, curve, grid)


def remove_report(directory: OutputDirectory) -> None:
    """Delete the page, plots and tables of a report that dalideg wrote there."""
    if directory.is_owned(REPORT_INDEX_FILE):
        for name in read_json(directory / REPORT_INDEX_FILE).get("files", []):
            if Path(name).parent.name in ("plots", "tables") and len(Path(name).parts) == 2:
                directory.remove(name)
    directory.remove(REPORT_PAGE_FILE)
    directory.remove(REPORT_INDEX_FILE)
