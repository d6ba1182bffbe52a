"""Tables of each model's mAP or mIoU under the standard corruptions, with its mPC and rPC."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dalideg.evaluation.plots import get_metric_label
from dalideg.report.markup import Bold, Table
from dalideg.report.series import Cohort, build_labels, group_by
from dalideg.runs.corruption_performance import iterate_performance_tables


def build_performance_tables(cohort: Cohort) -> Iterator[Table]:
    """Yield one table for each corruption profile that the cohort was evaluated on."""
    groups = group_by(cohort.runs, lambda run: run.settings)
    seed_scores: dict[str, dict[str, list[dict[str, float]]]] = {}  # by profile and label
    for label, runs in zip(build_labels(groups), groups, strict=True):
        for table in (table for run in runs for table in iterate_performance_tables(run.sweep)):
            summary = table.summary
            means = dict(table.wide_table[["corruption", "mean"]].to_numpy())
            seed_scores.setdefault(summary["profile"], {}).setdefault(label, []).append(
                {"clean": summary["clean"], **means, "mPC": summary["mpc"], "rPC": summary["rpc"]}
            )
    for profile, scores_by_label in seed_scores.items():
        frame = pd.DataFrame(
            {
                label: 100 * pd.DataFrame(scores, dtype=float).mean(skipna=False)
                for label, scores in scores_by_label.items()
            }
        ).dropna(how="all")
        if len(frame) < 2:  # no corruption has all five severities
            continue
        rows = [[str(name), *_format_cells(values.to_numpy())] for name, values in frame.iterrows()]
        note = (
            f"Mean {get_metric_label(cohort.sections[0].metric)} over the five severities, in percent. "
            "mPC is the mean over the 15 corruptions, and rPC is mPC relative to the clean score."
        )
        yield Table(
            f"{profile}-performance",
            f"Performance under {profile}",
            note,
            ["", *frame],
            rows,
            frame.reset_index(names="corruption"),
        )


def _format_cells(values: np.ndarray) -> list[str]:
    best = np.nanmax(values) if len(values) > 1 else np.inf
    return ["" if np.isnan(value) else (Bold if value == best else str)(f"{value:.1f}") for value in values]
