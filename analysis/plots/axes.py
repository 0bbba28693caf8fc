"""A metric along a setting: medians over seeds with their intervals, and a mark for every run that has no place."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from trainsdc.analysis.plots import BAND, BLUE, INK, ORANGE, new_figure, plain, tidy
from trainsdc.analysis.stats.intervals import LEAST_FOR_LEVEL
from trainsdc.analysis.tables.axes import Axis, Line, metric_values, point, points, runs_by_place
from trainsdc.analysis.tables.readable import HEADINGS

_NUMBERED_TICKS = 12
_MARKERS, _DASHES = "osD^vP<", ("-", "--", ":", "-.")
_COLOURS = (BLUE, ORANGE, INK, "#777777", "#1b9e77", "#a6449a")
# Above the frame, with a count: the column that has it, the mark, and its meaning.
_FLAGS = (
    ("diverged", "\N{MULTIPLICATION SIGN}", "diverged, of how many"),
    ("with_nonfinite", "+", "had non-finite losses"),
    ("no_value", "?", "no value"),
)


def plot_along(axis: Axis, metrics: Sequence[str]) -> Figure:
    """A panel for each of the axis's panels and each metric. Those of one metric share their scale."""
    panels = list(product(dict.fromkeys(line.panel for line in axis.lines), metrics))
    labels = list(dict.fromkeys(line.label for line in axis.lines))
    styles = {label: _style(number, joined=bool(axis.numbers())) for number, label in enumerate(labels)}
    crowded, table = len(labels) * len(axis.places) > 30, pd.concat(points(axis, metric) for metric in metrics)
    columns = 1 if crowded else min(2, len(panels))
    rows, width = -(-len(panels) // columns), 9.5 if columns > 1 or crowded else 7
    figure, letters = new_figure(width, 1), int(14 * width / columns)
    upright = len(labels) > 1 or len(axis.places) > 6
    for position, (panel, metric) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, position)
        values = metric_values(axis.runs, metric)
        at, gap = _set_x(axes, axis, letters)
        _set_y(axes, metric, values)
        for line in (line for line in axis.lines if line.panel == panel):  # Side by side, so that no bar hides another.
            shift = gap * (labels.index(line.label) - (len(labels) - 1) / 2) * min(0.12, 0.75 / len(labels))
            moved = {place: x * np.exp(shift) if axes.get_xscale() == "log" else x + shift for place, x in at.items()}
            _draw_line(axes, axis, line, moved, values, metric, styles[line.label], upright)
        flags = max((len(text.get_text()) if upright else 2 for text in axes.texts), default=0)
        axes.set_title(plain(panel, letters), fontsize=8.5, pad=6 + 4.5 * flags)
        tidy(axes)
    omitted = f"; {len(axis.left_out)} runs of other settings are not drawn" * bool(len(axis.left_out))
    figure.suptitle(title := plain(axis.title + omitted, int(11 * width)), fontsize=10)
    text_lines = _legend(figure, styles, table, metrics) + title.count("\n")
    slanted = any(tick.get_rotation() for tick in axes.get_xticklabels())
    figure.set_figheight(0.5 + rows * (3.1 + 0.7 * slanted + 0.3 * bool(_flags(table))) + 0.19 * text_lines)
    return figure


