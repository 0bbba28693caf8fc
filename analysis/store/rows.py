"""A run's config and metrics as one row."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from trainsdc.analysis.store.catalog import Entry
from trainsdc.analysis.store.records import Record
from trainsdc.analysis.store.schema import COUNTS, MEASURES, RESULT_COLUMNS, SETTINGS

# An id has what these stand for, such as a file's digest, so one baseline can be asked for under several values.
_SPELLINGS = (
    "data.path",
    "data.eval_path",
    "data.tokenizer",
    "model.path",
    "model.optimizer_state",
    "train.total_steps",
)


def results_table(
    entries: Iterable[Entry], lost_updates: Callable[[Record], dict[str, Any]] = lambda record: {}
) -> pd.DataFrame:
    """`lost_updates` works that column out for a run that was stored without it."""
    rows = []
    for entry in entries:
        row = _result_row(entry)
        rows.append(row | lost_updates(entry.record) if entry.record and "lost_updates" not in row else row)
    table = typed(_spelled_alike(rows))
    table = table.reindex(columns=[*RESULT_COLUMNS, *sorted(set(table.columns) - set(RESULT_COLUMNS))])
    kinds = {**dict.fromkeys(MEASURES, "float64"), **dict.fromkeys(COUNTS, "Int64"), "saturated": "boolean"}
    return table.astype(kinds)


def typed(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Whole numbers stay whole beside missing values, and mixed columns (10 and "1%") stay mixed."""
    table = pd.DataFrame(rows, dtype=object)
    for name, column in table.items():
        whole = column.isna().any() and pd.api.types.infer_dtype(column) == "integer"
        table[name] = column.astype("Int64") if whole else column.infer_objects()
    return table


def settings_row(request: Mapping[str, Any]) -> dict[str, Any]:
    """All that tells one run's id from another's on a baseline, or a view would pool them as seeds."""
    settings = _flatten(request.get("config", {})) | {"fault.timeout": request.get("timeout")}
    if "train.lr" in settings:  # AdamW is stored as null.
        settings["train.optimizer"] = settings.get("train.optimizer") or "adamw"
    for plugin, digest in (request.get("plugins") or {}).items():
        settings[f"{'fault' if plugin.startswith('fault.') else plugin}.code_digest"] = digest[:8]
    named = {column: settings.pop(key, None) for column, key in SETTINGS.items()}
    named["recovery"] = named["recovery"] or "none"
    others = {key: value for key, value in settings.items() if value is not None}
    return {**named, "protection": request.get("protection"), **others}


def _result_row(entry: Entry) -> dict[str, Any]:
    return {
        "run_id": entry.run_id,
        "baseline_id": entry.baseline_id,
        "twin_id": entry.request.get("twin_id"),
        "status": entry.status,
        "error": entry.error,
        **settings_row(entry.request),
        **(entry.record.content["metrics"] if entry.record else {}),
    }


def _spelled_alike(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As in each baseline's first run, or a view would split one experiment's seeds."""
    firsts: dict[str, dict[str, Any]] = {}
    for row in rows:
        first = firsts.setdefault(row["baseline_id"], row)
        for key in _SPELLINGS if first is not row else ():
            row.pop(key, None)
            row |= {key: first[key]} if key in first else {}
    return rows


def _flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key, with lists spelled as on the command line."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value, separators=(",", ":")) if isinstance(value, list | tuple) else value
    return flat
