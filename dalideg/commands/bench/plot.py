"""Plot benchmark results: one panel per benchmark and size, and one bar per implementation."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dalideg.base.files import encode_figure

_PALETTE = ["#d62728", "#ff9896", "#1f77b4", "#2ca02c", "#9467bd", "#8c564b", "#17becf", "#7f7f7f"]


def plot_benchmarks(table: pd.DataFrame, title: str) -> bytes:
    """Return the bar charts of `table` as a PNG file."""
    panels = [panel for _, panel in table.fillna({"size": 0}).groupby(["job", "size"], sort=False)]
    if any(panel["job"].iloc[0] in ("alone", "whole") for panel in panels):
        panels = [panel for panel in panels if panel["job"].iloc[0] in ("alone", "whole")]
    column_count = min(len(panels), 3)
    row_count = -(-len(panels) // column_count)
    figure = Figure(figsize=(2 + 4.5 * column_count, 1 + 3.4 * row_count), layout="constrained")
    figure.suptitle(title, parse_math=False)
    implementations = list(dict.fromkeys(pd.concat(panels)["contender"]))
    bars: dict[str, Any] = {}
    for panel_number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        first_row = panel.iloc[0]
        groups = list(dict.fromkeys(panel["degradation"].fillna("")))
        names = list(dict.fromkeys(panel["contender"]))
        for index, name in enumerate(names):
            results = panel[panel["contender"] == name]
            x = (
                np.array([groups.index(group) for group in results["degradation"].fillna("")])
                + (index + 0.5) * 0.85 / len(names)
                - 0.425
            )
            errors = [results["median"] - results["low"], results["high"] - results["median"]]
            color = _PALETTE[implementations.index(name) % len(_PALETTE)]
            bars[name] = axes.bar(
                x, results["median"], 0.85 / len(names), yerr=errors, color=color, error_kw={"lw": 0.7}
            )
        size = f", {first_row['size']:g} px, batch {first_row['batch']:g}" if first_row["size"] else ""
        axes.set(yscale="log", ylabel=f"{first_row['unit']} (log scale)", title=first_row["job"] + size)
        axes.set_xticks(range(len(groups)), groups)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        bars.values(),
        bars,
        loc="outside lower center",
        ncols=min(len(bars), 2 * column_count + 2),
        frameon=False,
    )
    return encode_figure("png", figure, dpi=110)
