"""What each protection leaves of the damage, and what it detects."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from trainsdc.analysis.plots import new_figure, plain, tidy
from trainsdc.analysis.plots.ratios import SERIES, draw_ratios, ratio_legend
from trainsdc.analysis.tables.grouping import Group, by_density, in_module_order, protection_columns, split


def ablation_groups(results: pd.DataFrame) -> list[Group]:
    """Faulted runs that compare protections: they differ only in protection, density and seed."""
    faulted = results[results["fault"] != "none"]
    settings = protection_columns(faulted)
    groups = split(faulted, within=("protection", "on_nonfinite", "elements", "fault_seed", *settings))
    return [group for group in groups if group.runs["protection"].nunique() > 1]


def plot_ablation(group: Group) -> Figure:
    """Only the seeds that every row has are drawn, so that the rows are paired."""
    arms = split(group.runs, within=("elements", "fault_seed"), named=False)
    shared = set.intersection(*(set(arm.runs["fault_seed"]) for arm in arms)) or set(group.runs["fault_seed"])
    densities = by_density(group.runs["elements"])
    rows = [_row_label(arm) for arm in arms]
    cells = [
        (row, densities.index(elements), runs)
        for row, arm in zip(rows, arms, strict=True)
        for elements, runs in arm.runs[arm.runs["fault_seed"].isin(shared)].groupby("elements", sort=False)
    ]
    figure = new_figure(9.5, 1.6 + len(rows) * (0.15 + 0.13 * len(densities)))
    figure.suptitle(plain(group.title), fontsize=10)
    peak, final = figure.subplots(1, 2, sharey=True)
    draw_ratios(peak, rows, cells, "d_max_norm")
    draw_ratios(final, rows, cells, "d_final_norm", absolute=True)
    peak.set_xlabel("Dmax / Emax")
    final.set_xlabel("|Dfinal| / Efinal")
    ratio_legend(figure, [(number, f"{name} elements") for number, name in enumerate(densities)], [group.runs])
    return figure


def _row_label(arm: Group) -> str:
    settings = [
        part for part in arm.title.split(", ") if not part.startswith(("protection=", "on_nonfinite=propagate"))
    ]
    return ", ".join([arm.runs["protection"].iloc[0], *settings])


def plot_recall(title: str, recall: pd.DataFrame) -> Figure:
    """`recall` is of one protection's forward faults, by `elements` and `module`."""
    modules, densities = in_module_order(recall["module"]), list(dict.fromkeys(recall["elements"]))
    figure = new_figure(9.5, 3.4)
    axes = figure.subplots()
    for number, elements in enumerate(densities):
        rows = recall[recall["elements"] == elements]
        marker, colour = SERIES[number % len(SERIES)]
        x = np.array([modules.index(name) for name in rows["module"]]) + 0.7 * ((number + 0.5) / len(densities) - 0.5)
        axes.vlines(x, rows["recall_low"], rows["recall_high"], color=colour, linewidth=0.8)
        axes.plot(x, rows["recall"], marker, color=colour, markersize=4.5, label=f"{elements} elements")
    axes.set_xticks(range(len(modules)), [plain(name) for name in modules], rotation=40, ha="right")
    axes.set_xticks(np.arange(len(modules)) + 0.5, minor=True)
    axes.grid(axis="x", which="minor", color="#eeeeee")
    axes.tick_params(axis="x", which="minor", length=0)
    axes.set(ylabel="recall on forward faults, %", ylim=(-4, 104))
    axes.set_title(plain(title), fontsize=10)
    figure.legend(loc="outside right center", frameon=False, fontsize=8.5)
    tidy(axes)
    return figure
