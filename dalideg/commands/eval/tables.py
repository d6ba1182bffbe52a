"""Print the result tables of `dalideg eval`."""

import pandas as pd

from dalideg.runs.corruption_performance import PerformanceTable
from dalideg.runs.intervals import compute_interval_means
from dalideg.runs.sweeps import Sweep
from dalideg.tasks.classify.mce import ErrorTable

_MAX_PRINTED_ROWS = 45


def print_table(table: pd.DataFrame) -> None:
    print(table.to_string(index=False, float_format="{:.4f}".format, na_rep="-"), end="\n\n")


def print_errors(label: str, table: ErrorTable) -> None:
    legend = " (* a corruption type seen in training)" if table.errors["trained_on"].any() else ""
    print(f"{label}: error by severity{legend}")
    print_table(table.wide_table)
    print(table.verdict)


def print_performance(label: str, table: PerformanceTable) -> None:
    print(f"{label}: {table.summary['metric']} by severity")
    print_table(table.wide_table)
    print(table.verdict)


def print_scores(rows: pd.DataFrame, saved: Sweep) -> None:
    """Print each level's scores if `rows` is short, then the mean over each fully swept interval."""
    if len(rows) <= _MAX_PRINTED_ROWS:
        metric_columns = [name for name in rows.loc[:, "n":].columns[1:] if name not in _HIDDEN_COLUMNS]
        levels = {
            str(name): rows[name].map("{:g}".format).replace("nan", "clean")
            for name in rows.filter(like="level")
        }
        print_table(rows.filter(["degradation", *levels, *metric_columns]).assign(**levels))
    intervals = compute_interval_means(saved.curve, saved.scales)
    swept_intervals = intervals[intervals["degradation"].isin(rows["degradation"])]
    swept_intervals = swept_intervals[
        swept_intervals.duplicated("degradation", keep=False)
    ]  # drop degradations with only the clean row
    if len(swept_intervals):
        print_table(swept_intervals)


_HIDDEN_COLUMNS = (
    "top3",
    "top5",
    "loss",
    "top1_low",
    "top1_high",
    "agreement_low",
    "agreement_high",
    "map_low",
    "map_high",
    "miou_low",
    "miou_high",
    "confidence",
    "ms_ssim",
    "input_ms_ssim",
)
