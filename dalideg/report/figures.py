"""The report's plots."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dalideg.evaluation.plots import (
    CurveLine,
    build_input_lines,
    draw_curves,
    draw_grid,
    drop_lossless_rows,
    extract_points,
    get_line_style,
    get_metric_heading,
    set_score_ticks,
    style_axes,
)
from dalideg.report.series import Section, Series
from dalideg.runs.examples import read_crops

MILD_LEVEL_FRACTION = 0.4
PANEL_SIZE = (4.3, 3.0)  # in inches; its text stays legible on a 390 px screen
LEGEND_LINE_LENGTH = 48
MAX_DETAILED_SERIES = 6  # the number of series that get a heat map or example crops


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def _compute_points(series: Series, metric: str) -> pd.DataFrame:
    """Return the curve's points: with one seed its interval, and otherwise mean and std over seeds."""
    if len(series.runs) == 1:
        return extract_points(series.curves[0], metric)
    curves = list(map(drop_lossless_rows, series.curves))
    values = np.array([curve[metric] for curve in curves])
    mean = values.mean(0)
    std = values.std(0, ddof=1)
    return pd.DataFrame(
        {"level": curves[0]["level"].to_numpy(), "value": mean, "low": mean - std, "high": mean + std}
    )


def _get_low_severity_levels(section: Section) -> tuple[float, ...]:
    return section.scale.grid[: round(MILD_LEVEL_FRACTION * len(section.scale.grid))]


def _create_panel() -> tuple[Figure, Any]:
    figure = Figure(figsize=PANEL_SIZE, layout="constrained")
    return figure, figure.add_subplot()


