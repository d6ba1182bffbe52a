"""`dalideg check`: evaluate rules on sweeps, and print a Markdown table of the outcomes."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from dalideg.base.errors import CheckFailed, InputError, check_name
from dalideg.base.files import encode_json
from dalideg.base.flags import validate_config
from dalideg.base.recipes import read_yaml
from dalideg.commands.check.flags import CheckSettings
from dalideg.report.gate import Outcome, Rule, evaluate_rules
from dalideg.report.markup import Bold, Table
from dalideg.report.series import read_runs
from dalideg.runs.output_directory import OutputDirectory
from dalideg.runs.sweeps import read_sweep

MAX_ROWS = 12
_RULE_KEYS = [field.name for field in fields(Rule)]


def _check_not_empty(name: str, value: Any) -> None:
    """Reject an empty `value`, so that an unset shell variable cannot disable a rule."""
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise InputError(f"{name} is empty; give it a value, or leave it out")


def _parse_rule(config: Any) -> Rule:
    if not isinstance(config, dict):
        raise InputError("a rule must be a mapping, such as {at: jpeg=30, min: 0.7}")
    for key in config:
        check_name("key of a rule", key, _RULE_KEYS)
        _check_not_empty(key, config[key])
    values = validate_config("check", CheckSettings, config)
    if values.get("baseline"):
        values["baseline"] = read_sweep(Path(values["baseline"]).expanduser())
    return Rule(**values)


def _collect_rules(settings: CheckSettings) -> list[Rule]:
    flags = {key: getattr(settings, key) for key in _RULE_KEYS if getattr(settings, key) is not None}
    if settings.rules is None:
        return [_parse_rule(flags)]
    content = read_yaml(Path(settings.rules).expanduser())
    if list(content) != ["rules"] or not isinstance(content["rules"], list) or not content["rules"]:
        raise InputError(f"{settings.rules} must hold a list of rules under the single top-level key `rules`")
    return list(map(_parse_rule, content["rules"] + [flags] * bool(flags)))


def _format_outcomes(outcomes: list[Outcome]) -> str:
    rows = []
    for result in sorted(outcomes, key=lambda outcome: outcome.passed)[:MAX_ROWS]:
        rule = result.rule
        if result.baseline is not None:
            rule += (
                f" from {result.baseline:.3f}; change {result.change_low:+z.3f} to {result.change_high:+z.3f}"
            )
        verdict = "pass" if result.passed else Bold("INCONCLUSIVE" if result.images_needed else "FAIL")
        rows.append([result.results, result.at, f"{result.metric} {result.value:.4f}", rule, verdict])
    return Table(
        "", "", "", ["Results", "At", "Score", "Rule", "Outcome"], rows, pd.DataFrame()
    ).to_markdown()


def run(settings: CheckSettings) -> None:
    if settings.json:  # an error below must not leave an earlier verdict there
        OutputDirectory(Path(settings.json).expanduser().parent).remove(Path(settings.json).name)
    for name in ("results", "rules", "json"):
        if getattr(settings, name) is not None:
            _check_not_empty(name, getattr(settings, name))
    rules = _collect_rules(settings)
    runs = read_runs([settings.results])
    outcomes = [outcome for evaluated_run in runs for outcome in evaluate_rules(evaluated_run.sweep, rules)]
    failure_count = sum(not outcome.passed for outcome in outcomes)
    if settings.json:
        path = Path(settings.json).expanduser()
        content = encode_json(
            {"passed": not failure_count, "checks": [outcome._asdict() for outcome in outcomes]}
        )
        OutputDirectory(
            path.parent,
            [directory for evaluated_run in runs for directory in evaluated_run.data_directories],
        ).write(path.name, content)
    images_needed = [outcome.images_needed for outcome in outcomes if outcome.images_needed]
    if failure_count > len(images_needed):
        print(f"**Failed** {failure_count} of {len(outcomes)} checks.\n")
    elif failure_count:
        print(
            "**Inconclusive**: too few images to rule out the margin. "
            f"About {max(images_needed):,} are needed.\n"
        )
    else:
        print(f"**Passed** all {len(outcomes)} checks.\n")
    print(_format_outcomes(outcomes), end="")
    if len(outcomes) > MAX_ROWS:
        print(f"\n{len(outcomes) - MAX_ROWS} more are not shown; failures come first.")
    if any(rule.baseline for rule in rules):
        print("\nChanges are paired 95% intervals over images, widened for the number of levels compared.")
    if failure_count:
        raise CheckFailed
