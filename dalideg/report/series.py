"""Group sweeps. Only seeds of one experiment, evaluated identically on the same images, are averaged."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dalideg.base.errors import InputError
from dalideg.base.files import read_json
from dalideg.data.readers import list_data_directories
from dalideg.degradations.level_range import LevelRange
from dalideg.degradations.methods import METHODS, Method
from dalideg.degradations.syntax import REPLAY_UNIT, remove_replay_parents
from dalideg.evaluation.plots import remove_directories, replace_unprintable
from dalideg.runs.intervals import compute_mean_over_levels, find_complete_intervals, get_averaged_levels
from dalideg.runs.run_directory import CONFIG_FILE, STUDY_FILE, parse_stored_settings, read_settings
from dalideg.runs.settings import TrainSettings
from dalideg.runs.sweeps import CLEAN_KEY, SWEEP_FILE, Sweep, get_main_metric, read_sweep

MAX_CURVES_PER_PLOT = 10  # beyond this, each model gets a section
MAX_LEVEL_COLUMNS = 12
MAX_SETTING_LENGTH = 60
OFF_GRID = "off the grid"
Span = list[float | None]  # levels; None is the clean image


@dataclass(frozen=True)
class EvaluatedRun:
    """A sweep, with the training settings of its model if dalideg trained it."""

    name: str
    sweep: Sweep
    training: TrainSettings | None
    label: str | None = None  # from --labels or the study

    @property
    def data_directories(self) -> list[Path]:
        """Where its test and training images lie."""
        directories = list(map(Path, self.sweep.metadata.data_folders))
        if self.training:
            directories += list_data_directories(self.training.data.name, self.training.data.data_root)
        return directories

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return the settings that identify the experiment, which exclude the seed."""
        method = self.sweep.metadata.get_method()
        settings = (
            self.training.get_experiment_settings()
            if self.training
            else {"model": self.sweep.metadata.model.name}
        )
        settings.pop("seed", None)
        if self.label:
            settings["label"] = self.label
        elif not self.training:  # different weights may have the same name
            settings["weights"] = (self.sweep.metadata.model.code or self.sweep.metadata.model.weights)[:8]
        fingerprint = self.sweep.metadata.training_data
        if fingerprint and self.training:  # identify the data by content, since its path may differ
            settings |= {"data": os.path.basename(settings["data"]), "training images": fingerprint[:8]}
        eval_settings = {
            f"eval {key}": value
            for key, value in method.items()
            if key not in ("model", "data", "device", "features", "compile", "metric")
        }
        # The mean and std are determined by training, so they are not evaluation settings.
        crop_config = {
            key: value
            for key, value in eval_settings.pop("eval preprocessing").items()
            if key not in ("mean", "std")
        }
        return settings | eval_settings | {f"eval {key}": value for key, value in crop_config.items()}


@dataclass(frozen=True)
class Series:
    """The seeds of one experiment, under one degradation."""

    label: str
    runs: tuple[EvaluatedRun, ...]
    degradation: str

    @cached_property
    def curves(self) -> list[pd.DataFrame]:
        return [run.sweep.curve[run.sweep.curve["degradation"] == self.degradation] for run in self.runs]

    @property
    def levels(self) -> list[float]:
        return self.curves[0]["level"].iloc[1:].tolist()

    def has_metric(self, metric: str) -> bool:
        return all(metric in curve and curve[metric].notna().any() for curve in self.curves)

    def compute_seed_means(self, span: Span, metric: str) -> np.ndarray:
        """Return each seed's mean of `metric` over the levels in `span`."""
        return np.array([compute_mean_over_levels(curve, span, metric) for curve in self.curves])

    def compute_image_means(self, span: Span) -> np.ndarray | None:
        """Return (seeds, images) mean scores over `span`, or None if any were not stored."""
        keys = [CLEAN_KEY if level is None else (self.degradation, level) for level in span]
        means = []
        for run in self.runs:
            results = run.sweep.per_image
            if results is None or not all(key in results.values for key in keys):
                return None
            means.append(np.mean([results.get_observations(key) for key in keys], axis=0, dtype=float))
        return np.array(means)


