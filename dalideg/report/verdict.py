"""The report's summary: the ranking of the models, and the robustness of the best one."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dalideg.degradations.syntax import REPLAY_UNIT
from dalideg.evaluation.plots import (
    LOSSLESS_PSNR,
    format_number,
    get_metric_heading,
    get_metric_label,
    is_fraction,
)
from dalideg.report.markup import Answer, Table
from dalideg.report.series import Cohort, EvaluatedRun, Section, Series, build_labels, group_by
from dalideg.report.statistics import compute_paired_difference, format_score
from dalideg.report.thresholds import compute_retained_fraction, describe_robustness
from dalideg.runs.sweep_metadata import ModelCost
from dalideg.runs.sweeps import CLEAN_KEY

MAX_CLASS_FRACTION = 0.95
MIN_PSNR_LOSS = 0.05  # in dB


class Candidate(NamedTuple):
    """One experiment, with its series under each degradation."""

    label: str
    series: dict[str, Series]

    @property
    def runs(self) -> tuple[EvaluatedRun, ...]:
        return next(iter(self.series.values())).runs

    @property
    def cost(self) -> ModelCost | None:
        return self.runs[0].sweep.metadata.cost


class Verdict(NamedTuple):
    answers: list[Answer]
    ranked: list[Candidate]
    sections: list[Section]  # ordered from the pick's lowest retained score

    @property
    def pick(self) -> Candidate:
        return self.ranked[0]


def _build_candidates(cohort: Cohort) -> list[Candidate]:
    all_series = [series for section in cohort.sections for series in section.series]
    groups = group_by(all_series, lambda series: [run.name for run in series.runs])
    labels = build_labels([group[0].runs for group in groups])
    return [
        Candidate(label, {member.degradation: member for member in group})
        for label, group in zip(labels, groups, strict=True)
    ]


def _build_common_sections(cohort: Cohort, candidates: list[Candidate]) -> list[Section]:
    """Return a section per degradation with one definition and a common level among all candidates."""
    sections = []
    for parts in group_by(cohort.sections, lambda section: section.scale.name):
        name = parts[0].scale.name
        if (
            all(name in entry.series for entry in candidates)
            and len({part.scale.digest for part in parts}) == 1
        ):
            series = tuple(Series(entry.label, entry.series[name].runs, name) for entry in candidates)
            sections.append(Section(name, parts[0].scale, series))
    sections_with_levels = [section for section in sections if section.overall_column != "clean"]
    return sections_with_levels or [
        section for section in sections if not any(entry.levels for entry in section.series)
    ]


def _compute_mean_score(candidate: Candidate, sections: list[Section]) -> float:
    scores = [
        candidate.series[section.title]
        .compute_seed_means(section.spans[section.overall_column], section.metric)
        .mean()
        for section in sections
    ]
    return float(np.mean(scores))


def _compute_image_scores(candidate: Candidate, sections: list[Section]) -> np.ndarray | None:
    parts = [
        candidate.series[section.title].compute_image_means(section.spans[section.overall_column])
        for section in sections
    ]
    available = [part for part in parts if part is not None]
    return np.mean(available, axis=0) if len(available) == len(parts) else None


def _format_cost(cost: ModelCost) -> tuple[str, str]:
    """Return the parameter count and the latency as text. An unknown value is empty."""
    count = cost.parameters
    size = f"{count / 1e6:,.1f} M" if count >= 1e6 else f"{count:,}" if count else ""
    return size, "" if cost.latency_ms is None else f"{cost.latency_ms:,.{int(cost.latency_ms < 100)}f} ms"


def _describe_cost(cost: ModelCost | None) -> str:
    size, latency = _format_cost(cost or ModelCost(0))
    parts = [size and f"{size} parameters", latency and f"a latency of {latency} on {cost and cost.hardware}"]
    return f" It has {' and '.join(filter(None, parts))}." * any(parts)


def _describe_best_model(ranked: list[Candidate], sections: list[Section]) -> Answer:
    """Compare the two best candidates."""
    metric = sections[0].metric
    first, *others = ranked
    clean = next(iter(first.series.values())).compute_seed_means([None], metric).mean()
    name = get_metric_label(metric).removesuffix(" (dB)")
    span = {"clean": "clean images", REPLAY_UNIT: "the replayed levels"}.get(
        sections[0].overall_column, "all levels"
    )
    if len(sections) > 1 or span == "all levels":
        has_clean = any(None in section.spans[section.overall_column] for section in sections)
        span = "clean images and " * has_clean + "all levels"
    mean_score = format_score(_compute_mean_score(first, sections), metric)
    reason = f"The mean {name} of {first.label} is {mean_score} over {span}"
    reason += (
        f", and {format_score(clean, metric)} on clean images alone."
        if metric != "psnr" and not sections[0].is_label_free
        else "."
    )
    if not others:
        return Answer("Model", first.label, reason + _describe_cost(first.cost))
    second = others[0]
    reason += f" Next is {second.label}, with {format_score(_compute_mean_score(second, sections), metric)}."
    answer = first.label
    first_scores, second_scores = (
        _compute_image_scores(candidate, sections) for candidate in (first, second)
    )
    if first_scores is not None and second_scores is not None:
        gap, low, high = compute_paired_difference(first_scores, second_scores)
        unit = " points" if is_fraction(metric) else " dB" if metric == "psnr" else ""
        interval = f"95% interval {format_number(low, metric)} to {format_number(high, metric)}"
        reason += f" The gap is {format_number(gap, metric)}{unit} ({interval})."
        if low <= 0 <= high:
            answer = f"{first.label} or {second.label} (these images cannot tell them apart)"
    if any(len(candidate.runs) == 1 and candidate.runs[0].training for candidate in (first, second)):
        reason += " With one seed, this compares these weights and not the ways of training them."
    if sections[0].is_label_free:
        reason += " Without labels, this shows which is steadier and not which is more often right."
    return Answer("Which model", answer, reason)


def _predicts_one_class(candidate: Candidate) -> bool:
    results = candidate.runs[0].sweep.per_image
    predictions = results.predictions.get(CLEAN_KEY) if results else None
    return predictions is not None and int(np.bincount(predictions).max()) > MAX_CLASS_FRACTION * len(
        predictions
    )


def _rank_candidates(
    candidates: list[Candidate], sections: list[Section]
) -> tuple[list[Candidate], list[Candidate]]:
    """Return the ranked candidates, best first, and those that are not ranked."""
    collapsed = list(filter(_predicts_one_class, candidates))
    if len(collapsed) == len(candidates):  # then the images may all be of one class
        collapsed = []
    eligible = [candidate for candidate in candidates if all(candidate is not other for other in collapsed)]
    if sections:
        eligible.sort(key=lambda entry: -sections[0].sign * _compute_mean_score(entry, sections))
    return eligible, collapsed


def sort_cohort(cohort: Cohort) -> Cohort:
    """Return `cohort` with its runs and series in the verdict's order, which every table and plot keeps."""
    candidates = _build_candidates(cohort)
    ranked, collapsed = _rank_candidates(candidates, _build_common_sections(cohort, candidates))
    ranks: dict[str, int] = {}
    for rank, candidate in enumerate([*ranked, *collapsed]):
        for run in candidate.runs:
            ranks.setdefault(run.name, rank)
    sections = tuple(
        replace(section, series=tuple(sorted(section.series, key=lambda series: ranks[series.runs[0].name])))
        for section in cohort.sections
    )
    return Cohort(cohort.title, tuple(sorted(cohort.runs, key=lambda run: ranks[run.name])), sections)


