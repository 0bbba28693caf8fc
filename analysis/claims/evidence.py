"""Picks, from a store that may hold anything, the runs that each claim is about."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import pandas as pd

from trainsdc.analysis.claims.contrasts import PAIR
from trainsdc.analysis.store.contents import StoreContents
from trainsdc.analysis.store.schema import K_COLUMN, MODULE_ORDER
from trainsdc.analysis.tables.grouping import control_names, setting_columns
from trainsdc.analysis.tables.recall import on_a_working_model


@dataclass(frozen=True)
class Evidence:
    """`runs` and `controls` have `size`, which is |Dfinal|, and `spoiled` for one that saturated or diverged.

    `runs` also has `risk`, for those at a fixed k. `trials` and `held_k` are of steps without faults.
    """

    runs: pd.DataFrame
    controls: pd.DataFrame
    events: pd.DataFrame
    traces: pd.DataFrame
    trials: pd.DataFrame
    held_k: pd.DataFrame

    @property
    def models(self) -> list[str]:
        tables = (self.runs, self.traces, self.trials, self.held_k)
        return list(dict.fromkeys(model for table in tables for model in table.get("model", ())))

    def of(self, model: str | None, pool: str) -> "Evidence":
        """A verdict is for one model and one bit pool."""

        def only(table: pd.DataFrame, **values: str | None) -> pd.DataFrame:
            return table[(table[list(values)] == pd.Series(values)).all(axis=1)] if len(table) else table

        faulted = {name: only(getattr(self, name), model=model, bit_pool=pool) for name in ("runs", "traces")}
        others = {name: only(getattr(self, name), model=model) for name in ("controls", "trials", "held_k")}
        return replace(self, **faulted, **others)


def gather(contents: StoreContents) -> Evidence:
    finished, traces = contents.finished_with_checkpoints, contents.all_traces
    spoiled = finished["saturated"].astype(bool) | (finished["status"] == "diverged")
    finished = finished.assign(size=finished["d_final"].abs(), spoiled=spoiled, row=control_names(finished))
    # The paper's faults are transient and in the blocks' passes, and its protections calibrate from the checkpoint.
    as_published = (
        finished["incidents"].isna() & finished["op"].isna() & finished["module"].isin([*MODULE_ORDER, "random"])
    )
    as_published &= finished["train.lead_in"].isna() if "train.lead_in" in finished else True
    runs = finished[(finished["fault"] == "bitflip") & as_published & finished["row"].isna()]
    fixed_k = pd.to_numeric(runs.get(K_COLUMN, pd.Series(index=runs.index)), errors="coerce")
    risks = [_risk(contents, run_id, k) for run_id, k in zip(runs["run_id"], fixed_k, strict=True)]
    return Evidence(
        runs.assign(risk=pd.Series(risks, index=runs.index, dtype=float)),
        finished[finished["row"].notna() & (finished["protection"] == "none")],
        on_a_working_model(contents.protected_events),
        traces[traces["fault"] == "bitflip"] if len(traces) else traces,
        contents.trials,
        contents.held_k,
    )


def sweeps(runs: pd.DataFrame, within: Collection[str]) -> list[pd.DataFrame]:
    """The sets of runs that differ only in their seeds and in `within`, the largest first.

    A tie goes to the first asked for. Of two baselines with the same settings and seed, only the first counts.
    """
    if runs.empty:
        return []
    keys = [key for key in setting_columns(runs) if key not in (*within, *PAIR) and runs[key].nunique(dropna=False) > 1]
    found = [part for _, part in runs.groupby(keys, dropna=False, sort=False)] if keys else [runs]
    firsts = [
        part[part["checkpoint_id"] == part.groupby("train_seed")["checkpoint_id"].transform("first")] for part in found
    ]
    return sorted(firsts, key=lambda part: -len(part))


def largest_sweep(runs: pd.DataFrame, within: Collection[str]) -> pd.DataFrame:
    return next(iter(sweeps(runs, within)), runs)


def _risk(contents: StoreContents, run_id: str, k: float) -> float | None:
    calibration = contents.entries[run_id].request.get("calibration_ids", {}).get("exponent_scaling")
    return contents.profiles[calibration][1].risk(int(k)) if pd.notna(k) and calibration in contents.profiles else None
