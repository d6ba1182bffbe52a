"""Plots of a metric against the degradation level, and heat maps over two levels."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from dalideg.degradations.level_range import LevelRange
from dalideg.degradations.registry import DEGRADATIONS
from dalideg.degradations.syntax import REPLAY_UNIT, parse_chain

METRIC_LABELS = {
    "top1": "top-1 accuracy",
    "top3": "top-3 accuracy",
    "feature_ssim": "SSIM of feature maps",
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
    "ms_ssim": "MS-SSIM",
    "agreement": "agreement",
    "cosine": "cosine to the clean embedding",
    "auc": "AUC",
    "balanced_accuracy": "balanced accuracy",
    "confidence": "mean confidence",
    "ece": "calibration error (ECE)",
    "map": "mAP",
    "map_50": "mAP at IoU 0.5",
    "miou": "mIoU",
    "f1": "F1",
    "lpips": "LPIPS",
}
LOSSLESS_PSNR = 60
FRACTION_METRICS = (
    "top1",
    "top3",
    "top5",
    "agreement",
    "auc",
    "balanced_accuracy",
    "confidence",
    "ece",
    "average_precision",
    "map",
    "map_50",
    "miou",
    "pixel_accuracy",
    "f1",
)
INPUT_STYLE = {"color": "0.45", "linestyle": "--"}
without_mathtext = rc_context({"text.parse_math": False})  # a decorator: $ in a label stays literal


class CurveLine(NamedTuple):
    label: str
    points: pd.DataFrame  # level, value, low and high. The clean image's level is NaN.
    style: dict[str, Any]


def remove_directories(text: str) -> str:
    """Reduce each absolute path in `text` to its file name, so that a shared page does not reveal it."""
    return re.sub(r"""(?<![^\s='"\[])/(?:[^/'"=]*[^/'"=\s]/)+""", "", text)


def replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def get_metric_label(metric: str) -> str:
    if metric.startswith("tpr_at_fpr_"):
        return f"TPR at an FPR of {metric.rpartition('_')[2]}"
    return METRIC_LABELS.get(metric) or replace_unprintable(metric.replace("_", " "))


def is_fraction(metric: str) -> bool:
    """Return whether `metric` is from 0 to 1, and so is shown in percent."""
    return metric in FRACTION_METRICS or metric.startswith("tpr_at_fpr_")


def get_metric_heading(metric: str) -> str:
    """Return the label of `metric` with its unit, for an axis or a table."""
    return (get_metric_label(metric) + " (%)" * is_fraction(metric)).replace(") (", ", ")


def format_number(value: float, metric: str, sign: str = "") -> str:
    """Format a score, or a difference of scores, in the unit of `get_metric_heading`. NaN is empty."""
    digits = 1 if is_fraction(metric) else 2 if metric.endswith("psnr") else 3
    return "" if np.isnan(value) else f"{value * (100 if is_fraction(metric) else 1):{sign}z.{digits}f}"


def set_score_ticks(axis: Any, metric: str) -> None:
    if is_fraction(metric):
        axis.set_major_formatter(lambda value, _: f"{100 * value:z.4g}")


def format_level(scale: LevelRange, level: float) -> str:
    """Return a level with its unit, as in "quality 30"."""
    return "the replay" if scale.unit == REPLAY_UNIT else f"{scale.unit} {level:g}"


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "-.", ":")[index // 10 % 3]}


def drop_lossless_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop rows whose `input_psnr` is LOSSLESS_PSNR or more, unless all are. They dominate the y axis."""
    if "input_psnr" in rows and rows["input_psnr"].min() < LOSSLESS_PSNR:
        return rows[rows["input_psnr"] < LOSSLESS_PSNR]
    return rows


