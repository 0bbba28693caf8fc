"""Picks, from a store that may hold anything, the runs that each claim is about."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import pandas as pd

from trainsdc.analysis.contents import Contents
from trainsdc.analysis.grouping import is_control, split
from trainsdc.analysis.schema import K_COLUMN

PAIR = ["baseline_id", "fault_seed"]


@dataclass(frozen=True)
class Evidence:
    """For one bit pool. `runs` has `size`, which is |Dfinal|, and `risk`, for runs at a fixed k."""

    runs: pd.DataFrame
    events: pd.DataFrame
    traces: pd.DataFrame
    held_k: list[list[int]]


def gather(contents: Contents, pools: Iterable[str]) -> dict[str, Evidence]:
    finished, traces = contents.finished, contents.traces()
    runs = finished[(finished["fault"] == "bitflip") & ~is_control(finished)]
    fixed_k = pd.to_numeric(runs.get(K_COLUMN, pd.Series(index=runs.index)), errors="coerce")
    risks = [_risk(contents, run_id, k) for run_id, k in zip(runs["run_id"], fixed_k, strict=True)]
    runs = runs.assign(size=runs["d_final"].abs(), risk=pd.Series(risks, index=runs.index, dtype=float))
    held = list(held_k(contents).values())
    return {
        pool: Evidence(
            runs[runs["bit_pool"] == pool],
            contents.protected_events,
            traces[traces["bit_pool"] == pool] if len(traces) else traces,
            held,
        )
        for pool in pools
    }


def held_k(contents: Contents) -> dict[str, list[int]]:
    """The k of each step, for the runs without faults in which exponent scaling chose its own."""
    runs = contents.finished
    if K_COLUMN not in runs:
        return {}
    chosen = runs[(runs["fault"] == "none") & (runs[K_COLUMN] == "auto")].drop_duplicates("baseline_id")["run_id"]
    steps = contents.steps(chosen)
    return {run_id: steps.loc[steps["run_id"] == run_id, "k"].astype(int).tolist() for run_id in chosen}


def largest_sweeps(runs: pd.DataFrame, within: Collection[str]) -> pd.DataFrame:
    """Of each baseline, the most runs that differ only in seed and `within`. A tie goes to the first asked for."""
    best: dict[str, pd.DataFrame] = {}
    for group in split(runs, [*within, "fault_seed"]):
        baseline = group.runs["baseline_id"].iloc[0]
        if len(group.runs) > len(best.get(baseline, ())):
            best[baseline] = group.runs
    return pd.concat(best.values()) if best else runs


def _risk(contents: Contents, run_id: str, k: float) -> float | None:
    calibration = contents.entries[run_id].request.get("calibration_ids", {}).get("exponent_scaling")
    return (
        None if pd.isna(k) or calibration not in contents.profiles else contents.profiles[calibration][1].risk(int(k))
    )