def _describe_harmful_restorers(candidates: list[Candidate], sections: list[Section]) -> list[Answer]:
    """Return a warning if any restorer's PSNR is below that of its own input at some level."""
    labels, sentences = [], []
    for candidate in candidates:
        rows = pd.concat(
            pd.concat(candidate.series[section.title].curves).groupby("step").mean(numeric_only=True)
            for section in sections
        )
        if "input_psnr" not in rows:
            continue
        gains = (rows["psnr"] - rows["input_psnr"])[rows["input_psnr"] < LOSSLESS_PSNR]
        if worse_count := (gains < -MIN_PSNR_LOSS).sum():
            labels.append(candidate.label)
            sentences.append(
                f"{candidate.label} lowers the PSNR at {worse_count} of {len(gains)} levels, by up to "
                f"{-gains.min():.2f} dB; its mean change is {gains.mean():+z.2f} dB."
            )
    return [Answer("Worse than its input", ", ".join(labels), " ".join(sentences), True)] if labels else []


def build_verdict(cohort: Cohort) -> Verdict | None:
    """Return the cohort's summary, or None if its experiments have no degradation in common."""
    candidates = _build_candidates(cohort)
    sections = _build_common_sections(cohort, candidates)
    if not sections:
        return None
    metric = sections[0].metric
    ranked, collapsed = _rank_candidates(candidates, sections)
    pick = ranked[0]
    answers = [_describe_best_model(ranked, sections)]
    if collapsed:
        reason = "It predicts one class for nearly every clean image, so its agreement says nothing."
        answers.append(
            Answer("Not ranked", ", ".join(candidate.label for candidate in collapsed), reason, True)
        )
    if metric == "psnr":
        answers += _describe_harmful_restorers(ranked, sections)
    elif sections[0].overall_column != "clean" and sections[0].sign > 0:
        sections.sort(key=lambda entry: compute_retained_fraction(pick.series[entry.title], metric))
        answers += describe_robustness([(pick.series[entry.title], entry) for entry in sections])
    return Verdict(answers, ranked, sections)


def build_model_table(verdict: Verdict) -> Table | None:
    """Return the scores, size and latency of each ranked model, or None without two and a known size."""
    if len(verdict.ranked) < 2 or not any(candidate.cost for candidate in verdict.ranked):
        return None
    metric = verdict.sections[0].metric
    rows, numbers = [], []
    for candidate in verdict.ranked:
        cost = candidate.cost or ModelCost(0)
        score = _compute_mean_score(candidate, verdict.sections)
        rows.append([candidate.label, format_number(score, metric), *_format_cost(cost)])
        numbers.append((candidate.label, score, cost.parameters or None, cost.latency_ms, cost.hardware))
    hardware = dict.fromkeys(hardware for *_, hardware in numbers if hardware)
    note = f"Latency is the fastest of several eager forward passes on one image, on {' or '.join(hardware)}."
    return Table(
        "models",
        "Models",
        note * bool(hardware) + " Only those from the same hardware compare." * (len(hardware) > 1),
        ["", f"mean {get_metric_heading(metric)}", "parameters", "latency"],
        rows,
        pd.DataFrame(numbers, columns=["series", metric, "parameters", "latency_ms", "hardware"]),
    )