def _add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    columns = int(np.clip(11 * figure.get_figwidth() // (max(map(len, handles)) + 7), 1, 3))
    labels = [textwrap.fill(label, LEGEND_LINE_LENGTH, max_lines=3) for label in handles]
    figure.legend(
        handles.values(), labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    figure.set_figheight(
        figure.get_figheight() + 0.2 * -(-sum(label.count("\n") + 1 for label in labels) // columns)
    )


def _build_lines(section: Section, metric: str, styles: dict[str, Any]) -> list[CurveLine]:
    lines = [
        CurveLine(series.label, _compute_points(series, metric), styles[series.label])
        for series in section.series
        if series.has_metric(metric)
    ]
    return lines + build_input_lines(section.series[0].curves[0], metric)


def _plot_curves(
    section: Section, metric: str, styles: dict[str, Any], low_severity_only: bool = False
) -> Figure:
    """Plot `metric` against the level for each series."""
    lines = _build_lines(section, metric, styles)
    if section.metric == "top1" and metric == "psnr":
        lines = [line._replace(points=line.points.dropna()) for line in lines]
    if low_severity_only:
        low_severity_levels = _get_low_severity_levels(section)
        lines = [
            line._replace(points=line.points[line.points["level"].isin([np.nan, *low_severity_levels])])
            for line in lines
        ]
    figure, axes = _create_panel()
    _add_legend(figure, draw_curves(axes, section.scale, lines, metric))
    return figure


def _plot_calibration(section: Section, styles: dict[str, Any]) -> Figure:
    lines = []
    for series in section.series:
        if series.has_metric("confidence"):
            for metric, extra_style in (("top1", {}), ("confidence", {"linestyle": "--"})):
                points = _compute_points(series, metric)
                lines.append(
                    CurveLine(
                        series.label + " " * bool(extra_style),
                        points.assign(low=points["value"], high=points["value"]),
                        styles[series.label] | extra_style,
                    )
                )
    figure, axes = _create_panel()
    handles = draw_curves(axes, section.scale, lines, "top1")
    axes.set_ylabel("accuracy, dashed confidence (%)")
    _add_legend(figure, {label: handle for label, handle in handles.items() if label in styles})
    return figure


def _assign_styles(section: Section, color_indices: dict[str, int]) -> dict[str, Any]:
    """Return a style per label. `color_indices` keeps colors stable until the palette is exhausted."""
    labels = [series.label for series in section.series]
    if len({*color_indices, *labels}) > 10:
        color_indices.clear()
    return {label: get_line_style(color_indices.setdefault(label, len(color_indices))) for label in labels}


def get_score_limits(sections: Sequence[Section]) -> tuple[float, float] | None:
    """Return y-axis limits that contain the main curves of all `sections`, so that their plots compare."""
    points = [
        line.points[["low", "value", "high"]].to_numpy(float)
        for section in sections
        for line in _build_lines(section, section.metric, defaultdict(dict))
    ]
    values = np.concatenate(points)
    values = values[np.isfinite(values)]
    if len(sections) < 2 or not len(values) or not np.ptp(values):
        return None
    return values.min() - 0.05 * np.ptp(values), values.max() + 0.05 * np.ptp(values)


def _plot_trade_off(section: Section, styles: dict[str, Any]) -> Figure:
    (figure, axes) = _create_panel()
    handles = {}
    for index, series in enumerate(section.series):
        x, y = (
            series.compute_seed_means(section.spans[name], section.metric)
            for name in ("clean", section.worst_column)
        )
        error_bars = {"xerr": x.std(ddof=1), "yerr": y.std(ddof=1)} if len(x) > 1 else {}
        marker = "osD^vP"[index % 6]
        color = styles[series.label]["color"]
        handles[series.label] = axes.errorbar(
            x.mean(), y.mean(), marker=marker, color=color, ls="", **error_bars
        )
    name = get_metric_heading(section.metric)
    axes.set(xlabel=f"{name}, clean", ylabel=f"{name},\n{section.describe_column(section.worst_column)}")
    for axis in (axes.xaxis, axes.yaxis):
        set_score_ticks(axis, section.metric)
    axes.margins(0.12)
    style_axes(axes)
    _add_legend(figure, handles)
    return figure


def _plot_heat_maps(section: Section) -> Iterator[Plot]:
    for number, series in enumerate(section.series[:MAX_DETAILED_SERIES], 1):
        grids = [run.sweep.grid for run in series.runs if run.sweep.grid is not None]
        rows = pd.concat(grids) if grids else pd.DataFrame({"degradation": []})
        if (rows := rows[rows["degradation"] == section.scale.name]).empty:
            continue
        cells = rows.groupby(["degradation", "level", "level2"])[section.metric]
        means = cells.mean().where(cells.size() == cells.size().max())
        figure, axes = _create_panel()
        draw_grid(axes, means.reset_index(), section.metric)
        yield Plot(
            f"grid{number}", f"{series.label}, at each pair of levels. Seeds: {cells.size().max()}.", figure
        )


def _plot_crops(section: Section) -> Iterator[Plot]:
    for number, series in enumerate(section.series[:MAX_DETAILED_SERIES], 1):
        stored = read_crops(series.runs[0].sweep.directory)
        if not (
            crops := {
                caption: images for (name, caption), images in stored.items() if name == section.scale.name
            }
        ):
            continue
        figure = Figure(figsize=(PANEL_SIZE[0], 0.3 + 1.4 * len(crops)), layout="constrained")
        grid = figure.subplots(len(crops), 3, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for axes_row, (caption, images) in zip(grid, crops.items(), strict=True):
            axes_row[0].set_ylabel(caption, fontsize=9)
            for axes, image in zip(axes_row, images, strict=True):
                axes.imshow(image, interpolation="none")
        for axes, title in zip(grid[0], ("input", "restored", "target"), strict=True):
            axes.set_title(title, fontsize=10)
        yield Plot(f"crops{number}", f"{series.label}: before and after.", figure)


def _describe_bands(section: Section) -> str:
    meanings = {
        "one sd over seeds" if len(series.runs) > 1 else "the 95% interval": None
        for series in section.series
        if len(series.runs) > 1 or series.has_metric(f"{section.metric}_low")
    }
    if len(meanings) > 1:
        return " Bands are one sd over seeds, or with one seed the 95% interval."
    return "".join(f" Bands are {meaning}." for meaning in meanings)


def build_section_plots(
    section: Section,
    colors: dict[str, int],
    include_images: bool = True,
    main_plots_only: bool = False,
    score_limits: tuple[float, float] | None = None,
) -> Iterator[Plot]:
    """Yield the plots that apply to the section's metrics and levels."""
    labels = [series.label for series in section.series]
    styles = _assign_styles(section, colors)
    levels = {level for series in section.series for level in series.levels}
    if levels:
        figure = _plot_curves(section, section.metric, styles)
        if score_limits:
            figure.axes[0].set_ylim(score_limits)
        yield Plot("curves", f"Diamonds are clean images.{_describe_bands(section)}", figure)
        if section.metric == "top1" and any(series.has_metric("confidence") for series in section.series):
            caption = "Where the dashed line is above the solid one, the model fails confidently."
            yield Plot("calibration", caption, _plot_calibration(section, styles))
    if levels and not main_plots_only:
        if len(levels.intersection(_get_low_severity_levels(section))) >= 4 and len(labels) > 1:
            yield Plot(
                "mild",
                "The lowest severities.",
                _plot_curves(section, section.metric, styles, low_severity_only=True),
            )
        if len(labels) > 1 and section.worst_column != "clean" and not section.is_label_free:
            yield Plot(
                "trade-off", "The trade-off: up and to the right is better.", _plot_trade_off(section, styles)
            )
        for metric, caption in (
            ("top3", "Top-3."),
            ("auc", "The area under the ROC curve."),
            ("feature_ssim", "How like its clean feature maps a layer's degraded ones are."),
            ("psnr", "How visible the attack is."),
            ("ssim", "SSIM."),
            ("lpips", "LPIPS: lower is better."),
        ):
            if metric != section.metric and any(series.has_metric(metric) for series in section.series):
                yield Plot(metric, caption, _plot_curves(section, metric, styles))
    yield from _plot_heat_maps(section)
    if include_images:
        yield from _plot_crops(section)