@dataclass(frozen=True)
class Section:
    """Series that can be compared: on the same images, under one degradation."""

    title: str
    scale: LevelRange
    series: tuple[Series, ...]

    @property
    def metric(self) -> str:
        return get_main_metric(self.series[0].curves[0])

    @property
    def is_label_free(self) -> bool:
        """Whether each model is scored against its own predictions on the clean images."""
        return self.metric in ("agreement", "cosine") or self.series[0].runs[0].sweep.metadata.is_label_free

    @property
    def sign(self) -> int:
        """Return -1 if a lower score is better, and otherwise 1."""
        return -1 if self.series[0].runs[0].sweep.metadata.lower_is_better else 1

    @cached_property
    def spans(self) -> dict[str, Span]:
        """Return the levels of each table column: clean, mildest to worst, and then all common levels."""
        common_levels = [
            level for level in self.series[0].levels if all(level in series.levels for series in self.series)
        ]
        if self.scale.unit == REPLAY_UNIT and common_levels:
            return {"clean": [None], REPLAY_UNIT: list(common_levels)}
        intervals = find_complete_intervals(self.scale, common_levels, self.metric)
        spans = {"clean": intervals.pop("clean")}
        if not common_levels:
            return spans
        if "all" in intervals:
            off_grid_levels: Span = [level for level in common_levels if level not in self.scale.grid]
            totals = ({OFF_GRID: off_grid_levels} if off_grid_levels else {}) | {"all": intervals.pop("all")}
        else:
            totals = {"all swept": get_averaged_levels(common_levels, self.metric)}
            if len(common_levels) <= MAX_LEVEL_COLUMNS:
                intervals = {f"{level:g}": [level] for level in sorted(common_levels)}
            elif not intervals:
                common_scale = replace(_to_base_class(self.scale), grid=tuple(common_levels))
                intervals = {
                    f"{name} ({len(levels)} levels)": list(levels)
                    for name, levels in common_scale.intervals.items()
                }
        return spans | dict(list(intervals.items())[:: -1 if self.scale.is_descending else 1]) | totals

    @property
    def overall_column(self) -> str:
        return list(self.spans)[-1]

    @property
    def worst_column(self) -> str:
        """Return the name of the column with the most severe levels."""
        return [name for name in self.spans if name not in (OFF_GRID, "all", "all swept")][-1]

    def describe_column(self, column: str) -> str:
        """Return the name of a column of levels with its unit, as in "quality 1-20"."""
        return "the replay" if column == REPLAY_UNIT else f"{self.scale.unit} {column}"

    def rank_series(self, column: str) -> list[Series]:
        """Return the series from best to worst in `column`."""
        return sorted(
            self.series,
            key=lambda series: -self.sign * series.compute_seed_means(self.spans[column], self.metric).mean(),
        )


def _to_base_class(scale: LevelRange) -> LevelRange:
    return LevelRange(**scale.to_config())


@dataclass(frozen=True)
class Cohort:
    """Runs that were scored on the same images."""

    title: str
    runs: tuple[EvaluatedRun, ...]
    sections: tuple[Section, ...]


def read_runs(directories: Iterable[str], labels: Sequence[str] | None = None) -> list[EvaluatedRun]:
    """Read the sweep in each of `directories`, or else those in its subdirectories."""
    sweep_directories: list[Path] = []
    for directory in (Path(name).expanduser().resolve() for name in directories):
        children = (
            []
            if (directory / SWEEP_FILE).exists()
            else sorted(path.parent for path in directory.glob(f"*/{SWEEP_FILE}"))
        )
        sweep_directories += children or [directory]
    base = Path(os.path.commonpath([directory.parent for directory in sweep_directories]))
    runs = [
        _read_run(directory, replace_unprintable(str(directory.relative_to(base))))
        for directory in dict.fromkeys(sweep_directories)
    ]
    if labels and len(labels) != len(runs):
        raise InputError(
            f"labels has {len(labels)} values, but there are {len(runs)} runs: "
            + ", ".join(run.name for run in runs)
        )
    return [
        replace(run, label=label)
        for run, label in zip(runs, labels or map(_read_study_label, runs), strict=True)
    ]


def _read_study_label(run: EvaluatedRun) -> str | None:
    path = run.sweep.directory / STUDY_FILE
    return read_json(path).get("label") if path.is_file() else None


