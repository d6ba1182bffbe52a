"""Rules for `dalideg check`: score limits at selected levels, and no regression from a baseline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dalideg.base.errors import InputError, check_name, check_range
from dalideg.degradations.syntax import REPLAY_PREFIX, StepSpec, remove_replay_parents
from dalideg.evaluation.plots import FRACTION_METRICS
from dalideg.report.baseline import compare_changes
from dalideg.runs.sweeps import CLEAN_KEY, Sweep, get_main_metric

TOLERANCES = {"psnr": 0.05}
DEFAULT_TOLERANCE = 0.005
MARGIN_OVER_TOLERANCE = {"psnr": 0.15}  # by default; for other scores, 0.015
_LOWER_IS_BETTER = ("loss", "ece", "lpips")

Condition = tuple[str, float]  # a degradation and its level, or CLEAN


@dataclass(frozen=True)
class Rule:
    """A requirement on a sweep. The fields are the flags of `dalideg check`."""

    at: list[str] | None = None
    min: float | None = None
    max: float | None = None
    metric: str | None = None
    baseline: Sweep | None = None
    tolerance: float | None = None
    margin: float | None = None

    def __post_init__(self) -> None:
        if self.min is None and self.max is None and self.baseline is None:
            raise InputError("a rule needs min, max or a baseline")
        if (self.tolerance, self.margin) != (None, None) and self.baseline is None:
            raise InputError("tolerance and margin require a baseline")
        for name in ("min", "max", "tolerance", "margin"):
            check_range(name, getattr(self, name) or 0, -1e300 if name in ("min", "max") else 0, 1e300)


class Outcome(NamedTuple):
    """The result of one rule at one condition. The fields are the keys of the JSON output."""

    results: str
    at: str
    metric: str
    value: float
    rule: str
    passed: bool
    baseline: float | None = None
    change_low: float | None = None
    change_high: float | None = None
    images_needed: int | None = None  # set if the outcome is inconclusive


def _list_swept_conditions(sweep: Sweep) -> list[Condition]:
    rows = sweep.curve.dropna(subset="level")
    return list(zip(rows["degradation"].tolist(), rows["level"].tolist(), strict=True))


def _format_condition(condition: Condition) -> str:
    name, level = condition
    if name.startswith(REPLAY_PREFIX) and "+" not in name:
        return name
    return (
        "clean" if condition == CLEAN_KEY else f"{name}{'@' if '+' in name or '=' in name else '='}{level:g}"
    )


def _parse_conditions(sweep: Sweep, text: str) -> list[Condition]:
    """Parse `clean`, a degradation name, `jpeg=30`, `jpeg=30..95` or NAME@LEVEL."""
    text = remove_replay_parents(text) if REPLAY_PREFIX in text else text.replace(" ", "")
    if text == "clean":
        return [CLEAN_KEY]
    swept = _list_swept_conditions(sweep)
    if matches := [condition for condition in swept if condition[0] == text]:
        return matches
    name, separator, levels = text.rpartition("@" if "@" in text else "=")
    if not separator or name not in sweep.scales:
        check_name(f"degradation in {sweep.directory}", name or text, list(sweep.scales))
    if separator == "=" and "+" in name and sweep.scales[name].unit == "severity":
        raise InputError(f"{name} was swept by its severity; write that as {name}@0.5")
    bounds = [float(f"{bound:.7g}") for bound in StepSpec(name, levels).parse_bounds()]
    for end in bounds:
        if (name, end) not in swept:
            raise InputError(
                f"{sweep.directory} was not swept at {_format_condition((name, end))}; "
                "add it with eval's --levels"
            )
    return [
        condition
        for condition in swept
        if condition[0] == name and min(bounds) <= condition[1] <= max(bounds)
    ]


def _get_score(sweep: Sweep, condition: Condition, metric: str) -> float:
    curve = sweep.curve
    check_name(f"score in {sweep.directory}", metric, curve.loc[:, "n":].columns[1:].tolist())
    rows = (
        curve
        if condition == CLEAN_KEY
        else curve[(curve["degradation"] == condition[0]) & (curve["level"] == condition[1])]
    )
    if rows.empty or np.isnan(rows[metric].iloc[0]):
        raise InputError(
            f"{sweep.directory} has no {metric} at {_format_condition(condition)}; "
            "add it with eval's --levels"
        )
    return float(rows[metric].iloc[0])


def _check_comparable(new: Sweep, old: Sweep, conditions: list[Condition]) -> None:
    differences = [
        key for key in ("degrade_at", "seed") if getattr(new.metadata, key) != getattr(old.metadata, key)
    ]
    differences += [
        key
        for key in ("scale", "channels", "border")
        if new.metadata.preprocessing.get(key) != old.metadata.preprocessing.get(key)
    ]
    differences += [
        f"definition of {name}"
        for name in dict(conditions)
        if name and new.scales[name].digest != old.scales[name].digest
    ]
    if get_main_metric(new.curve) != get_main_metric(old.curve):
        differences.append("score")
    if new.metadata.data["fingerprint"] != old.metadata.data["fingerprint"]:
        raise InputError(f"the baseline {old.directory} was scored on other images than {new.directory}")
    if differences:
        raise InputError(
            f"the baseline {old.directory} has another {' and '.join(differences)} than {new.directory}"
        )


def _get_paired_scores(new: Sweep, old: Sweep, condition: Condition) -> np.ndarray:
    """Return (2, images) scores, new and old. Agreement is with the baseline's clean predictions in both."""
    new_results, old_results = new.per_image, old.per_image
    if (
        new_results is None
        or old_results is None
        or condition not in new_results.values
        or condition not in old_results.values
    ):
        raise InputError(
            f"a baseline needs each image's result at {_format_condition(condition)}, "
            "from images.npz in both directories"
        )
    if not np.array_equal(new_results.ids, old_results.ids) or len(new_results.ids) < 2:
        raise InputError(
            f"the baseline {old.directory} must be scored on the same images as {new.directory}, at least 2"
        )
    if get_main_metric(new.curve) != "agreement":
        return np.array(
            [new_results.get_observations(condition), old_results.get_observations(condition)], float
        )
    if not (new_results.predictions and old_results.predictions):
        raise InputError(
            "without labels, a baseline needs each image's predictions, which "
            f"{(old if new_results.predictions else new).directory} lacks; sweep it again"
        )
    return (
        np.array([new_results.predictions[condition], old_results.predictions[condition]])
        == old_results.predictions[CLEAN_KEY]
    ).astype(float)


