"""Normalized D by module and phase, with the clean envelope drawn."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from trainsdc.analysis.plots import new_figure, plain
from trainsdc.analysis.plots.ratios import METRICS, Cell, draw_ratios, ratio_legend
from trainsdc.analysis.store.records import StoreError
from trainsdc.analysis.tables.grouping import CONTROLS, Group, in_module_order
from trainsdc.analysis.tables.ranking import SITE, module_groups, rank_sites

MAX_PANELS = 12
COLUMN_INCHES, COLUMN_POINTS = 3.25, 7.5  # The narrowest of the usual two-column layouts, and its small print.
PHASES = ("forward", "backward", "random", "stored")

_LABELS = (r"$|D_\mathrm{final}|\,/\,E_\mathrm{final}$", r"$D_\mathrm{max}\,/\,E_\mathrm{max}$")


def plot_modules(results: pd.DataFrame) -> Figure:
    groups = module_groups(results)
    if not 0 < len(groups) <= MAX_PANELS:
        raise StoreError(
            f"There are {len(groups)} sets of comparable faulted runs, and a picture holds 1 to {MAX_PANELS}. "
            "`trainsdc report` takes any store."
        )
    return plot_groups(groups)


def plot_groups(groups: Sequence[Group]) -> Figure:
    heights = [1.0 + 0.32 * group.runs["module"].nunique() for group in groups]
    heights[-1] += 0.5
    figure = new_figure(9.5, sum(heights))
    panels = figure.subfigures(len(groups), 1, height_ratios=heights, squeeze=False)[:, 0]
    for panel, group in zip(panels, groups, strict=True):
        panel.suptitle(plain(group.title), fontsize=10)
        rows = sorted(in_module_order(group.runs["module"]), key=lambda name: name in CONTROLS)
        for axes, (column, label) in zip(panel.subplots(1, 2, sharey=True), METRICS.items(), strict=True):
            draw_ratios(axes, rows, _cells(group), column)
            axes.set_xlabel(label)
    ratio_legend(panels[-1], _phases(groups), [group.runs for group in groups])
    return figure


def plot_ranking(group: Group) -> Figure:
    """As wide as a paper's column, with no title: the caption is the author's. The worst module is at the top."""
    rows = list(dict.fromkeys([*rank_sites(group)["module"], *group.runs["module"]]))
    figure = new_figure(COLUMN_INCHES, 0.9 + 0.23 * len(rows))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, column, label in zip(panels, ("d_final_norm", "d_max_norm"), _LABELS, strict=True):
        draw_ratios(axes, rows, _cells(group), column, absolute=column == "d_final_norm", narrow=True)
        axes.set_xlabel(label, fontsize=COLUMN_POINTS + 0.5, labelpad=2)
        axes.tick_params(labelsize=COLUMN_POINTS, pad=2)
    ratio_legend(figure, _phases([group]), [group.runs], narrow=True)
    return figure


def _cells(group: Group) -> list[Cell]:
    return [(module, PHASES.index(phase), runs) for (module, phase), runs in group.runs.groupby(SITE)]


def _phases(groups: Sequence[Group]) -> list[tuple[int, str]]:
    seen = {phase for group in groups for phase in group.runs["phase"]}
    return [(number, phase) for number, phase in enumerate(PHASES) if phase in seen]
