"""Claims 8 to 10: what each protection catches."""

import pandas as pd

from trainsdc.analysis.claims.evidence import PAIR, Evidence, largest_sweeps
from trainsdc.analysis.claims.verdicts import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOTHING_RUN,
    Finding,
    all_of,
    exceeds,
    ratio,
    too_few,
)
from trainsdc.analysis.grouping import by_density
from trainsdc.analysis.intervals import share_interval

QK_PATH = ("q_proj", "k_proj", "q_norm", "k_norm", "q_rope", "k_rope")
DETECTORS = ("qk_recompute", "residual_guard")
ALMOST_NONE = 1.0  # Percent of steps.


def qk_catches_all(evidence: Evidence) -> Finding:
    """One miss refutes it."""
    runs = evidence.runs[evidence.runs["protection"] == "qk_recompute"]
    events = _forward_events(evidence, runs)
    events = events[events["module"].isin(QK_PATH)]
    reached = events[~events["masked"].astype(bool)]
    if reached.empty:
        return NOTHING_RUN
    caught, pairs = int(reached["detected"].sum()), set(reached[PAIR].itertuples(index=False, name=None))
    short = too_few(list(pairs))
    verdict = FAILS if caught < len(reached) else INCONCLUSIVE if short else HOLDS
    ours = f"{caught} of {len(reached)}: {share_interval(caught, len(reached)):.1f}%"
    return Finding(ours, verdict, len(pairs), short or f"{len(events) - len(reached)} more were masked")


def recall_rises(evidence: Evidence) -> Finding:
    runs = _ablation(evidence)
    runs = runs[runs["protection"] == "residual_guard"]
    recalls = _forward_events(evidence, runs).groupby([*PAIR, "density"])["detected"].mean().unstack("density")
    recalls = 100 * recalls.reindex(columns=["sparse", "dense"]).dropna().astype(float)
    if recalls.empty:
        return NOTHING_RUN
    span = f"{recalls['sparse'].median():.0f} to {recalls['dense'].median():.0f}%"
    rise = exceeds((recalls["dense"] - recalls["sparse"]).to_dict(), 0, span + ", up {} points", runs, may_diverge=True)
    whole = runs[runs["status"] == "ok"]
    false = share_interval(int(whole["false_alarms"].sum()), int(whole["train.steps"].sum()))
    verdict = HOLDS if false.high < ALMOST_NONE else FAILS if false.low >= ALMOST_NONE else INCONCLUSIVE
    alarms = Finding(f"{false}%", verdict, rise.pairs, "on the calibration's own batches")
    if whole.empty:
        alarms = Finding("unknown", verdict, rise.pairs, "every run diverged")
    return all_of({"recall": rise, "false alarms": alarms})


def parts_complement(evidence: Evidence) -> Finding:
    """|Dfinal| of the best rival, over that of scaling when sparse, and over that of all three when dense."""
    runs, parts = _ablation(evidence), {}
    contests = {"sparse": ("exponent_scaling", DETECTORS), "dense": ("trainsdc", (*DETECTORS, "exponent_scaling"))}
    for density, (claimed, rivals) in contests.items():
        used = runs[(runs["density"] == density) & runs["protection"].isin([claimed, *rivals])]
        sizes = used.pivot(index=PAIR, columns="protection", values="size").reindex(columns=[claimed, *rivals]).dropna()
        pairs = {pair: ratio(row[list(rivals)].min(), row[claimed]) for pair, row in sizes.iterrows()}
        parts[density] = exceeds(pairs, 1, "{}x", used, may_diverge=True)
    return all_of(parts)


def _ablation(evidence: Evidence) -> pd.DataFrame:
    """Each baseline's largest sweep of protections at random sites, with its extreme densities named."""
    runs = evidence.runs[(evidence.runs["module"] == "random") & (evidence.runs["phase"] == "random")]
    runs = largest_sweeps(runs[runs["protection"] != "none"], ["protection", "elements"]).assign(density="")
    for _, cell in runs.groupby("baseline_id"):
        ordered = by_density(cell["elements"])
        if len(ordered) > 1:
            names = {ordered[0]: "sparse", ordered[-1]: "dense"}
            runs.loc[cell.index, "density"] = [names.get(elements, "") for elements in cell["elements"]]
    return runs


def _forward_events(evidence: Evidence, runs: pd.DataFrame) -> pd.DataFrame:
    events = evidence.events
    events = events[(events["phase"] == "forward") & ~events["rejected"].astype(bool)]
    labels = runs[["run_id", *PAIR, *runs.columns.intersection(["density"])]]
    return events.astype({"run_id": object}).merge(labels.astype({"run_id": object}), on="run_id")
