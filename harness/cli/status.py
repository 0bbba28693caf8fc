from argparse import Namespace
from collections import Counter
from pathlib import Path

from trainsdc.analysis.catalog import Entry, list_runs
from trainsdc.cli.output import print_rows
from trainsdc.store.store import Store

STATES = ("done", "running", "failed", "missing")


def execute(args: Namespace) -> int:
    store = Store(Path(args.store).expanduser())
    states = [(entry, _state(store, entry)) for entry in list_runs(store.root)]
    counts = Counter(state for _, state in states)
    print(f"{len(states)} runs: {', '.join(f'{counts[state]} {state}' for state in STATES)}")
    rows = [_row(entry, state) for entry, state in states if state != "done"]
    if rows:
        print_rows(rows, list(rows[0]))
    if counts["failed"] or counts["missing"]:
        print("Unless it is still at work, repeat the `trainsdc run` command: it does only what is left.")
    return 0 if states and not rows else 1


def _state(store: Store, entry: Entry) -> str:
    if entry.record:
        return "done"
    if any(store.slot(kind, name).busy() for kind, name in [("runs", entry.run_id), *entry.request.get("needs", [])]):
        return "running"
    return "failed" if entry.error else "missing"


def _row(entry: Entry, state: str) -> dict[str, str | None]:
    fault = entry.request.get("config", {}).get("fault", {})
    place = {key: fault.get(key) for key in ("module", "phase")}
    return {"run_id": entry.run_id, **place, "state": state, "cause": entry.error or ""}
