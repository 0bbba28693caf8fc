"""The shipped results, each read once for all figures and tables."""

from functools import cache

import pandas as pd
from design import SHIPPED

from trainsdc.analysis.claims import findings_in
from trainsdc.analysis.claims.evidence import Evidence, gather
from trainsdc.analysis.claims.verdicts import Finding
from trainsdc.analysis.store.contents import StoreContents
from trainsdc.analysis.store.screens import fault_table, stored_cells
from trainsdc.analysis.tables.recall import masked_at_once, on_a_working_model

POOL = "no_top_exponent"


@cache
def store(name: str = "reproduction") -> StoreContents:
    return StoreContents(SHIPPED / name)


@cache
def evidence() -> dict[str, Evidence]:
    every = gather(store())
    return {model: every.of(model, POOL) for model in every.models}


@cache
def findings(name: str = "reproduction") -> dict[tuple[int, str], Finding]:
    """By the claim's number and the model."""
    return {(number, str(model)): finding for number, model, pool, finding in findings_in(store(name)) if pool == POOL}


@cache
def screened() -> pd.DataFrame:
    return fault_table(stored_cells(store()), store())


def forward_faults_under_protection() -> pd.DataFrame:
    """Those that met all three protections and left something to see, in the screens and in the full runs."""
    runs = store().finished.query("protection == 'trainsdc'")[["run_id", "model", "elements"]]
    events = on_a_working_model(store().protected_events)
    events = events[~masked_at_once(events)].drop(columns="elements").merge(runs, on="run_id")
    # A screened fault that is caught leaves the clean update, which is what `masked` means there.
    screens = screened().query("protection == 'trainsdc' and (detected or outcome != 'masked')")
    faults = pd.concat([events, screens])[["model", "elements", "module", "phase", "detected"]]
    return faults[faults["phase"] == "forward"].astype({"detected": bool})
