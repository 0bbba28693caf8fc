"""The runs behind a verdict, in absolute terms, since each training seed has an envelope of its own."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from trainsdc.analysis.plots import BAND, INK, new_figure, plain, tidy
from trainsdc.analysis.plots.ratios import SERIES
from trainsdc.analysis.tables.grouping import CONTROLS

LABELS = {"size": "|Dfinal|", "d_max": "Dmax", "r": "R at the next write-back"}


def plot_runs(panels: Mapping[str, pd.DataFrame], metrics: Sequence[str]) -> Figure:
    """A panel for each title and metric. The runs have a `row`, a `series`, and `spoiled`."""
    every = pd.concat(panels.values())
    rows = sorted(dict.fromkeys(every["row"]), key=lambda row: row in CONTROLS)
    series = [name for name in dict.fromkeys(every["series"]) if name]
    lines, columns = (len(panels), len(metrics)) if len(metrics) > 1 else (1, len(panels))
    figure = new_figure(9.5, 0.5 + lines * (0.75 + len(rows) * (0.13 + 0.08 * max(1, len(series)))))
    grid = iter(figure.subplots(lines, columns, sharey=True, squeeze=False).flat)
    for title, runs in panels.items():
        for metric in metrics:
            _draw(axes := next(grid), runs, metric, rows, series)
            axes.set_title(plain(title), fontsize=9)

    def mark(marker: str, colour: str, label: str, face: str | None = None) -> Line2D:
        return Line2D([], [], marker=marker, color=colour, markerfacecolor=face, label=label, linestyle="")

    handles = [mark(*SERIES[number % len(SERIES)], plain(name)) for number, name in enumerate(series)]
    handles.append(mark("|", INK, "one run; the mark is the median"))
    handles += [mark("o", INK, "most updates lost", "white")] * bool(every["spoiled"].any())
    handles += [mark("x", INK, "not finite, of how many")] * bool((every[list(metrics)] == np.inf).any(axis=None))
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False, fontsize=8.5)
    return figure


def _draw(axes: Axes, runs: pd.DataFrame, metric: str, rows: list[str], series: list[str]) -> None:
    """A value of 0 or less stands at the left edge."""
    shown = runs.loc[runs[metric].between(0, np.inf, inclusive="neither"), metric]
    low, high = (shown.min() / 2, shown.max() * 2) if len(shown) else (0.1, 10)
    for (row, name), cell in runs.groupby(["row", "series"], sort=False):
        number = series.index(name) if name else 0
        marker, colour = ("o", "#777777") if row in CONTROLS else SERIES[number % len(SERIES)]
        y = rows.index(row) + (0.76 * ((number + 0.5) / len(series) - 0.5) if name else 0)
        values = cell[metric].dropna().astype(float).clip(low, high)
        axes.plot(values, [y] * len(values), "|", color=colour, markersize=4, alpha=0.6, clip_on=False)
        face = "white" if cell["spoiled"].mean() > 0.5 else colour
        if values.median() < high:
            axes.plot(values.median(), y, marker, color=colour, markerfacecolor=face, markersize=5.5, clip_on=False)
        if infinite := (cell[metric] == np.inf).sum():
            axes.plot(high, y, "x", color=colour, markersize=6, clip_on=False)
            text = f"{infinite}/{len(cell)}"
            axes.annotate(text, (high, y), (5, 0), textcoords="offset points", fontsize=6.5, va="center")
    for row in (row for row in rows if row in CONTROLS):
        axes.axhspan(rows.index(row) - 0.5, rows.index(row) + 0.5, color=BAND, alpha=0.5, linewidth=0, zorder=0)
    axes.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel(LABELS.get(metric, metric), fontsize=9)
    axes.set_yticks(range(len(rows)), [plain(row) for row in rows])
    axes.set_yticks(np.arange(len(rows)) + 0.5, minor=True)
    axes.tick_params(axis="y", which="both", length=0)
    axes.grid(axis="y", which="minor", color="#eeeeee")
    tidy(axes)