def _select_conditions(sweep: Sweep, rule: Rule) -> list[Condition]:
    if not rule.at:
        return [CLEAN_KEY, *_list_swept_conditions(rule.baseline or sweep)]
    return list(dict.fromkeys(condition for text in rule.at for condition in _parse_conditions(sweep, text)))


def _list_pools(conditions: list[Condition]) -> dict[str, list[Condition]]:
    """Return the groups of levels whose mean is tested: all, and each degradation's among several."""
    names = dict.fromkeys(name for name, _ in conditions if name)
    pools = {
        f"{name}, mean": [condition for condition in conditions if condition[0] == name]
        for name in names
        if len(names) > 1
    }
    return {name: pool for name, pool in pools.items() if len(pool) > 1} | {"mean": conditions}


def evaluate_rules(sweep: Sweep, rules: list[Rule]) -> Iterator[Outcome]:
    """Yield each rule's outcomes. All comparisons with a baseline share one 5% chance of a false alarm."""
    name = sweep.directory.resolve().name
    comparison_count = sum(len(_select_conditions(sweep, rule)) for rule in rules if rule.baseline)
    pool_count = sum(len(_list_pools(_select_conditions(sweep, rule))) for rule in rules if rule.baseline)
    for rule in rules:
        metric = rule.metric or get_main_metric(sweep.curve)
        conditions = _select_conditions(sweep, rule)
        values = [_get_score(sweep, condition, metric) for condition in conditions]
        for limit_name, limit, sign in (("min", rule.min, 1), ("max", rule.max, -1)):
            if limit is None:
                continue
            if metric in FRACTION_METRICS or metric.startswith("tpr_at_fpr"):
                check_range(f"{limit_name}, as a fraction,", limit, 0, 1)
            for condition, value in zip(conditions, values, strict=True):
                yield Outcome(
                    name,
                    _format_condition(condition),
                    metric,
                    value,
                    f"{limit_name} {limit:g}",
                    sign * (value - limit) >= -1e-12,
                )
        if rule.baseline is None:
            continue
        if metric != get_main_metric(sweep.curve) or metric in _LOWER_IS_BETTER:
            raise InputError(
                f"only {get_main_metric(sweep.curve)} is stored per image, so {metric} cannot use a baseline"
            )
        for condition in conditions:
            _get_score(rule.baseline, condition, metric)  # raises if the baseline lacks the level
        _check_comparable(sweep, rule.baseline, conditions)
        yield from _compare_with_baseline(
            sweep, rule.baseline, rule, conditions, comparison_count, pool_count
        )


def _compare_with_baseline(
    sweep: Sweep, baseline: Sweep, rule: Rule, conditions: list[Condition], level_count: int, pool_count: int
) -> Iterator[Outcome]:
    metric = get_main_metric(sweep.curve)
    tolerance = TOLERANCES.get(metric, DEFAULT_TOLERANCE) if rule.tolerance is None else rule.tolerance
    margin = tolerance + MARGIN_OVER_TOLERANCE.get(metric, 0.015) if rule.margin is None else rule.margin
    if margin <= tolerance:
        raise InputError(f"margin must be above the tolerance, {tolerance:g}, not {margin:g}")
    scores = {condition: _get_paired_scores(sweep, baseline, condition) for condition in conditions}
    tests = [
        (_format_condition(condition), [condition], level_count)
        for condition in conditions
        if len(conditions) > 1
    ]
    tests += [
        (name if len(pool) > 1 else _format_condition(pool[0]), pool, pool_count)
        for name, pool in _list_pools(conditions).items()
    ]
    for name, pool, test_count in tests:
        new, old = np.mean([scores[condition] for condition in pool], axis=0)
        result = compare_changes(new - old, tolerance, test_count, margin if pool is conditions else np.inf)
        images_per_observation = sweep.curve["n"].iloc[0] / len(new)  # not 1 for bootstrap scores
        yield Outcome(
            sweep.directory.resolve().name,
            name,
            metric,
            float(new.mean()),
            f"falls at most {tolerance:g}",
            result.status == "pass",
            float(old.mean()),
            result.low,
            result.high,
            result.images_needed and math.ceil(result.images_needed * images_per_observation),
        )
