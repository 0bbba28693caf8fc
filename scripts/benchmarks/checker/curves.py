"""The picture of checker.recall, apart from it so that it can be drawn again from the saved counts."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from trainsdc.analysis.plots import BLUE, INK, ORANGE, new_figure
from trainsdc.analysis.stats.intervals import share_interval

STYLES = (("o", BLUE), ("s", ORANGE), ("^", INK), ("D", "#5aa469"))


def plot_curves(counts: pd.DataFrame) -> Figure:
    """`counts` has the `errors` of each `dtype`, `model` and `size`, and how many were `caught`."""
    figure = new_figure(9.5, 3.6)
    for axes, (dtype, models) in zip(figure.subplots(1, 2, sharey=True), counts.groupby("dtype"), strict=True):
        for (name, rows), (marker, colour) in zip(models.groupby("model", sort=False), STYLES, strict=False):
            shares, low, high = np.array([[*vars(x).values()] for x in map(share_interval, rows.caught, rows.errors)]).T
            axes.plot(rows["size"], shares, marker=marker, color=colour, label=name, markersize=4)
            axes.fill_between(rows["size"], low, high, color=colour, alpha=0.1, linewidth=0)
        axes.set(xscale="log", title=dtype, xlabel="Error in one value, as a share of its row's length")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if dtype == "bf16" else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Caught, %")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure
