"""Which runs are on a leaderboard, and under which defence and condition."""

import pandas as pd

from trainsdc.analysis.tables.grouping import (
    CONTROL,
    as_text,
    by_density,
    control_names,
    describe,
    fault_columns,
    is_control,
    protection_columns,
)

LEAD_IN = "train.lead_in"
# Only the runs under lasting faults have it, so it names another defence only beside an older run of the same faults.
REVISION = "protection.sentinel.code_digest"
SKIPPING, NO_FAULT = "skipping", "no fault"
# Faults that differ in these are never ranked together.
CLASS = ["op", "fault.lasting", "fault.tied_to"]
# A condition's name leaves these out.
USUAL = {"module": "random", "layer": "random", "rank": "random", "rate": 1.0, LEAD_IN: 100}


def entries(results: pd.DataFrame) -> pd.DataFrame:
    """The protected runs that set a lead-in, and the unprotected ones that pair with them, in reading order.

    A lead-in does nothing to an unprotected run, so that one stands once for each lead-in that it pairs with.
    `schedule` is the same for runs that meet the same faults. `fault_class` is empty for transient faults on modules.
    Runs with recovery are left out.
    """
    results = results[as_text(results["recovery"]).isin(["", "none"])]
    if LEAD_IN not in results or not (results[LEAD_IN].notna() & results["protection"].ne("none")).any():
        return results[:0]
    faults = [*fault_columns(results), *results.columns.intersection(["train.devices"])]
    runs = results.assign(schedule=_joined(results, ["baseline_id", *faults]))
    unprotected = runs[runs["protection"] == "none"]
    protected = runs[(runs["protection"] != "none") & runs[LEAD_IN].notna()]
    paired = unprotected.drop(columns=LEAD_IN).merge(protected[["schedule", LEAD_IN]].drop_duplicates())
    controls = unprotected[is_control(unprotected) & unprotected["baseline_id"].isin(protected["baseline_id"])]
    controls = controls[~controls["schedule"].isin(paired["schedule"])]
    controls[LEAD_IN] = controls["baseline_id"].map(protected.groupby("baseline_id")[LEAD_IN].max())
    runs = pd.concat([paired, controls, protected], ignore_index=True)
    runs["fault_class"] = _classes(runs)
    runs = runs.assign(defence=_defences(runs), condition=_conditions(runs, faults))
    return runs.loc[_reading_order(runs)].reset_index(drop=True)


def _joined(runs: pd.DataFrame, columns: list[str]) -> pd.Series:
    return as_text(runs[columns[0]]).str.cat([as_text(runs[column]) for column in columns[1:]], sep="|")


def _differing(runs: pd.DataFrame, columns: list[str], within: str) -> pd.Series:
    """Each run's settings among `columns` that tell it from another run with its value of `within`."""
    names = pd.Series("", index=runs.index)
    for _, alike in runs.groupby(within):
        if varying := [column for column in columns if as_text(alike[column]).nunique() > 1]:
            names[alike.index] = [describe(run, varying) for _, run in alike[varying].iterrows()]
    return names


def _listed(parts: list[pd.Series]) -> list[str]:
    return [", ".join(filter(None, names)) for names in zip(*parts, strict=True)]


def _defences(runs: pd.DataFrame) -> list[str]:
    skips = runs["on_nonfinite"] == "skip"
    columns = protection_columns(runs)
    if (
        REVISION in columns
        and as_text(runs[REVISION]).groupby([runs["schedule"], runs["protection"]]).nunique().max() < 2
    ):
        columns.remove(REVISION)
    settings = _differing(runs, columns, "protection")
    name = runs["protection"].mask(skips & (runs["protection"] == "none"), "")
    return _listed([name, settings, skips.map({True: SKIPPING, False: ""})])


def _classes(runs: pd.DataFrame) -> list[str]:
    op, lasting, tied_to = (as_text(column) for _, column in runs.reindex(columns=CLASS).items())
    return _listed([op.mask(op != "", "op=" + op), lasting, tied_to.mask(tied_to != "", "tied to " + tied_to)])


def _conditions(runs: pd.DataFrame, faults: list[str]) -> pd.Series:
    control = is_control(runs) & (runs["protection"] == "none")
    control &= ~runs["schedule"].isin(runs["schedule"][~control])
    named = ["fault", "bit_pool", "elements"]
    own = [column for column in faults if column not in (*named, *CLASS, *USUAL, "phase", "fault_seed")]
    parts = [as_text(runs[column]) for column in named]
    parts[0] = parts[0].mask(control, control_names(runs)).replace("none", NO_FAULT)
    parts[1:] = [part.mask(control, "") for part in parts[1:]]
    alike = runs[~control].assign(alike=_joined(runs, ["fault", "fault_class"]))
    parts = [runs["fault_class"], *parts, _differing(alike, own, "alike").reindex(runs.index, fill_value="")]
    lasting = runs.reindex(columns=CLASS)["fault.lasting"].notna()
    for column, usual in USUAL.items():
        unusual = runs[column].notna() & (as_text(runs[column]) != str(usual))
        unusual &= ~(lasting & (column in ("rank", "rate")))  # Neither places a lasting fault.
        parts.append((f"{column.removeprefix('train.')}=" + as_text(runs[column])).where(unusual, ""))
    parts.append(_differing(runs, ["phase"], "module"))
    return pd.Series(_listed(parts), index=runs.index).str.replace("lead_in=0", "cold start")


def _reading_order(runs: pd.DataFrame) -> pd.Index:
    densities = by_density(runs["elements"].dropna())
    keys = pd.DataFrame(
        {
            "class": pd.factorize(runs["fault_class"])[0],
            "control": runs["condition"].str.startswith(CONTROL),
            "target": runs["module"].notna() & (runs["module"] != "random"),
            "module": pd.factorize(runs["module"])[0],
            "lead-in": -runs[LEAD_IN].astype(int),
            "rate": -runs["rate"].astype(float),
            "fault": pd.factorize(runs["fault"])[0],
            "pool": pd.factorize(runs["bit_pool"])[0],
            "density": runs["elements"].map({name: place for place, name in enumerate(densities)}),
        }
    )
    keys["module"] *= keys["target"]
    return keys.sort_values(list(keys), kind="stable").index