def _read_run(directory: Path, name: str) -> EvaluatedRun:
    sweep = read_sweep(directory)
    if sweep.metadata.training:
        return EvaluatedRun(
            name, sweep, parse_stored_settings(sweep.metadata.training, directory / SWEEP_FILE)
        )
    return EvaluatedRun(name, sweep, read_settings(directory) if (directory / CONFIG_FILE).exists() else None)


def _encode_key(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)


def group_by(items: Iterable[Any], key: Any) -> list[list[Any]]:
    """Group `items` by the JSON form of `key(item)`, in order of first appearance."""
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(_encode_key(key(item)), []).append(item)
    return list(groups.values())


def _group_seeds(runs: Sequence[EvaluatedRun], name: str) -> list[list[EvaluatedRun]]:
    """Group the seeds of each experiment. A repeated seed is not independent, so it starts a new group."""
    seen: Counter[str] = Counter()

    def get_series_key(run: EvaluatedRun) -> Any:
        levels = run.sweep.curve.loc[run.sweep.curve["degradation"] == name, "level"].tolist()
        metadata = run.sweep.metadata
        experiment = _encode_key(
            [run.settings, levels, metadata.device, metadata.features, metadata.preprocessing]
        )
        seed = _encode_key([experiment, run.training and run.training.run.seed])
        seen[seed] += 1
        return experiment, seen[seed]

    return group_by(runs, get_series_key)


def _format_method(method: Method) -> str:
    """Return the closest preset's name (or the box types), followed by the fields that differ from it."""
    presets = {name: preset for name, preset in METHODS.items() if preset.canonicalize() == method}
    boxes = method.clean_box, method.degraded_box
    if not presets and "none" not in boxes:
        presets = {
            name: preset
            for name, preset in METHODS.items()
            if (preset.clean_box, preset.degraded_box) == boxes and preset.share_degraded
        }
    if not presets and method.share_degraded == 0:
        presets = {f"clean + {method.clean_box}": Method(0.0, *boxes)}
    name, base = next(iter(presets.items()), (f"boxes {boxes[0]}/{boxes[1]}", Method(0.5, *boxes)))
    changes = (
        _format_setting(key, value) for key, value in vars(method).items() if value != getattr(base, key)
    )
    return ", ".join([name, *changes])


def _format_setting(name: str, value: Any) -> str:
    if isinstance(value, Method):
        return _format_method(value)
    if name == "model" and value:
        return (
            value.partition("/")[2]
            if value.startswith(("timm/", "hf/"))
            else " ".join(map(os.path.basename, remove_directories(value).split(" ")))
        )
    if name == "degradation" and value:
        value = remove_replay_parents(value)
    if isinstance(value, bool):
        return name if value else f"no {name}"
    if isinstance(value, Mapping):
        return ", ".join(_format_setting(*item) for item in value.items())
    text = (
        f"{value:g}"
        if isinstance(value, float)
        else "default"
        if value is None
        else remove_directories(str(value))
    )
    text = f"{'trained on' if name == 'degradation' else name} {text}"
    return text if len(text) <= MAX_SETTING_LENGTH else re.sub(r"\w*$", "", text[:MAX_SETTING_LENGTH]) + "…"


def _setting_differs(settings: Sequence[Mapping[str, Any]], name: str) -> bool:
    """Return whether `name` varies among the runs that use it; `clean` uses no degradation."""
    return (
        len(
            {
                _encode_key(run_settings.get(name))
                for run_settings in settings
                if name in run_settings or name.startswith("eval")
            }
        )
        > 1
    )


def _find_distinguishing_settings(settings: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[str]]:
    """Return a minimal list of settings that distinguish the runs, and the others that differ."""
    selected: list[str] = []
    names = dict.fromkeys(
        [
            "method",
            "model",
            "degradation",
            "epochs",
            *(name for run_settings in settings for name in run_settings),
        ]
    )
    for name in names:
        if any(
            _setting_differs(group, name)
            for group in group_by(settings, lambda run_settings: [run_settings.get(key) for key in selected])
        ):
            selected.append(name)
    return selected, [name for name in names if name not in selected and _setting_differs(settings, name)]


