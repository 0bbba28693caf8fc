"""Claims 6 and 7: the choice of k."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd

from trainsdc.analysis.claims.contrasts import complete, log_damage
from trainsdc.analysis.claims.evidence import Evidence, largest_sweep
from trainsdc.analysis.claims.verdicts import (
    CORRELATION,
    NOTHING_RUN,
    Finding,
    Scale,
    estimate_of,
    judge,
    unless_at_ceiling,
)
from trainsdc.analysis.stats.exponent_risk import LARGEST_SEARCHED
from trainsdc.analysis.stats.permutation import MOST_POINTS, exact_p, spearman
from trainsdc.analysis.store.schema import K_COLUMN

K_VALUES = 9
LONG_STRETCH = Scale(25, 25)  # Percent of a run.


def risk_ranks_damage(evidence: Evidence) -> Finding:
    """Spearman's correlation in each training seed. The note has the paper's own statistic, on the seeds' mean."""
    runs = evidence.runs[(evidence.runs["protection"] == "exponent_scaling") & evidence.runs["risk"].notna()]
    if runs.empty:
        return NOTHING_RUN
    runs = largest_sweep(runs[runs[K_COLUMN].astype(int) <= LARGEST_SEARCHED], [K_COLUMN])
    runs = complete(runs.assign(k=runs[K_COLUMN].astype(int)), "k")
    if runs["k"].nunique() < K_VALUES:
        return NOTHING_RUN
    risks, sizes = runs.groupby(["train_seed", "k"])["risk"].first().unstack(), log_damage(runs, "k", "size")

    def correlations(damage: pd.DataFrame) -> pd.Series:
        return pd.Series([spearman(risks.loc[seed], row) for seed, row in damage.iterrows()])

    finding = judge(correlations(sizes), CORRELATION, "Spearman {}", runs)
    finding = unless_at_ceiling(finding, [cell for _, cell in runs.groupby("k")])
    if len(risks.columns) <= MOST_POINTS:
        means = np.log1p(risks).mean(), sizes.mean()
        finding = finding.noting(f"on the seeds' mean it is {spearman(*means):.3f}, with exact p {exact_p(*means):.2g}")
    kl = f"{estimate_of(correlations(log_damage(runs, 'k', 'kl')), CORRELATION)}" if runs["kl"].notna().all() else ""
    return replace(finding, kl=kl, shown=runs.sort_values("k").assign(row="k = " + runs["k"].astype(str), series=""))


def k_is_stable(evidence: Evidence) -> Finding:
    """The longest stretch of one k, as a share of its run. There are no faults, so it is the same for both pools."""
    if evidence.held_k.empty:
        return NOTHING_RUN
    runs = largest_sweep(evidence.held_k, []).drop_duplicates("train_seed")
    shares = runs["k"].map(lambda held: 100 * max(len(list(stretch)) for _, stretch in groupby(held)) / len(held))
    return judge(shares, LONG_STRETCH, f"one k for {{}}% of {len(runs['k'].iloc[0])} steps", runs)
