"""The one way in which D/E is drawn: a tick for each seed, a mark at their median, and the envelope."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator

from trainsdc.analysis.plots import BAND, BLUE, INK, ORANGE, plain, tidy
from trainsdc.analysis.stats.intervals import LEAST_FOR_LEVEL, median_interval
from trainsdc.analysis.store.schema import UNFINISHED

METRICS = {"d_max_norm": "Dmax / Emax", "d_final_norm": "Dfinal / Efinal"}
SERIES = (("o", BLUE), ("s", ORANGE), ("D", INK), ("^", "#777777"), ("v", BLUE), ("P", ORANGE))

# The row's label, the number of the series, and the runs, which differ only in their seed.
Cell = tuple[str, int, pd.DataFrame]


def draw_ratios(
    axes: Axes, rows: Sequence[str], cells: Sequence[Cell], column: str, absolute: bool = False, narrow: bool = False
) -> None:
    """`narrow` is for print: smaller marks, fewer numbers, and the median's interval in place of the seeds."""
    measured = [runs[column].dropna().abs() if absolute else runs[column].dropna() for _, _, runs in cells]
    finite = [value for values in measured for value in values if np.isfinite(value)]
    low, high = 0.0 if absolute else min([-1.0, *finite]) * 2, max([2.0, *finite]) * 3
    present = sorted({series for _, series, _ in cells})
    size = 3.5 if narrow else 5.5
    axes.axvspan(max(low, -1), 1, color=BAND, linewidth=0)
    for (label, series, runs), values in zip(cells, measured, strict=True):
        marker, colour = SERIES[series % len(SERIES)]
        y = rows.index(label) + 0.76 * ((present.index(series) + 0.5) / len(present) - 0.5)
        if len(values) > 1 and narrow:
            median = median_interval(values)
            axes.plot([min(median.low, high), min(median.high, high)], [y, y], color=colour, linewidth=0.8)
        elif len(values) > 1:
            axes.plot(values.clip(upper=high), [y] * len(values), "|", color=colour, markersize=4, alpha=0.7)
        if len(values) and np.isfinite(values.median()):
            face = "white" if runs["saturated"].mean() > 0.5 else colour
            axes.plot(values.median(), y, marker, color=colour, markerfacecolor=face, markersize=size, clip_on=False)
        if diverged := (runs["status"] == "diverged").sum():
            axes.plot(high, y, "x", color=colour, markersize=size + 0.5)
            axes.annotate(
                f"{diverged}/{runs['d_final'].count()}",
                (high, y),
                (5, 0),
                textcoords="offset points",
                fontsize=6.5,
                va="center",
            )
        elif runs["nonfinite_steps"].sum():
            axes.plot(1, y, "+", color=colour, markersize=5, transform=axes.get_yaxis_transform(), clip_on=False)
        if note := _absent(runs, column):
            axes.text(0.01, y, note, fontsize=7, va="center", transform=axes.get_yaxis_transform())
    axes.set_xscale("symlog", linthresh=1, linscale=0.6)
    decades = 10.0 ** np.arange(0, np.log10(max(high * 2.5, -low)))
    numbered = decades[:: int(1 + np.log10(high) // (3 if narrow else 6))]
    axes.xaxis.set_major_locator(FixedLocator([*-numbered[narrow:], 0, *numbered]))
    axes.xaxis.set_minor_locator(FixedLocator([*-decades, *decades]))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x < 1e3 else f"$10^{{{np.log10(x):.0f}}}$")
    axes.set(xlim=(low, high * 2.5), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), [plain(name) for name in rows])
    axes.set_yticks(np.arange(len(rows)) + 0.5, minor=True)
    axes.tick_params(axis="y", which="both", length=0)
    axes.grid(axis="y", which="minor", color="#eeeeee")
    tidy(axes)


def ratio_legend(
    figure: FigureBase, series: Sequence[tuple[int, str]], shown: Sequence[pd.DataFrame], narrow: bool = False
) -> None:
    def mark(marker: str, colour: str, label: str, **style: Any) -> Line2D:
        return Line2D([], [], marker=marker, color=colour, label=label, **{"linestyle": "", **style})

    runs = pd.concat(shown)
    handles: list[Any] = [mark(*SERIES[number % len(SERIES)], plain(name)) for number, name in series]
    handles.append(Patch(color=BAND, label="clean envelope"))
    if runs["fault_seed"].nunique() > 1:
        sure = runs.groupby(["module", "phase"])["d_final"].count().min() >= LEAST_FOR_LEVEL
        bar = mark("", INK, "median's 95% interval" if sure else "interval (few seeds)", linestyle="-", linewidth=0.8)
        handles.append(bar if narrow else mark("|", INK, "one seed; the mark is the median"))
    if runs["saturated"].any():
        handles.append(
            mark("o", INK, "saturated" if narrow else "saturated: most faulty updates lost", markerfacecolor="white")
        )
    if runs.loc[runs["status"] == "ok", "nonfinite_steps"].sum():
        handles.append(mark("+", INK, "had non-finite losses" if narrow else "at the edge: had non-finite losses"))
    if (runs["status"] == "diverged").any():
        handles.append(mark("x", INK, "diverged, of how many"))
    small: dict[str, Any] = {"ncols": 2, "fontsize": 7, "markerscale": 0.65, "handlelength": 1.2, "columnspacing": 1}
    layout = small if narrow else {"ncols": 4, "fontsize": 8.5}
    figure.legend(handles=handles, loc="outside lower center", frameon=False, **layout)


def _absent(runs: pd.DataFrame, column: str) -> str:
    if unfinished := runs["status"].isin(UNFINISHED).sum():
        return f"{unfinished} unfinished"
    if halted := (runs["status"] == "halted").sum():
        return f"{halted} halted"
    return "E too small" if runs[column].isna().any() else ""
