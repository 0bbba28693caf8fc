"""Compares the damage of cells, such as modules, within each training seed."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from trainsdc.analysis.claims.verdicts import NOTHING_RUN, RATIO, Finding, estimate_of, judge, unless_at_ceiling

PAIR = ["train_seed", "fault_seed"]
# Less is no damage that the metric can show. A loss in fp32 has steps of about 1e-7.
FLOORS = {"size": 1e-7, "d_max": 1e-7, "kl": 1e-14, "r": 1e-7}
DIVERGED_TIMES_WORST = 10


def complete(runs: pd.DataFrame, cell: str) -> pd.DataFrame:
    """The pairs of seeds that have a run in every cell, so that all cells meet the same faults."""
    return runs[runs.groupby(PAIR)[cell].transform("nunique") == runs[cell].nunique()]


def log_damage(runs: pd.DataFrame, cell: str, metric: str) -> pd.DataFrame:
    """The log of the mean over fault seeds, with training seeds down and cells across.

    A diverged run counts as DIVERGED_TIMES_WORST times the worst finite one of its training seed. It then ranks worst,
    and one of them does not decide for the side that has more runs.
    """
    values = runs[metric].astype(float).clip(lower=FLOORS[metric])
    finite = values.where(np.isfinite(values))
    worst = finite.groupby(runs["train_seed"]).transform("max").fillna(1.0)
    values = values.mask(values == np.inf, DIVERGED_TIMES_WORST * worst)
    return np.log(values.groupby([runs["train_seed"], runs[cell]]).mean().unstack()).dropna()


def compare(
    runs: pd.DataFrame, metric: str, larger: Collection[str], smaller: Collection[str], cell: str = "module"
) -> Finding:
    """The geometric mean over one set of cells, divided by that over the other."""
    runs = complete(runs[runs[cell].isin([*larger, *smaller])], cell)
    sides = [runs[runs[cell].isin(names)] for names in (larger, smaller)]
    if any(side.empty for side in sides):
        return NOTHING_RUN

    def ratios(column: str) -> pd.Series:
        logs = log_damage(runs, cell, column)
        first, second = (logs.reindex(columns=list(names)).mean(axis=1) for names in (larger, smaller))
        return np.exp(first - second)

    finding = unless_at_ceiling(judge(ratios(metric), RATIO, "{}x", runs), sides)
    kl = f"{estimate_of(ratios('kl'), RATIO)}x" if runs["kl"].notna().all() else ""
    return replace(finding, kl=kl, shown=runs.assign(row=runs[cell], series=""))


def spoiled_note(runs: pd.DataFrame | None, names: Collection[str] = ()) -> str:
    """How many of the runs, or of those of these modules, say nothing about where the fault struck."""
    if runs is None:
        return ""
    runs = runs[runs["module"].isin(names)] if names else runs
    count = runs["spoiled"].sum()
    return f"{count} of {len(runs)} {'Q/K ' * bool(names)}runs saturated or diverged" * bool(count)
