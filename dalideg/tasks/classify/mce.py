"""The table of errors by corruption and severity, and the mean corruption error (mCE)."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dalideg.degradations.corruptions import CORRUPTIONS, STANDARD_CORRUPTIONS
from dalideg.degradations.corruptions.constants import CIFAR_C, PROFILES
from dalideg.degradations.syntax import list_step_names
from dalideg.runs.run_directory import parse_stored_settings
from dalideg.runs.sweeps import SWEEP_FILE, Sweep

# AlexNet's mean errors on ImageNet-C, in the order of the 15, from Hendrycks and Dietterich (2019)
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
ALEXNET_CLEAN = 0.435
# Maps the last word of a corruption's name to a pattern of similar degradations
_SIMILAR_DEGRADATIONS = {
    "noise": "noise|salt-pepper|low-light",
    "blur": "blur|defocus",
    "compression": "jpeg|webp",
}


class ErrorTable(NamedTuple):
    errors: pd.DataFrame  # corruption, severity, n, error and trained_on
    summary: dict[str, Any]

    @property
    def wide_table(self) -> pd.DataFrame:
        """The errors with a row per corruption and a column per severity. * marks those seen in training."""
        marks = self.errors["trained_on"].map({True: " *"}).fillna("")
        marked = self.errors.assign(corruption=self.errors["corruption"] + marks)
        table = marked.pivot_table("error", "corruption", "severity", sort=False).rename_axis(columns=None)
        return table.assign(mean=table.mean(axis=1, skipna=False)).reset_index()

    @property
    def verdict(self) -> str:
        summary = self.summary
        if summary["mce"] is None:
            return f"No mCE, since these are missing: {'; '.join(summary['missing'])}"
        relative = (
            "" if summary.get("relative_mce") is None else f", relative mCE {summary['relative_mce']:.1f}"
        )
        text = f"mCE {summary['mce']:.1f}{relative} ({summary['mce_is']})"
        images = f"{text}, on {summary['images']:,} images"
        if summary["generated"]:
            return f"{images} corrupted here as {summary['profile']}, not the released files"
        if summary["images"] != summary["images_in_release"]:
            return f"{images} at each severity where the release has {summary['images_in_release']:,}"
        return text


def is_seen_in_training(corruption: str, degradation: str) -> bool:
    """Return whether `degradation` includes `corruption`, or a similar noise, blur or compression."""
    pattern = _SIMILAR_DEGRADATIONS.get(corruption.rpartition("_")[2])
    steps = [name.replace("-", "_") for name in list_step_names(degradation)]
    has_whole_profile = corruption in STANDARD_CORRUPTIONS and any(
        profile.replace("-", "_") in steps for profile in PROFILES
    )
    is_named = any(step.endswith(f"/{corruption}") for step in steps)
    return has_whole_profile or is_named or bool(pattern and re.search(pattern, degradation))


def build_error_table(
    rows: pd.DataFrame,
    experiment: Mapping[str, Any] | None,
    is_imagenet: bool,
    clean_error: float | None,
    **extra_summary: Any,
) -> ErrorTable:
    """Compute the errors and the mCE from `rows`, which has corruption, severity, n and top1.

    `experiment` has the model's training settings, if they are known.
    """
    errors = rows[["corruption", "severity", "n"]].assign(error=1 - rows["top1"], trained_on=None)
    if experiment:
        errors["trained_on"] = [
            is_seen_in_training(name, experiment.get("degradation", "")) for name in errors["corruption"]
        ]
    missing = _list_missing_results(errors)
    mce = relative_mce = None
    if not missing:
        mean_errors = errors.groupby("corruption")["error"].mean()[list(STANDARD_CORRUPTIONS)].to_numpy()
        reference_errors = np.array(
            [ALEXNET_ERRORS[name] if is_imagenet else 1 for name in STANDARD_CORRUPTIONS]
        )
        mce = 100 * float(np.mean(mean_errors / reference_errors))
        if clean_error is not None:
            relative_mce = 100 * float(
                np.mean((mean_errors - clean_error) / (reference_errors - ALEXNET_CLEAN * is_imagenet))
            )
    summary = {
        "mce": mce,
        "relative_mce": relative_mce,
        "mce_is": "relative to AlexNet" if is_imagenet else "a plain mean of errors",
        "clean_error": clean_error,
        "missing": missing,
        "images": int(errors["n"].max()),
    }
    return ErrorTable(errors, summary | extra_summary)


def _list_missing_results(errors: pd.DataFrame) -> list[str]:
    """Describe each standard corruption, severity or set of images that `errors` lacks."""
    missing = []
    max_image_count = errors["n"].max()
    for name in STANDARD_CORRUPTIONS:
        corruption_rows = errors[errors["corruption"] == name]
        missing_severities = [
            str(level) for level in range(1, 6) if level not in corruption_rows["severity"].tolist()
        ]
        if missing_severities:
            missing.append(
                name if corruption_rows.empty else f"{name} severity {', '.join(missing_severities)}"
            )
        elif (corruption_rows["n"] < max_image_count).any():
            missing.append(f"{(max_image_count - corruption_rows['n']).sum():,} images of {name}")
    return missing


def iterate_generated_tables(sweep: Sweep) -> Iterator[ErrorTable]:
    """Yield an error table for each corruption profile that appears in `sweep`."""
    curve = sweep.curve
    training = sweep.metadata.training
    for profile in PROFILES if "top1" in curve else ():
        names = curve["degradation"].str.removeprefix(f"{profile}/")
        rows = curve.assign(corruption=names)[
            names.isin(CORRUPTIONS) & (names != curve["degradation"]) & (curve["step"] > 0)
        ]
        if len(rows):
            yield build_error_table(
                rows.assign(severity=rows["level"].astype(int)),
                parse_stored_settings(training, sweep.directory / SWEEP_FILE).get_experiment_settings()
                if training
                else None,
                sweep.metadata.imagenet_classes and profile != CIFAR_C,
                1 - float(curve["top1"].iloc[0]),
                generated=True,
                profile=profile,
            )