def find_unlabeled_differences(series: Sequence[Series]) -> dict[str, list[str]]:
    """Return each series' value of every setting that differs but appears in no label."""
    settings = [entry.runs[0].settings for entry in series]

    def is_model_preprocessing(name: str) -> bool:
        """Return whether `name` is pretrained preprocessing, which the method table shows."""
        is_audit = all(entry.runs[0].training is None for entry in series)
        return is_audit and name.removeprefix("eval ") in (
            "input_size",
            "crop_pct",
            "crop_mode",
            "interpolation",
        )

    return {
        name: [
            replace_unprintable(_format_setting(name, entry.get(name)).removeprefix(f"{name} "))
            for entry in settings
        ]
        for name in _find_distinguishing_settings(settings)[1]
        if name not in ("label", "weights") and not is_model_preprocessing(name)
    }


def build_labels(groups: Sequence[Sequence[EvaluatedRun]]) -> list[str]:
    """Label each group by its distinguishing settings, adding its directory name if not unique."""
    settings = [group[0].settings for group in groups]
    selected = [name for name in _find_distinguishing_settings(settings)[0] if name != "weights"]
    if (
        any(group_settings.get("task") != "classify" for group_settings in settings)
        and "model" not in selected
    ):
        selected.insert(0, "model")
    labels = [
        ", ".join(
            _format_setting(name, group_settings[name])
            for name in selected or ["method"]
            if name in group_settings
        )
        for group_settings in settings
    ]
    labels = [group[0].label or label for group, label in zip(groups, labels, strict=True)]
    return [
        replace_unprintable(
            label if label and labels.count(label) == 1 else f"{label} ({group[0].name})".lstrip()
        )
        for label, group in zip(labels, groups, strict=True)
    ]


def _build_sections(runs: Sequence[EvaluatedRun]) -> Iterable[Section]:
    scales = {(name, scale.digest): scale for run in runs for name, scale in run.sweep.scales.items()}
    experiments = group_by(runs, lambda run: run.settings)
    experiment_labels = {
        run.name: label
        for label, group in zip(build_labels(experiments), experiments, strict=True)
        for run in group
    }
    for (name, digest), scale in scales.items():
        swept = [run for run in runs if name in run.sweep.scales and run.sweep.scales[name].digest == digest]
        groups = _group_seeds(swept, name)
        heading = f"{name} ({digest[:6]})" if sum(key == name for key, _ in scales) > 1 else name
        model_groups = group_by(groups, lambda group: group[0].settings["model"])
        splits_by_model = len(groups) > MAX_CURVES_PER_PLOT and 1 < len(model_groups) < len(groups)
        for section_groups in model_groups if splits_by_model else [groups]:
            model = _format_setting("model", section_groups[0][0].settings["model"])
            title = f"{heading}, {model}" if splits_by_model else heading
            labels = (
                build_labels(section_groups)
                if len(section_groups) > 1
                else [experiment_labels[section_groups[0][0].name]]
            )
            series = (
                Series(label, tuple(group), name) for label, group in zip(labels, section_groups, strict=True)
            )
            yield Section(title, scale, tuple(series))


def build_cohorts(runs: Sequence[EvaluatedRun]) -> list[Cohort]:
    """Group `runs` by their test images and metric."""

    def get_cohort_key(run: EvaluatedRun) -> Any:
        metadata = run.sweep.metadata
        curve = run.sweep.curve
        scoring_options = [
            metadata.preprocessing.get(key) for key in ("scale", "channels", "border")
        ]  # of a restorer
        scoring_options += [get_main_metric(curve), metadata.metric, metadata.is_label_free]
        return metadata.data["fingerprint"], int(curve["n"].iloc[0]), scoring_options

    cohorts = []
    for group in group_by(runs, get_cohort_key):
        metadata = group[0].sweep.metadata
        count = group[0].sweep.curve["n"].iloc[0]
        data = metadata.data
        preprocessing = metadata.preprocessing
        title = f"{metadata.data_name or 'The data'}: {count:,} images (split: {data['split']})"
        if "stratified_sample_of" in data:
            title += f", a stratified sample of {data['stratified_sample_of']:,}"
        if "channels" in preprocessing:
            title += "; scale {scale}, scored on {channels}, border {border} px".format(**preprocessing)
        cohorts.append(Cohort(replace_unprintable(title), tuple(group), tuple(_build_sections(group))))
    return cohorts
