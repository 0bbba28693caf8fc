"""The table of runs, and summaries of it."""

import sys
from typing import Any

import pandas as pd

from trainsdc.analysis.tables.cells import plain_rows
from trainsdc.analysis.tables.grouping import varying_settings
from trainsdc.analysis.tables.readable import HEADINGS, for_reading
from trainsdc.cli.output.tables import print_rows

_SHOWN = ("d_max_norm", "d_final_norm", "d_max", "d_final")
_NO_RUNS = "No runs yet. Start one with `trainsdc run`."


def print_results(results: pd.DataFrame, form: str) -> None:
    rows = plain_rows(results)
    if form != "table":
        return print_rows(rows, list(results.columns), form)
    if results.empty:
        return print(_NO_RUNS, file=sys.stderr)
    baselines = results.dropna(subset="e_max").drop_duplicates("baseline_id")
    settings = dict.fromkeys(["module", "layer", "phase", "elements", *varying_settings(results)])
    lines = [row | {HEADINGS[key]: row[key] for key in _SHOWN} | {"notes": _notes(row)} for row in rows]
    ids = ["run_id", "baseline_id"] if len(baselines) > 1 else ["run_id"]
    print_rows(lines, [*ids, *settings, "status", *(HEADINGS[key] for key in _SHOWN), "notes"])
    print()
    for _, baseline in baselines.iterrows():
        print(
            f"Baseline {baseline['baseline_id']} ({baseline['precision']}, {baseline['train.clean_runs']} clean "
            f"runs): Emax {baseline['e_max']:.3g}, Efinal {baseline['e_final']:.3g}"
        )
    if len(baselines) and (baselines["e_max"] > 0).any():
        print("A ratio beyond +-1 is outside all that the clean runs showed. With 5 clean runs, a sixth would")
        print("land outside Efinal 13.5% of the time, so compare medians over several values of fault.seed.")
        print("At a low learning rate any disturbance ends far outside, so compare with a one-bit fault too.")


def print_summary(table: pd.DataFrame, form: str, if_empty: str = _NO_RUNS) -> None:
    if table.empty:
        print(if_empty, file=sys.stderr)
    if form == "table":
        table = for_reading(table)
    if len(table) or form == "json":
        print_rows(plain_rows(table), list(table.columns), form)


def _notes(row: dict[str, Any]) -> str:
    notes = [
        row["saturated"] and "saturated",
        row.get("fault.lasting") and row["events"] == 0 == row["incidents"] and "no value was struck",
        row["skipped_steps"] and f"{row['skipped_steps']} skipped",
        (emptied := (row["lost_updates"] or 0) - (row["skipped_steps"] or 0)) > 0 and f"{emptied} clipped to nothing",
        row["nonfinite_steps"] and f"{row['nonfinite_steps']} non-finite",
        row["norm_note"],
        row["error"],
    ]
    return "; ".join(note for note in notes if note)
