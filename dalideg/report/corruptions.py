"""Tables of each model's error under the standard corruptions, and its mCE."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dalideg.degradations.corruptions.constants import PROFILES
from dalideg.report.markup import Bold, Table
from dalideg.report.performance import build_performance_tables
from dalideg.report.series import Cohort, build_labels, group_by
from dalideg.tasks.classify.mce import iterate_generated_tables


def build_corruption_tables(cohort: Cohort) -> Iterator[Table]:
    """Yield one table for each corruption profile that the cohort was evaluated on."""
    yield from build_performance_tables(cohort)
    groups = group_by(cohort.runs, lambda run: run.settings)
    for profile in PROFILES:
        columns = {}
        trained_corruptions = {}
        mce_definitions = set()
        for label, runs in zip(build_labels(groups), groups, strict=True):
            results = [
                table
                for run in runs
                for table in iterate_generated_tables(run.sweep)
                if table.summary["profile"] == profile
            ]
            if not results:
                continue
            seed_errors = []
            for errors, summary in results:
                errors_by_corruption = errors.groupby("corruption", sort=False)["error"]
                totals = {"mCE": summary["mce"], "relative mCE": summary["relative_mce"]}
                seed_errors.append(
                    {**100 * errors_by_corruption.mean().where(errors_by_corruption.size() == 5), **totals}
                )
                mce_definitions.add(summary["mce_is"])
            columns[label] = pd.DataFrame(seed_errors, dtype=float).mean(skipna=False)
            trained_corruptions[label] = set(
                results[0].errors.loc[results[0].errors["trained_on"].eq(True), "corruption"]
            )
        frame = pd.DataFrame(columns).dropna(how="all")
        if frame.empty:
            continue
        rows = []
        for name, values in frame.iterrows():
            cells = [
                "" if np.isnan(value) else f"{value:.1f}{' *' * (name in trained_corruptions[str(label)])}"
                for label, value in values.items()
            ]
            is_best = (values == values.min()) & (len(values) > 1)
            rows.append(
                [
                    str(name),
                    *(Bold(cell) if best else cell for cell, best in zip(cells, is_best, strict=True)),
                ]
            )
        note = (
            "Mean error over the five severities, in percent. "
            f"mCE is {' or '.join(sorted(mce_definitions))}. "
            "A * marks a kind that was trained on. "
            "The images were generated, and are not the released files."
        )
        yield Table(
            f"{profile}-errors",
            f"Errors under {profile}",
            note,
            ["", *frame],
            rows,
            frame.reset_index(names="corruption"),
        )
