from argparse import Namespace
from collections import Counter
from functools import cache
from pathlib import Path

from trainsdc.analysis.catalog import Entry
from trainsdc.analysis.contents import Contents
from trainsdc.cli.output import print_rows
from trainsdc.store.store import Store

STATES = ("done", "running", "failed", "missing")


def execute(args: Namespace) -> int:
    store = Store(Path(args.store).expanduser())
    contents = Contents(store.root)
    whole = cache(lambda baseline_id: bool(contents.clean_runs(baseline_id)))
    states = [
        (entry, "done" if entry.record and whole(entry.baseline_id) else _unfinished(store, entry))
        for entry in contents.entries.values()
    ]
    counts = Counter(state for _, state in states)
    print(f"{len(states)} runs: {', '.join(f'{counts[state]} {state}' for state in STATES)}")
    rows = [_row(entry, state) for entry, state in states if state != "done"]
    if rows:
        print_rows(rows, list(rows[0]))
    if counts["failed"] or counts["missing"]:
        print("Unless it is still at work, repeat the `trainsdc run` command: it does only what is left.")
    return 0 if states and not rows else 1


def _unfinished(store: Store, entry: Entry) -> str:
    if any(store.slot(kind, name).busy() for kind, name in [("runs", entry.run_id), *entry.request.get("needs", [])]):
        return "running"
    return "failed" if entry.error else "missing"


def _row(entry: Entry, state: str) -> dict[str, str | None]:
    fault = entry.request.get("config", {}).get("fault", {})
    place = {key: fault.get(key) for key in ("module", "phase")}
    return {"run_id": entry.run_id, **place, "state": state, "cause": entry.error or ""}
