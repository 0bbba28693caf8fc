"""The share of faults that a protection detected."""

from collections.abc import Sequence

import pandas as pd

from trainsdc.analysis.stats.intervals import share_interval
from trainsdc.analysis.tables.grouping import in_module_order, over_seeds


def on_a_working_model(events: pd.DataFrame) -> pd.DataFrame:
    """Without the faults whose replay was rejected too, though they were not in it: their model was already broken.

    A lasting fault is in the replay. So is one in stored state, which breaks the model for those that follow it.
    """
    failed = events["rejected"].astype(bool) & events["replayed"].astype(bool)
    failed_before = failed.groupby(events["run_id"]).shift(fill_value=False)
    return events[~(failed & events["device"].isna() & (failed_before | (events["phase"] != "stored")))]


def masked_at_once(events: pd.DataFrame) -> pd.Series:
    """The faults that left a protection nothing to see, and so are no part of its recall.

    Whether a fault is `masked_later` depends on what became of the run's other faults. To leave those out would give
    each protection its own set of faults, and the smallest to the best.
    """
    later = events["masked_later"].eq(True) if "masked_later" in events else False  # Earlier stores have it missing.
    return events["masked"].astype(bool) > later


def recall(
    results: pd.DataFrame, events: pd.DataFrame, by: Sequence[str] = ("phase", "module"), keep: Sequence[str] = ()
) -> pd.DataFrame:
    """In percent of the faults that were not masked, for each protected setting and each value of the events' `by`."""
    protected = results[results["protection"] != "none"].reset_index(drop=True)
    cells = [
        ({f"fault.{key}" if key in by else key: value for key, value in setting.items()}, at)
        for setting, at in over_seeds(protected, keep)
    ]
    owner = {run_id: number for number, (_, at) in enumerate(cells) for run_id in protected["run_id"].iloc[at]}
    events = on_a_working_model(events.assign(cell=events["run_id"].map(owner)).dropna(subset="cell"))
    flags = events[["detected", "located"]].astype(bool).assign(masked=masked_at_once(events), faults=1)
    flags["detected"] &= events["detected_by"] != "cross_check"  # That is recovery's find, not the protection's.
    flags.loc[flags["masked"], ["detected", "located"]] = False  # A masked fault's step can have an alarm all the same.
    order = {name: position for position, name in enumerate(in_module_order(events["module"]))}
    counts = flags.groupby([events[column] for column in ("cell", *by)]).sum().reset_index()
    counts["missed"] = counts["faults"] - counts["masked"] - counts["detected"]
    of_phase = counts.groupby(counts.columns.intersection(["cell", "phase"]).tolist())["missed"].transform("sum")
    counts["of_misses"] = 100 * counts["missed"] / of_phase
    counts = counts.sort_values(
        ["cell", *by], key=lambda column: column.map(order) if column.name == "module" else column
    )
    return pd.DataFrame(
        {
            **cells[int(row["cell"])][0],
            **{column: row[column] for column in (*by, "faults", "masked", "detected", "located")},
            **share_interval(row["detected"], row["faults"] - row["masked"]).columns("recall"),
            **{column: row[column] for column in ("missed", "of_misses") if "module" in by},
        }
        for row in counts.to_dict("records")
    )
