"""Mean and relative performance under corruption (mPC and rPC), as in Michaelis et al. (2019)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from dalideg.degradations.corruptions import STANDARD_CORRUPTIONS
from dalideg.degradations.corruptions.constants import PROFILES
from dalideg.runs.sweeps import Sweep, get_main_metric

PERFORMANCE_METRICS = ("map", "miou")
_SEVERITIES = range(1, 6)


class PerformanceTable(NamedTuple):
    scores: pd.DataFrame  # corruption, severity, n and the main metric
    summary: dict[str, Any]

    @property
    def wide_table(self) -> pd.DataFrame:
        """The scores with a row per corruption, and a column per severity and for their mean."""
        table = self.scores.pivot_table(self.summary["metric"], "corruption", "severity", sort=False)
        means = table.reindex(columns=_SEVERITIES).mean(axis=1, skipna=False)
        return table.rename_axis(columns=None).assign(mean=means).reset_index()

    @property
    def verdict(self) -> str:
        summary = self.summary
        if summary["mpc"] is None:
            return f"No mPC, since these lack a severity: {', '.join(summary['missing'])}"
        relative = "" if summary["rpc"] is None else f", rPC {100 * summary['rpc']:.1f}%"
        return (
            f"Clean {summary['metric']} {100 * summary['clean']:.1f}, "
            f"mPC {100 * summary['mpc']:.1f}{relative}, "
            f"on {summary['images']:,} images corrupted as {summary['profile']}"
        )


def iterate_performance_tables(sweep: Sweep) -> Iterator[PerformanceTable]:
    """Yield a table for each corruption profile in `sweep`, if its main metric is mAP or mIoU."""
    curve = sweep.curve
    metric = get_main_metric(curve)
    for profile in PROFILES if metric in PERFORMANCE_METRICS else ():
        rows = curve[curve["degradation"].str.fullmatch(rf"{profile}/\w+") & (curve["step"] > 0)]
        if rows.empty:
            continue
        scores = rows.assign(
            corruption=rows["degradation"].str.removeprefix(f"{profile}/"), severity=rows["level"].astype(int)
        )[["corruption", "severity", "n", metric]]
        standard = scores.pivot_table(metric, "corruption", "severity").reindex(
            index=STANDARD_CORRUPTIONS, columns=_SEVERITIES
        )
        missing = standard.index[standard.isna().any(axis=1)].tolist()
        clean = float(curve[metric].iloc[0])
        mpc = None if missing else float(standard.to_numpy().mean())
        summary = {
            "metric": metric,
            "clean": clean,
            "mpc": mpc,
            "rpc": mpc / clean if mpc is not None and clean else None,
            "missing": missing,
            "images": int(scores["n"].max()),
            "profile": profile,
        }
        yield PerformanceTable(scores, summary)
