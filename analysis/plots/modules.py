"""Normalized D by module and phase, with the clean envelope drawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trainsdc.analysis.grouping import Group, describe, in_module_order, is_control, split
from trainsdc.analysis.plots import BAND, BLUE, INK, ORANGE, new_figure, plain, tidy
from trainsdc.analysis.records import StoreError

MAX_PANELS = 12
CONTROL = "one-bit control"
METRICS = {"d_max_norm": "Dmax / Emax", "d_final_norm": "Dfinal / Efinal"}

_PHASES = {"forward": ("o", BLUE, -0.18), "backward": ("s", ORANGE, 0.18), "random": ("D", INK, 0.0)}


def module_groups(results: pd.DataFrame) -> list[Group]:
    """Faulted runs that differ only in module, phase and seed, each with its baseline's control."""
    faulted = results[results["module"].notna()]
    controls = faulted[is_control(faulted) & (faulted["protection"] == "none")]
    others = faulted.drop(controls.index)
    groups = []
    for group in split(others if len(others) else faulted, within=("module", "phase", "fault_seed")):
        first = group.runs.iloc[0]
        shared = [c for c in ("layer", "elements", "bits", "bit_pool", "rate") if f"{c}=" not in group.title]
        matching = controls[(controls["baseline_id"] == first["baseline_id"]) & (controls["rate"] == first["rate"])]
        # Controls at several sites are different experiments, so only the first is drawn.
        control = [g.runs.assign(module=CONTROL) for g in split(matching, ["fault_seed"])[: len(others) and 1]]
        title = ", ".join(filter(None, [group.title, describe(first, shared)]))
        groups.append(Group(title, pd.concat([group.runs, *control])))
    return groups


def plot_modules(results: pd.DataFrame) -> Figure:
    groups = module_groups(results)
    if not 0 < len(groups) <= MAX_PANELS:
        raise StoreError(
            f"There are {len(groups)} sets of comparable faulted runs, and a picture holds 1 to {MAX_PANELS}."
        )
    return plot_groups(groups)


def plot_groups(groups: Sequence[Group]) -> Figure:
    heights = [1.3 + 0.34 * group.runs["module"].nunique() for group in groups]
    figure = new_figure(9.5, sum(heights) + 0.5)
    panels = figure.subfigures(len(groups), 1, height_ratios=heights, squeeze=False)[:, 0]
    for panel, group in zip(panels, groups, strict=True):
        panel.suptitle(plain(group.title), fontsize=10)
        for axes, (column, label) in zip(panel.subplots(1, 2, sharey=True), METRICS.items(), strict=True):
            _draw(axes, group.runs, column)
            seeds = group.runs["fault_seed"].nunique()
            axes.set_xlabel(f"{label} ({f'{seeds} seeds, and their median' if seeds > 1 else 'one seed'})")
    handles = _legend(pd.concat([group.runs for group in groups]))
    panels[-1].legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=8.5)
    return figure


def _draw(axes: Axes, runs: pd.DataFrame, column: str) -> None:
    modules = sorted(in_module_order(runs["module"]), key=lambda name: name == CONTROL)
    finite = runs[column][np.isfinite(runs[column])]
    low, high = min([-1.0, *finite]) * 2, max([2.0, *finite]) * 4
    axes.axvspan(-1, 1, color=BAND, linewidth=0)
    for (module, phase), cell in runs.groupby(["module", "phase"]):
        marker, colour, offset = _PHASES[phase]
        y, values = modules.index(module) + offset, cell[column].dropna()
        if len(values) > 1:
            axes.plot(values.clip(upper=high), [y] * len(values), "|", color=colour, markersize=4, alpha=0.7)
        if len(values):
            face = "white" if cell["saturated"].mean() > 0.5 else colour
            x = min(values.median(), high)
            axes.plot(x, y, marker, color=colour, markerfacecolor=face, markersize=5.5, clip_on=False)
        if cell["nonfinite_steps"].sum():
            axes.plot(1.0, y, "+", color=colour, markersize=5, transform=axes.get_yaxis_transform(), clip_on=False)
        if (cell["status"] == "diverged").any():
            axes.plot(high, y, "x", color=INK, markersize=9, clip_on=False)
        if note := _absent(cell, column):
            axes.text(0.01, y, note, fontsize=7, va="center", transform=axes.get_yaxis_transform())
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlim=(low, high * 1.5), ylim=(len(modules) - 0.5, -0.5))
    axes.set_yticks(range(len(modules)), [plain(name) for name in modules])
    axes.set_yticks(np.arange(len(modules)) + 0.5, minor=True)
    axes.tick_params(axis="y", which="both", length=0)
    axes.grid(axis="y", which="minor", color="#eeeeee")
    tidy(axes)


def _absent(cell: pd.DataFrame, column: str) -> str:
    unfinished = cell["status"].isin(["failed", "incomplete"])
    if unfinished.any():
        return f"{unfinished.sum()} missing"
    return "E too small" if cell[column].isna().any() else ""


def _legend(runs: pd.DataFrame) -> list[Any]:
    def mark(marker: str, colour: str, label: str, **style: Any) -> Line2D:
        return Line2D([], [], marker=marker, color=colour, linestyle="", label=label, **style)

    handles: list[Any] = [mark(m, c, phase) for phase, (m, c, _) in _PHASES.items() if (runs["phase"] == phase).any()]
    handles.append(Patch(color=BAND, label="clean envelope"))
    if runs["saturated"].any():
        handles.append(mark("o", INK, "hollow: saturated (most faulty steps skipped)", markerfacecolor="white"))
    if runs["nonfinite_steps"].sum():
        handles.append(mark("+", INK, "had non-finite losses"))
    if (runs["status"] == "diverged").any():
        handles.append(mark("x", INK, "diverged"))
    return handles