def _style(number: int, joined: bool) -> dict[str, Any]:
    """A line between categories would suggest values in between."""
    dashes = _DASHES[number // len(_COLOURS) % len(_DASHES)] if joined else ""
    return {"marker": _MARKERS[number % len(_MARKERS)], "color": _COLOURS[number % len(_COLOURS)], "linestyle": dashes}


def _set_x(axes: Axes, axis: Axis, width: int) -> tuple[dict[str, float], float]:
    """Returns each place's coordinate, and the least gap between two on the scale.

    Values that grow by factors get a logarithmic scale, or if one of them is 0, even steps.
    """
    numbers, ticks = np.array(axis.numbers() or []), [plain(place, 24) for place in axis.places]
    logarithmic = len(numbers) > 0 and numbers[0] >= 0 and _grows_by_factors(numbers[numbers > 0])
    if not len(numbers) or (logarithmic and numbers[0] == 0):
        numbers, logarithmic = np.arange(len(ticks), dtype=float), False
    on_scale = np.log(numbers) if logarithmic else numbers
    gap = float(np.diff(on_scale).min()) if len(numbers) > 1 else 1.0
    margin = max(0.4 * gap, 0.04 * np.ptp(on_scale))
    limits = np.array([on_scale[0] - margin, on_scale[-1] + margin])
    axes.set(xscale="log" if logarithmic else "linear", xlim=np.exp(limits) if logarithmic else limits)
    if len(ticks) <= _NUMBERED_TICKS or not axis.numbers() or list(numbers) != axis.numbers():
        crowded = max(map(len, ticks)) * (np.ptp(limits) / gap) > 0.7 * width
        axes.set_xticks(numbers, ticks, rotation=40 if crowded else 0, ha="right" if crowded else "center")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(plain(axis.name, width // 2 + 10))
    return dict(zip(axis.places, numbers, strict=True)), gap


def _grows_by_factors(numbers: np.ndarray) -> bool:
    """Whether they span a factor of 8, and are more evenly spread as logarithms."""
    if len(numbers) < 3 or numbers[-1] < 8 * numbers[0]:
        return False
    as_logs, as_they_are = (np.diff(values).min() / np.ptp(values) for values in (np.log(numbers), numbers))
    return bool(as_logs > as_they_are)


def _set_y(axes: Axes, metric: str, values: pd.Series) -> None:
    finite, ratio = values[np.isfinite(values)].to_numpy(), metric.endswith("_norm")
    shown = np.append(finite, [0, 1]) if ratio or not len(finite) else finite
    sizes = abs(shown[shown != 0])
    if ratio and sizes.max() > 20:
        axes.set_yscale("symlog", linthresh=1, linscale=0.6)
    elif not ratio and len(sizes) and sizes.max() > 30 * sizes.min() and shown.min() > 0:
        axes.set_yscale("log")
    elif not ratio and len(sizes) and sizes.max() > 30 * np.median(sizes):
        axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(np.median(sizes))))
    scale = axes.yaxis.get_transform()
    low, high = scale.transform(np.array([shown.min(), shown.max()]))
    margin = 0.07 * ((high - low) or abs(high) or 1)
    axes.set_ylim(*scale.inverted().transform(np.array([low - margin, high + margin])))
    if ratio:
        axes.axhspan(-1 if shown.min() < 0 else 0, 1, color=BAND, linewidth=0)
    axes.set_ylabel(HEADINGS.get(metric, metric))


def _draw_line(
    axes: Axes,
    axis: Axis,
    line: Line,
    at: dict[str, float],
    values: pd.Series,
    metric: str,
    style: dict[str, Any],
    upright: bool,
) -> None:
    top, colour, medians = axes.get_ylim()[1], style["color"], {}
    for place, runs in runs_by_place(axis, line).items():
        x, own = at[place], values[runs.index]
        found = point(runs, own, metric)
        medians[x] = found[metric]
        if found["seeds"] > 1:
            axes.plot([x] * len(own), own, "_", color=colour, markersize=5, alpha=0.5)
            axes.plot([x, x], np.minimum([found[f"{metric}_low"], found[f"{metric}_high"]], top), color=colour, lw=1)
        if np.isfinite(found[metric]):
            face = "white" if found["saturated"] > found["seeds"] / 2 else colour
            axes.plot(x, found[metric], style["marker"], color=colour, markerfacecolor=face, markersize=5.5, zorder=3)
        found["with_nonfinite"] = int((runs.loc[runs["status"] == "ok", "nonfinite_steps"] > 0).sum())
        if text := " ".join(f"{sign}{found[column]}/{len(runs)}" for column, sign, _ in _FLAGS if found[column]):
            font: dict[str, Any] = {"fontsize": 7, "color": colour, "ha": "center", "rotation": 90 * upright}
            axes.annotate(text, (x, 1), (0, 3), axes.get_xaxis_transform(), "offset points", va="bottom", **font)
    axes.plot(list(medians), list(medians.values()), color=colour, linestyle=style["linestyle"], linewidth=1.1)


def _flags(table: pd.DataFrame) -> list[tuple[str, str, str]]:
    counts = table.assign(with_nonfinite=table["with_nonfinite"] > table["diverged"])
    return [flag for flag in _FLAGS if counts[flag[0]].any()]


def _legend(figure: Figure, styles: dict[str, dict[str, Any]], table: pd.DataFrame, metrics: Sequence[str]) -> int:
    """Returns its height, in lines of text."""

    def mark(marker: str, label: str, **style: Any) -> Line2D:
        return Line2D([], [], marker=marker, color=INK, linestyle="", label=label, **style)

    handles: list[Any] = [
        Line2D([], [], label=plain(label, int(13 * figure.get_figwidth())), **style)
        for label, style in styles.items()
        if label
    ]
    seeds = table.loc[table["seeds"] > 0, "seeds"]
    if len(seeds):
        count = f"{seeds.min()}" if seeds.nunique() == 1 else f"{seeds.min()} to {seeds.max()}"
        bar = "95% interval" if seeds.min() >= LEAST_FOR_LEVEL else "range"
        bar = f"95% interval (under {LEAST_FOR_LEVEL}, range)" if seeds.min() < LEAST_FOR_LEVEL <= seeds.max() else bar
        several = mark("|", f"median of {count} seeds, and {bar}", markersize=11)
        handles += [several, mark("_", "one seed")] if seeds.max() > 1 else [mark("", "one seed a point: no interval")]
    if any(metric.endswith("_norm") for metric in metrics):
        handles.append(Patch(color=BAND, label="clean envelope"))
    if (table["saturated"] > table["seeds"] / 2).any():
        handles.append(mark("o", "saturated: most faulty updates lost", markerfacecolor="white"))
    handles += [mark("", f"{sign} {meaning}") for _, sign, meaning in _flags(table)]
    longest = max((len(handle.get_label()) for handle in handles), default=1)
    columns = max(1, int(12.5 * figure.get_figwidth() / (longest + 6)))
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5)
    return -(-sum(handle.get_label().count("\n") + 1 for handle in handles) // columns)
