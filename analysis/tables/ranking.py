"""Sweeps over modules, and their sites in the order of their harm."""

import numpy as np
import pandas as pd

from trainsdc.analysis.stats.intervals import LEAST_FOR_LEVEL, beyond_interval, median_interval
from trainsdc.analysis.store.schema import MEASURED
from trainsdc.analysis.tables.grouping import CONTROLS, Group, control_names, describe, is_control, largest, split
from trainsdc.analysis.tables.summaries import damage

SITE = ["module", "phase"]
RANKING_CAPTION = (
    "Sites by their median |Dfinal| over fault seeds, with 95% intervals (under 6 seeds, the range). A rank's bounds "
    "count the sites that are worse, and those that are milder, by a paired sign test at 5% for each pair"
)


def at_named_modules(results: pd.DataFrame) -> pd.DataFrame:
    return results[results["module"].notna() & (results["module"] != "random")]


def module_groups(results: pd.DataFrame, most: int | None = None) -> list[Group]:
    """Faulted runs that differ only in module, phase and seed, each with its baseline's controls.

    The groups with the most runs come first, and `most` says how many are wanted.
    """
    faulted = results[results["module"].notna()]
    controls = faulted[is_control(faulted) & (faulted["protection"] == "none")]
    if len(controls) == len(faulted):
        controls = controls[:0]
    groups = []
    for group in largest(split(faulted.drop(controls.index), within=(*SITE, "fault_seed")), most):
        first = group.runs.iloc[0]
        shared = [c for c in ("layer", "elements", "bits", "bit_pool", "rate") if f"{c}=" not in group.title]
        matching = controls[(controls["baseline_id"] == first["baseline_id"]) & (controls["rate"] == first["rate"])]
        # Controls at several sites are different experiments, so only one of each kind is drawn.
        kinds = [(name, matching[control_names(matching) == name]) for name in CONTROLS]
        control = [g.runs.assign(module=name) for name, runs in kinds for g in largest(split(runs, ["fault_seed"]), 1)]
        title = ", ".join(filter(None, [group.title, describe(first, shared)]))
        groups.append(Group(title, pd.concat([group.runs, *control])))
    return groups


def rankable(results: pd.DataFrame) -> list[Group]:
    """The sweeps in which two sites or more have a result, the largest first."""
    return [group for group in module_groups(at_named_modules(results)) if _sizes(group.runs).shape[1] > 1]


def rank_sites(group: Group) -> pd.DataFrame:
    """A row for each site that has a result, the worst first. The controls come last, and have no rank."""
    ranks = _ranks(_sizes(group.runs))
    rows = [
        {**ranks.get(site, {}), **dict(zip(SITE, site, strict=True)), **damage(runs)}
        for site, runs in group.runs.groupby(SITE, sort=False)
        if runs["status"].isin(MEASURED).any()
    ]
    table = pd.DataFrame(sorted(rows, key=lambda row: row.get("rank", len(rows))))
    ranked_by = list(table.filter(regex="^(rank|module|phase|seeds|abs_d_final_norm)"))
    table = table[[*ranked_by, *table.columns.drop(ranked_by)]]
    return table.astype(dict.fromkeys(("rank", "rank_low", "rank_high"), "Int64"))


def _sizes(runs: pd.DataFrame) -> pd.DataFrame:
    """|Dfinal|, with seeds down and sites across. They share an E, so this ranks even where E is too small."""
    runs = runs[runs["status"].isin(MEASURED) & ~runs["module"].isin(CONTROLS)]
    return runs.groupby(["fault_seed", *SITE])["d_final"].first().abs().unstack(SITE).dropna(axis=1, how="all")


def _ranks(sizes: pd.DataFrame) -> dict[tuple[str, str], dict[str, int]]:
    """One seed strikes the same steps in every site, so sites are compared seed by seed."""
    values = sizes.to_numpy(dtype=float)
    these, those = values[:, :, None], values[:, None, :]
    pairs, wins = (~np.isnan(these) & ~np.isnan(those)).sum(axis=0), (these > those).sum(axis=0)
    worse = (pairs >= LEAST_FOR_LEVEL) & (pairs - wins <= np.vectorize(beyond_interval)(pairs))
    medians = pd.Series([median_interval(column).value for column in values.T])
    return {
        site: {"rank": rank, "rank_low": min(rank, 1 + above), "rank_high": max(rank, len(medians) - below)}
        for site, rank, above, below in zip(
            sizes, medians.rank(method="min", ascending=False).astype(int), worse.sum(0), worse.sum(1), strict=True
        )
    }
