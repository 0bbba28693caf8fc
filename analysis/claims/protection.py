"""Claims 8 to 10: what each protection catches."""

from dataclasses import replace

import pandas as pd

from trainsdc.analysis.claims.contrasts import PAIR, compare
from trainsdc.analysis.claims.evidence import Evidence, largest_sweep
from trainsdc.analysis.claims.verdicts import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOT_RUN,
    NOTHING_RUN,
    POINTS,
    TOO_FEW,
    Finding,
    all_of,
    judge,
)
from trainsdc.analysis.stats.intervals import LEAST_FOR_LEVEL, clustered_share_interval
from trainsdc.analysis.store.schema import QK_PATH
from trainsdc.analysis.tables.grouping import as_text, protection_columns
from trainsdc.analysis.tables.recall import masked_at_once

DETECTORS = ("qk_recompute", "residual_guard")
# For each density, the protection that is claimed to be the best, and those that it must beat.
CONTESTS = {"sparse": ("exponent_scaling", DETECTORS), "dense": ("trainsdc", (*DETECTORS, "exponent_scaling"))}
ALMOST_NONE = 1.0  # Percent of steps.
MOST_TIMES_STEPS = 1000


def qk_catches_all(evidence: Evidence) -> Finding:
    """One miss shows a bug."""
    events = _forward_events(evidence, evidence.runs[evidence.runs["protection"] == "qk_recompute"])
    events = events[events["module"].isin(QK_PATH)]
    reached = events[~masked_at_once(events)]
    if reached.empty:
        return NOTHING_RUN
    caught, seeds = int(reached["detected"].sum()), reached[PAIR].drop_duplicates()
    verdict, note = HOLDS if caught == len(reached) else FAILS, "true by construction, so it only checks the code"
    return Finding(f"{caught} of {len(reached)}", verdict, seeds["train_seed"].nunique(), len(seeds), note)


def recall_rises(evidence: Evidence) -> Finding:
    runs = _ablation(evidence)
    runs = runs[(runs["protection"] == "residual_guard") & (runs["density"] != "")]
    events = _forward_events(evidence, runs)
    recalls = events.groupby(["train_seed", "density"])["detected"].mean().unstack("density")
    recalls = 100 * recalls.reindex(columns=list(CONTESTS)).dropna().astype(float)
    if recalls.empty:
        return NOTHING_RUN
    span = f"{recalls['sparse'].mean():.0f} to {recalls['dense'].mean():.0f}%"
    rise = judge(recalls["dense"] - recalls["sparse"], POINTS, span + ", up {} points", runs)
    return all_of({"recall": rise, "false alarms": _false_alarms(guard_trials(evidence.trials, runs), rise.pairs)})


def guard_trials(trials: pd.DataFrame, guarded: pd.DataFrame) -> pd.DataFrame:
    """Each training seed's longest trial of the guard that these runs had. Scaling beside it raises no alarm."""
    if trials.empty:
        return trials
    settings = guarded.iloc[0][protection_columns(guarded)].dropna()
    others = [key for key in protection_columns(trials) if key not in settings and ".exponent_scaling." not in key]
    alike = trials.reindex(columns=settings.index).astype(object).eq(settings).all(axis=1)
    trials = trials[alike & trials[others].isna().all(axis=1)]
    return trials.sort_values("steps", kind="stable").drop_duplicates("train_seed", keep="last")


def _false_alarms(trials: pd.DataFrame, pairs: int) -> Finding:
    """Not from the faulted runs, whose batches are the very ones that set the thresholds."""
    if trials.empty:
        return Finding("-", NOT_RUN, note="needs `trainsdc false-alarms -m` on the same model")

    def verdict(times: int) -> str:
        rate = clustered_share_interval([*trials["false_alarms"]] * times, [*trials["steps"]] * times)
        return HOLDS if rate.high < ALMOST_NONE else FAILS if rate.low >= ALMOST_NONE else INCONCLUSIVE

    rate, steps = clustered_share_interval(trials["false_alarms"], trials["steps"]), trials["steps"].sum()
    finding = Finding(f"{rate}% of {steps} clean steps", verdict(1), len(trials), pairs, estimate=rate)
    if len(trials) < LEAST_FOR_LEVEL:
        return replace(finding, verdict=INCONCLUSIVE, note=TOO_FEW)
    if finding.verdict != INCONCLUSIVE:
        return finding
    times = next((times for times in range(2, MOST_TIMES_STEPS) if verdict(times) != INCONCLUSIVE), None)
    return finding.noting(f"at this rate, about {times * steps:,} steps would decide it" if times else "at the limit")


def parts_complement(evidence: Evidence) -> Finding:
    """|Dfinal| of each rival, over that of scaling when sparse, and over that of all three when dense.

    A part holds only against every rival, so its figure is that of the rival with the weakest verdict.
    """
    runs, parts = _ablation(evidence), {}
    for density, (claimed, rivals) in CONTESTS.items():
        used = runs[runs["density"] == density]
        # Whether a run diverges is the very question here, so there is no ceiling.
        found = {name: compare(used.assign(spoiled=False), "size", [name], [claimed], "protection") for name in rivals}
        name, weakest = min(found.items(), key=lambda item: _strength(item[1]))
        shown = used.assign(row=used["protection"])
        named = replace(weakest, ours=f"{weakest.ours} against {name}", shown=shown)
        parts[density] = weakest if weakest.verdict == NOT_RUN else named
    return all_of(parts)


def _strength(finding: Finding) -> tuple[int, float]:
    return [NOT_RUN, FAILS, INCONCLUSIVE, HOLDS].index(finding.verdict), finding.estimate.value


def _ablation(evidence: Evidence) -> pd.DataFrame:
    """The largest sweep of protections at random sites, with its extreme densities named.

    Each protection has its commonest settings, since others are another experiment.
    """
    runs = evidence.runs
    runs = runs[(runs["module"] == "random") & (runs["phase"] == "random")]
    columns = [as_text(runs[column]) for column in ("protection", *protection_columns(runs))]
    variant = runs.groupby(columns, sort=False).ngroup()
    runs = runs[variant == variant.groupby(runs["protection"]).transform(lambda numbers: numbers.mode().iloc[0])]
    runs = largest_sweep(runs, ["protection", "elements", *protection_columns(runs)])
    # By what was struck, since a share can come to more or to fewer elements than a count.
    struck = runs["run_id"].map(evidence.events.groupby("run_id")["elements"].median()).astype(float)
    ordered = struck.groupby(runs["elements"], sort=False).median().dropna().sort_values().index
    names = {ordered[0]: "sparse", ordered[-1]: "dense"} if len(ordered) > 1 else {}
    return runs.assign(density=[names.get(elements, "") for elements in runs["elements"]])


def _forward_events(evidence: Evidence, runs: pd.DataFrame) -> pd.DataFrame:
    events = evidence.events[evidence.events["phase"] == "forward"]
    labels = runs[["run_id", *PAIR, *runs.columns.intersection(["density"])]]
    return events.astype({"run_id": object}).merge(labels.astype({"run_id": object}), on="run_id")
