"""The report's tables, and each section's summary sentences."""

import re
from collections.abc import Iterable
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from dalideg.degradations.syntax import REPLAY_UNIT, remove_replay_parents
from dalideg.evaluation.plots import format_number, get_metric_heading, get_metric_label, replace_unprintable
from dalideg.report.gallery import build_confusion_table
from dalideg.report.markup import Bold, Table
from dalideg.report.published import find_published_results
from dalideg.report.series import Cohort, Section, Series, build_labels, find_unlabeled_differences, group_by
from dalideg.report.statistics import (
    compare_series,
    compute_class_scores,
    format_difference,
    format_score,
    get_difference_unit,
)
from dalideg.report.thresholds import compute_threshold

MAX_SERIES_FOR_ALL_PAIRS = 5
MAX_CLASSES = 3
MIN_CLASS_IMAGES = 10  # the accuracy of a smaller class is mostly sampling noise


def _compute_mean_and_std(values: np.ndarray) -> tuple[float, float]:
    return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else np.nan


def _format_cell(mean: float, std: float, metric: str, best: float = np.inf) -> str:
    text = format_number(mean, metric) + ("" if np.isnan(std) else f" ± {format_number(std, metric)}")
    return Bold(text) if text and format_number(mean, metric) == format_number(best, metric) else text


def _format_headings(section: Section, names: Iterable[str]) -> list[str]:
    return ["as given" if name == "clean" and section.metric == "psnr" else name for name in names]


def build_score_table(section: Section, metric: str) -> Table:
    """Return the mean and std of `metric` for each series and column, with any published results."""
    spans = section.spans
    ranked = section.series
    cells = {
        entry.label: [
            _compute_mean_and_std(entry.compute_seed_means(span, metric)) for span in spans.values()
        ]
        for entry in ranked
    }
    sign = -1 if metric in ("ece", "lpips") else section.sign
    best = sign * np.fmax.reduce([[sign * mean for mean, _ in row] for row in cells.values()])
    best += 0 if len(ranked) > 1 else np.inf
    has_seeds = any(len(series.runs) > 1 for series in ranked)
    rows = []
    numbers = []
    note = ""
    for series in ranked:
        series_cells = cells[series.label]
        paper = find_published_results(series.runs[0], section.scale.name)
        published = {}
        if paper and metric == "top1" and "all" in spans:
            published = dict(zip([*section.scale.intervals, "clean", "all"], paper[1], strict=True))
        published_cells = [(*published.get(name, ()), np.nan, np.nan)[:2] for name in spans]
        rows.append(
            [
                series.label,
                str(len(series.runs)),
                *(
                    _format_cell(*pair, metric, best_score)
                    for pair, best_score in zip(series_cells, best, strict=True)
                ),
            ]
        )
        if paper and any(published.values()):
            rows.append(
                [
                    f"published, Table {paper[0]}",
                    "",
                    *(_format_cell(pair[0], pair[1], metric) for pair in published_cells),
                ]
            )
            note = " Published figures are from Endo (2024), under the run that follows their recipe."
        numbers += [
            (series.label, len(series.runs), name, *pair, *other)
            for name, pair, other in zip(spans, series_cells, published_cells, strict=True)
        ]
    if ranked[0].has_metric(f"input_{metric}"):
        input_scores = [ranked[0].compute_seed_means(span, f"input_{metric}")[0] for span in spans.values()]
        rows.append(["input", "", *(format_number(value, metric) for value in input_scores)])
        numbers += [
            ("input", 0, name, value, np.nan, np.nan, np.nan)
            for name, value in zip(spans, input_scores, strict=True)
        ]
        note = (
            " The input is enlarged by bicubic interpolation where it is smaller; "
            "as given means with no added degradation."
        )
    frame = pd.DataFrame(
        numbers, columns=["series", "seeds", "interval", metric, "sd", "published", "published_sd"]
    )
    heading = re.sub(r"^[a-z](?![A-Z])", lambda match: match[0].upper(), get_metric_heading(metric)) + (
        f" by {section.scale.unit}" if len(spans) > 2 else ""
    )
    note = "Mean ± sd over seeds. " * has_seeds + "The best is in bold." * (len(ranked) > 1) + note
    header = ["", "seeds", *_format_headings(section, spans)]
    if not any(series.runs[0].training for series in ranked):
        header, *rows = ([row[0], *row[2:]] for row in (header, *rows))
    return Table(
        metric,
        heading,
        note,
        header,
        rows,
        frame,
    )


