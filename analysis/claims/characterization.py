"""Claims 1 to 5: which modules matter, and why."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from trainsdc.analysis.claims.contrasts import compare, complete, log_damage, spoiled_note
from trainsdc.analysis.claims.evidence import Evidence, largest_sweep, sweeps
from trainsdc.analysis.claims.verdicts import NOTHING_RUN, RATIO, Finding, all_of, estimate_of, judge, unless_at_ceiling
from trainsdc.analysis.stats.intervals import format_number
from trainsdc.analysis.tables.grouping import sorted_by_module

QK = ("q_proj", "k_proj")
WRITERS = ("v_proj", "o_proj", "up_proj", "down_proj", "block_output")
SPIKERS = ("v_proj", "input_norm", "up_proj", "down_proj", "block_output")
VISIBLE = ("v_proj", "up_proj", "down_proj")
COMPARED = {*QK, *WRITERS, *SPIKERS}
PHASES = ("forward", "backward")
LEAST_MODULES = 4
_LEAST_SPREAD = 0.01  # In logs, so modules within about 1% of one another are alike.


def lasting_damage(evidence: Evidence) -> Finding:
    return _beside_controls(_contrast(main_sweep(evidence), "size", QK, WRITERS), evidence, "size")


def peak_damage(evidence: Evidence) -> Finding:
    return _beside_controls(_contrast(main_sweep(evidence), "d_max", SPIKERS, QK), evidence, "d_max")


def backward_is_even(evidence: Evidence) -> Finding:
    """The standard deviation of log |Dfinal| across modules: forward's, over backward's."""
    found = [_in_both_phases(runs) for runs in sweeps(_unprotected(evidence), ["module", "phase"])]
    runs = max(found, key=len, default=pd.DataFrame())
    if runs.empty:
        return NOTHING_RUN

    def ratios(metric: str) -> pd.Series:
        logs = log_damage(runs, "site", metric)
        forward, backward = (logs.filter(like=phase).std(axis=1).clip(lower=_LEAST_SPREAD) for phase in PHASES)
        return forward / backward

    finding = judge(ratios("size"), RATIO, "forward spread {}x backward's", runs)
    for _, side in runs.groupby("phase"):  # At the ceiling all modules are alike, so one phase there is enough.
        finding = unless_at_ceiling(finding, [side])
    kl = f"{estimate_of(ratios('kl'), RATIO)}x" if runs["kl"].notna().all() else ""
    finding = replace(finding, kl=kl, shown=runs.assign(row=runs["module"], series=runs["phase"]))
    return _beside_controls(finding.noting(spoiled_note(runs)), evidence, "size")


def attenuation(evidence: Evidence) -> Finding:
    """R at the next write-back: that of V and MLP faults, over that of Q and K faults."""
    traces = evidence.traces
    if traces.empty:
        return NOTHING_RUN
    traces = traces[(traces["phase"] == "forward") & (traces["at_layer"] == traces["layer"]).fillna(False)]
    # A trace lists only what comes after its fault. A parallel block has no write-back but its output.
    runs = traces[traces["at_module"].isin(["attn_residual", "block_output"]) & traces["module"].isin([*QK, *VISIBLE])]
    runs = sorted_by_module(largest_sweep(runs.drop_duplicates("trace_id"), ["module"]))
    errors = runs["r"].fillna(math.inf)  # An error that is not finite is as visible as an error can be.
    runs = runs.assign(r=errors, spoiled=errors == math.inf, kl=math.nan)
    finding = compare(runs, "r", VISIBLE, QK)
    if finding.shown is None:
        return finding
    visible, faint = (format_number(runs.loc[runs["module"].isin(side), "r"].median()) for side in (VISIBLE, QK))
    return finding.noting(f"the median R there is {visible} for V and the MLP, and {faint} for Q and K")


def variants(evidence: Evidence) -> Finding:
    runs, main = _forward(evidence), main_sweep(evidence)
    if main.empty:
        return NOTHING_RUN
    usual, parts = main.iloc[0], {}
    wanted = {
        "rate": ("rate", runs["rate"] < usual["rate"]),
        "layer": ("layer", runs["layer"] != usual["layer"]),
        "budget": ("elements", (runs["elements"] == "1%") & (usual["elements"] != "1%")),
    }
    for name, (column, differs) in wanted.items():
        family = next(part for part in sweeps(runs, ["module", column]) if main.index.isin(part.index).any())
        parts[name] = _contrast(largest_sweep(family[differs[family.index]], ["module"]), "size", QK, WRITERS)
    return _beside_controls(all_of(parts), evidence, "size", main)


def main_sweep(evidence: Evidence) -> pd.DataFrame:
    """The largest sweep of unprotected forward faults over the compared modules."""
    return largest_sweep(_forward(evidence), ["module"])


def _unprotected(evidence: Evidence) -> pd.DataFrame:
    runs = evidence.runs
    return runs[(runs["protection"] == "none") & runs["module"].isin(COMPARED)]


def _forward(evidence: Evidence) -> pd.DataFrame:
    runs = _unprotected(evidence)
    return runs[runs["phase"] == "forward"]


def _contrast(runs: pd.DataFrame, metric: str, larger: Collection[str], smaller: Collection[str]) -> Finding:
    finding = compare(runs, metric, larger, smaller)
    return finding.noting(spoiled_note(finding.shown, QK))


def _in_both_phases(runs: pd.DataFrame) -> pd.DataFrame:
    runs = runs[runs["phase"].isin(PHASES)]
    runs = runs[runs.groupby("module")["phase"].transform("nunique") == len(PHASES)]
    runs = complete(runs.assign(site=runs["phase"] + " " + runs["module"]), "site")
    return runs if runs["module"].nunique() >= LEAST_MODULES else runs[:0]


def _beside_controls(finding: Finding, evidence: Evidence, metric: str, like: pd.DataFrame | None = None) -> Finding:
    """With the controls that struck as often as these runs, on the same baselines."""
    if finding.shown is None:
        return finding
    like, controls = finding.shown if like is None else like, evidence.controls
    controls = controls[controls["baseline_id"].isin(like["baseline_id"]) & controls["rate"].isin(like["rate"])]
    medians = [f"{name} {np.median(runs[metric]):.2g}" for name, runs in controls.groupby("row", sort=False)]
    return replace(finding, controls="; ".join(medians), shown=pd.concat([finding.shown, controls.assign(series="")]))
