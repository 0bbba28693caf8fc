"""Heat maps of a traced fault's relative error."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from trainsdc.analysis.plots import new_figure, plain

MAX_TRACES = 6
_LABELLED_LAYERS = 6


def error_grid(trace: pd.DataFrame) -> pd.DataFrame:
    """Modules down, layers across. A non-finite error is infinite; missing means not after the fault."""
    layers = trace["at_layer"].astype(object).fillna("end")
    grid = trace.assign(at_layer=layers, r=trace["r"].fillna(np.inf)).set_index(["at_module", "at_layer"])["r"]
    # The last whole layer has every module, in the order of the pass.
    modules = list(dict.fromkeys(trace["at_module"][::-1]))[::-1]
    return grid.unstack(sort=False).reindex(index=modules, columns=list(dict.fromkeys(layers)))


def plot_traces(traces: pd.DataFrame) -> Figure:
    """Side by side, on one scale."""
    each = [trace for _, trace in traces.groupby("trace_id", sort=False)]
    grids = [error_grid(trace) for trace in each]
    widths = [1.25 + (0.5 if grid.shape[1] <= _LABELLED_LAYERS else 0.25) * grid.shape[1] for grid in grids]
    figure = new_figure(max(sum(widths) + 1, 5), 1.7 + 0.22 * max(map(len, grids)))
    seen = np.log10(traces["r"][np.isfinite(traces["r"]) & (traces["r"] > 0)])
    limits = (np.floor(seen.min()), max(np.ceil(seen.max()), np.floor(seen.min()) + 1)) if len(seen) else (-3.0, 0.0)
    panels = figure.subplots(1, len(each), squeeze=False, width_ratios=widths)[0]
    for axes, trace, grid in zip(panels, each, grids, strict=True):
        image, fault = _draw(axes, grid, limits), trace.iloc[0]
        place = f"{fault['module']}, layer {fault['layer']}, {fault['phase']}"
        axes.set_title(f"{plain(place)}\n{plain(fault['model'])}, {fault['elements']} elements", fontsize=8.5)
    figure.colorbar(image, ax=panels, label="log10 of the relative error R", shrink=0.7)
    return figure


def _draw(axes: Axes, grid: pd.DataFrame, limits: tuple[float, float]) -> AxesImage:
    with np.errstate(divide="ignore"):
        logs = np.log10(grid.to_numpy(dtype=float))
    shades = colormaps["YlGnBu"].with_extremes(bad="white")
    shown = np.where(logs == -np.inf, np.nan, logs.clip(*limits))
    image = axes.imshow(shown, cmap=shades, vmin=limits[0], vmax=limits[1], aspect="auto")
    for (row, column), value in np.ndenumerate(logs):
        if np.isinf(value) or (not np.isnan(value) and grid.shape[1] <= _LABELLED_LAYERS):
            text = "·" if value == -np.inf else f"{value:.1f}"
            dark = value > limits[0] + 0.55 * (limits[1] - limits[0])
            axes.text(column, row, text, ha="center", va="center", fontsize=7, color="white" if dark else "black")
    axes.set_xticks(range(grid.shape[1]), [str(layer) for layer in grid.columns], fontsize=7.5)
    axes.set_yticks(range(len(grid)), [plain(module) for module in grid.index], fontsize=7.5)
    axes.set_xlabel("layer (a dot is no error)", fontsize=8)
    return image