def build_difference_table(section: Section) -> Table | None:
    """Return the paired differences between series, or None without per-image scores."""
    ranked = section.series
    names = list(dict.fromkeys(["clean", section.worst_column, section.overall_column]))
    pairs = (
        combinations(ranked, 2)
        if len(ranked) <= MAX_SERIES_FOR_ALL_PAIRS
        else ((ranked[0], other) for other in ranked[1:])
    )
    rows = []
    numbers = []
    for first, second in pairs:
        results = {
            name: result for name in names if (result := compare_series(first, second, section.spans[name]))
        }
        if len(results) == len(names):
            cells = [
                f"{format_difference(result, section.metric)} {result.verdict}" for result in results.values()
            ]
            rows.append([f"{first.label} against {second.label}", *cells])
            numbers += [
                (first.label, second.label, name, *result, result.verdict) for name, result in results.items()
            ]
    frame = pd.DataFrame(
        numbers,
        columns=["first", "second", "interval", "difference", "low", "high", "covers_seeds", "verdict"],
    )
    note = (
        f"In {get_difference_unit(section.metric)}, image by image. "
        "The 95% interval covers the choice of test images"
    )
    if any(series.runs[0].training for series in ranked):
        note += (
            ", and of training seeds where there are several. With one seed it is about those weights alone"
        )
    note += "."
    return (
        Table("differences", "Paired differences", note, ["", *_format_headings(section, names)], rows, frame)
        if rows
        else None
    )


def build_limit_table(section: Section) -> Table:
    """Return the mildest level at which each series fails, by its score and by that score's interval."""
    rows, numbers = [], []
    for series in section.series:
        threshold = compute_threshold(series, section.metric)
        levels = [[*series.levels, None][count] if threshold else None for count in threshold or (0, 0, 0)]
        missing_text = "not reached" if threshold else "at chance"
        rows.append([series.label, *(missing_text if level is None else f"{level:g}" for level in levels)])
        numbers.append((series.label, *levels))
    return Table(
        "limits",
        "First failing level",
        f"The mildest level swept at which {get_metric_label(section.metric)} is below 90% of the clean one, "
        "and the earliest and latest levels that its 95% interval allows.",
        ["", section.scale.unit, "earliest", "latest"],
        rows,
        pd.DataFrame(numbers, columns=["series", "level", "earliest", "latest"]),
    )


def build_class_table(section: Section) -> Table | None:
    """Return the classes that lose the most top-1 accuracy, among those with MIN_CLASS_IMAGES or more."""
    classes = {
        series.label: compute_class_scores(series, section.spans[section.worst_column])
        for series in section.series
    }
    rows = []
    for label, class_rows in classes.items():
        cells = [
            f"{replace_unprintable(name)}: {100 * clean:.0f} → {100 * degraded:.0f} (n={count})"
            for name, count, clean, degraded in class_rows
            if count >= MIN_CLASS_IMAGES and degraded < clean
        ]
        if cells:
            rows.append([label, *(*cells, "", "")[:MAX_CLASSES]])
    if not rows:
        return None
    return Table(
        "classes",
        "Most affected classes",
        f"Top-1 accuracy (%) on clean images, and at {section.describe_column(section.worst_column)}, "
        f"for classes of {MIN_CLASS_IMAGES} images or more. The CSV has every class.",
        ["", "worst", "second", "third"],
        rows,
        pd.DataFrame(
            [(label, *row) for label, class_rows in classes.items() for row in class_rows],
            columns=["series", "class", "n", "clean", "degraded"],
        ),
    )


def build_section_tables(section: Section) -> list[Table]:
    """Return the section's tables, with the main score first."""
    secondary_metrics = (
        ("ssim", "ms_ssim", "lpips")
        if section.metric == "psnr"
        else (
            *("balanced_accuracy", "auc", "average_precision"),
            *section.series[0].curves[0].filter(like="tpr_at_fpr_").columns,
            *("ece", "top3", "feature_ssim", "psnr", "map_50", "pixel_accuracy", "f1"),
        )
    )
    tables = [build_score_table(section, section.metric), build_difference_table(section)]
    if section.metric != "psnr" and section.sign > 0 and section.worst_column != "clean":
        tables.append(build_limit_table(section) if section.scale.unit != REPLAY_UNIT else None)
        tables.append(build_class_table(section) if section.metric == "top1" else None)
    tables.append(build_confusion_table(section))
    tables += [
        build_score_table(section, metric)
        for metric in secondary_metrics
        if all(series.has_metric(metric) for series in section.series)
    ]
    if unlabeled := find_unlabeled_differences(section.series):
        frame = pd.DataFrame({"series": [series.label for series in section.series], **unlabeled})
        note = "Settings that differ, and that the labels do not show."
        tables.append(
            Table("settings", "Other differences", note, ["", *unlabeled], frame.to_numpy().tolist(), frame)
        )
    return [table for table in tables if table]


def build_findings(section: Section) -> list[str]:
    """Describe the best series overall, on clean images and at the worst levels, with its uncertainty."""
    descriptions = {
        section.overall_column: "Over the whole grid"
        if section.overall_column == "all"
        else "Over the levels swept",
        "clean": "On clean images" if section.metric != "psnr" else "With no added degradation",
        **(
            {section.worst_column: f"At {section.describe_column(section.worst_column)}"}
            if section.worst_column != "clean"
            else {}
        ),
    }
    if section.is_label_free:
        del descriptions["clean"]  # where every model scores 1
    sentences = []
    for name, description in descriptions.items() if len(section.series) > 1 else ():
        first, second, *_ = section.rank_series(name)
        best, next_best = (
            entry.compute_seed_means(section.spans[name], section.metric).mean() for entry in (first, second)
        )
        score = format_score(best, section.metric)
        if abs(best - next_best) < 1e-12:  # equal counts, summed in another order
            sentences.append(f"{description}, {first.label} ties with {second.label} at {score}.")
            continue
        sentence = f"{description}, {first.label} leads with {score}"
        if result := compare_series(first, second, section.spans[name]):
            unit = get_difference_unit(section.metric)
            qualifier = "which another sample of images could reverse"
            if result.low > 0:
                qualifier = (
                    "a clear lead"
                    if result.covers_seeds
                    else "for these weights; one seed cannot rank the methods"
                )
            sentence += (
                f": {format_difference(result, section.metric)} {unit} against {second.label}, {qualifier}"
            )
        sentences.append(f"{sentence}.")
    if section.overall_column == "clean" and any(series.levels for series in section.series):
        sentences.append("These runs were swept at no level in common, so only their curves compare them.")
    if other_settings := find_unlabeled_differences(section.series):
        sentences.append(f"These runs also differ in {', '.join(other_settings)}, which may be the cause.")
    return sentences


def build_overview_table(cohort: Cohort) -> Table | None:
    """Return each experiment's mean score under each degradation, or None with fewer than two."""
    spans: dict[str, Any] = {}
    for parts in group_by(cohort.sections, lambda section: section.scale.name):
        merged = Section("", parts[0].scale, tuple(series for part in parts for series in part.series))
        if merged.overall_column != "clean" and len({part.scale.digest for part in parts}) == 1:  # comparable
            spans[merged.scale.name] = merged.spans[merged.overall_column]
    if len(names := list(spans)) < 2:
        return None
    series_by_runs: dict[tuple[str, ...], dict[str, Series]] = {}
    for section in cohort.sections:
        for series in section.series:
            series_by_runs.setdefault(tuple(run.name for run in series.runs), {})[section.scale.name] = series
    metric = cohort.sections[0].metric
    groups = [next(iter(by_degradation.values())) for by_degradation in series_by_runs.values()]
    cells = [
        [_compute_mean_and_std(representative.compute_seed_means([None], metric))]
        + [
            _compute_mean_and_std(by_degradation[name].compute_seed_means(spans[name], metric))
            if name in by_degradation
            else (np.nan, np.nan)
            for name in names
        ]
        for representative, by_degradation in zip(groups, series_by_runs.values(), strict=True)
    ]
    means = np.array(cells)[..., 0]
    sign = cohort.sections[0].sign
    best = sign * np.fmax.reduce(sign * means) + (0 if len(groups) > 1 else np.inf)
    labels = build_labels([series.runs for series in groups])
    trained = [
        remove_replay_parents(
            series.runs[0].settings.get("degradation", "clean images" if series.runs[0].training else "")
        )
        for series in groups
    ]
    run_names = [run.name for run in cohort.runs]
    order = sorted(range(len(groups)), key=lambda index: run_names.index(groups[index].runs[0].name))
    rows = [
        [
            labels[index],
            trained[index],
            *(
                _format_cell(*pair, metric, best_score)
                for pair, best_score in zip(cells[index], best, strict=True)
            ),
        ]
        for index in order
    ]
    numbers = [
        (labels[index], trained[index], name, *pair)
        for index in order
        for name, pair in zip(["clean", *names], cells[index], strict=True)
    ]
    header = ["", "trained on", "clean", *names]
    if not any(trained):
        header = [header[0], *header[2:]]
        rows = [[row[0], *row[2:]] for row in rows]
    return Table(
        "overview",
        "Trained on, against tested on" if any(trained) else "Ranking",
        f"Mean {get_metric_heading(metric)} over the levels, as in each section's last column.",
        header,
        rows,
        pd.DataFrame(numbers, columns=["series", "trained_on", "tested_on", metric, "sd"]),
    )