def extract_points(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    rows = drop_lossless_rows(rows)
    low, high = (rows.get(f"{metric}_{end}", rows[metric]) for end in ("low", "high"))
    return pd.DataFrame({"level": rows["level"], "value": rows[metric], "low": low, "high": high})


def build_input_lines(rows: pd.DataFrame, metric: str) -> list[CurveLine]:
    """Return the curve of a restorer's unrestored input, or an empty list for other tasks."""
    name = f"input_{metric}"
    return [CurveLine("input", extract_points(rows, name), INPUT_STYLE)] if name in rows else []


def get_axis_label(scale: LevelRange) -> str:
    if scale.unit == REPLAY_UNIT:
        return replace_unprintable(scale.name)
    return textwrap.fill(f"{scale.name}{':' if '=' in scale.name else ''} {scale.unit}", 48)


def style_axes(axes: Any) -> None:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def draw_curves(axes: Any, scale: LevelRange, lines: list[CurveLine], metric: str) -> dict[str, Any]:
    """Draw `lines` by increasing severity, with a diamond for clean images. Return the legend handles."""
    levels = pd.concat([line.points["level"] for line in lines]).dropna().tolist() or [0.0]
    mildest, strongest = (max(levels), min(levels)) if scale.is_descending else (min(levels), max(levels))
    span = (strongest - mildest) or (scale.grid and scale.grid[-1] - scale.grid[0]) or 1
    has_clean = any(line.points["level"].isna().any() for line in lines)
    clean_x = mildest - (0.15 if strongest != mildest else 0.5) * span * has_clean
    handles = {}
    for label, points, style in lines:
        clean = points[points["level"].isna()]
        degraded = points[points["level"].notna()]
        marker = "." if len(degraded) <= 25 else ""
        (handles[replace_unprintable(label)],) = axes.plot(
            degraded["level"], degraded["value"], marker=marker, **style
        )
        axes.fill_between(
            degraded["level"], degraded["low"], degraded["high"], color=style["color"], alpha=0.18, lw=0
        )
        if len(degraded) == 1:  # a band would have no width
            axes.vlines(degraded["level"], degraded["low"], degraded["high"], style["color"], alpha=0.3, lw=5)
        axes.plot([clean_x] * len(clean), clean["value"], "D", color=style["color"], markersize=5)
    margin = (0.05 if strongest != mildest else 0.25) * span
    axes.set_xlim(clean_x - margin, strongest + margin)
    ticks = [
        tick
        for tick in axes.get_xticks()
        if -0.025 <= (tick - mildest) / span <= 1.02
        and scale.grid
        and scale.valid[0] <= tick <= scale.valid[1]
        and not (scale.spacing and tick % 1)
    ]
    clean_tick = {clean_x: "as given" if metric in ("psnr", "ssim") else "clean"} if has_clean else {}
    if (
        len(set(levels)) <= 6
        and scale.grid
        and min(np.diff(sorted(set(levels))), default=abs(span)) > abs(span) / 12
    ):
        ticks = sorted(set(levels))
    tick_labels = clean_tick | {
        tick: REPLAY_UNIT if scale.unit == REPLAY_UNIT else f"{tick:g}" for tick in ticks
    }
    axes.set_xticks(list(tick_labels), list(tick_labels.values()))
    axes.set(xlabel=get_axis_label(scale), ylabel=get_metric_heading(metric))
    set_score_ticks(axes.yaxis, metric)
    style_axes(axes)
    return handles


def draw_grid(axes: Any, rows: pd.DataFrame, metric: str) -> None:
    """Draw a heat map of one chain's `rows`, with the mildest corner at the top left."""
    table = rows.dropna(subset="level").pivot(index="level", columns="level2", values=metric)
    steps = parse_chain(rows["degradation"].iloc[0]).steps
    for axis, name in enumerate(step.name for step in steps if not step.is_fixed):
        entry = DEGRADATIONS.get(name)  # None for a plugin that is not loaded
        table = table.sort_index(axis=axis, ascending=not (entry and entry.is_descending))  # type: ignore[call-overload]
        plot_axis = (axes.yaxis, axes.xaxis)[axis]
        tick_indices = range(0, table.shape[axis], table.shape[axis] // 13 + 1)
        plot_axis.set_ticks(tick_indices, [f"{table.axes[axis][index]:g}" for index in tick_indices])
        plot_axis.set_label_text(f"{name} {entry.unit if entry else 'level'}")
    image = axes.imshow(table, aspect="auto")
    set_score_ticks(axes.figure.colorbar(image, ax=axes, label=get_metric_heading(metric)).long_axis, metric)
    for (row, column), value in np.ndenumerate(table.to_numpy()) if max(table.shape) <= 10 else ():
        text = format_number(value, metric)
        axes.text(
            column, row, text, ha="center", va="center", size=7, color="k" if image.norm(value) > 0.6 else "w"
        )


@without_mathtext
def plot_sweep(
    curve: pd.DataFrame, grid: pd.DataFrame | None, scales: Mapping[str, LevelRange], metric: str, label: str
) -> Figure:
    """Return a figure with one panel for each degradation's curve and each grid."""
    grids = {} if grid is None else dict(list(grid.groupby("degradation", sort=False)))
    curves = [
        degradation_rows
        for name, degradation_rows in curve.groupby("degradation", sort=False)
        if len(degradation_rows) > 1 or name not in grids
    ]
    panel_count = len(curves) + len(grids)
    column_count = min(panel_count, 2 if panel_count <= 6 else 3)
    row_count = -(-panel_count // column_count)
    figure = Figure(figsize=(1 + 5.5 * column_count, 4 * row_count), layout="constrained")
    panels = (figure.add_subplot(row_count, column_count, index) for index in range(1, panel_count + 1))
    for degradation_rows, axes in zip(curves, panels, strict=False):
        lines = [
            CurveLine(label, extract_points(degradation_rows, metric), get_line_style(0)),
            *build_input_lines(degradation_rows, metric),
        ]
        handles = draw_curves(axes, scales[degradation_rows["degradation"].iloc[0]], lines, metric)
        axes.legend(handles.values(), handles, frameon=False)
    for degradation_rows, axes in zip(grids.values(), panels, strict=True):
        draw_grid(axes, degradation_rows, metric)
    return figure
