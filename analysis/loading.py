"""A store as pandas tables."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from trainsdc.analysis.catalog import Entry, intact_record, list_runs
from trainsdc.analysis.records import ALARMS, EVENTS, STEPS, Record
from trainsdc.analysis.schema import ALARM_SCHEMA, COUNTS, EVENT_SCHEMA, MEASURES, RESULT_COLUMNS, SETTINGS, STEP_SCHEMA

StorePath = str | os.PathLike[str]


def load_results(store: StorePath = "results", run_ids: Collection[str] | None = None) -> pd.DataFrame:
    """A row for each run that was asked for. Settings with no column of their own follow, by config key."""
    rows = [_result_row(entry) for entry in list_runs(Path(store).expanduser(), run_ids)]
    others = sorted({key for row in rows for key in row} - set(RESULT_COLUMNS))
    table = pd.DataFrame(rows, columns=[*RESULT_COLUMNS, *others], dtype=object)
    for column in table.columns.difference([*MEASURES, *COUNTS, "saturated"]):
        table[column] = _narrowest(table[column])
    return table.astype(
        {**dict.fromkeys(MEASURES, "float64"), **dict.fromkeys(COUNTS, "Int64"), "saturated": "boolean"}
    )


def load_steps(store: StorePath = "results", run_ids: Collection[str] | None = None) -> pd.DataFrame:
    """A row for each step after the checkpoint, of the finished runs and of their baselines' clean runs.

    Only clean runs have a `replica`; replica 0 is the twin.
    """
    root = Path(store).expanduser()
    entries = list_runs(root, run_ids)
    sources: list[tuple[tuple[Any, ...], Record]] = [
        ((f"{baseline_id}-clean{replica}", baseline_id, replica), record)
        for baseline_id in dict.fromkeys(entry.baseline_id for entry in entries if entry.baseline_id)
        for replica, record in enumerate(clean_records(root, baseline_id))
    ]
    sources += [((entry.run_id, entry.baseline_id, None), entry.record) for entry in entries if entry.record]
    return _stack(sources, STEPS, STEP_SCHEMA, ["run_id", "baseline_id", "replica"]).astype({"replica": "Int64"})


def load_events(store: StorePath = "results", run_ids: Collection[str] | None = None) -> pd.DataFrame:
    """A row for each fault that fired in a finished run."""
    return _run_tables(store, run_ids, EVENTS, EVENT_SCHEMA)


def load_alarms(store: StorePath = "results", run_ids: Collection[str] | None = None) -> pd.DataFrame:
    """A row for each alarm of a finished run, with the rank and layer that it points to."""
    return _run_tables(store, run_ids, ALARMS, ALARM_SCHEMA)


def clean_records(store: Path, baseline_id: str) -> list[Record]:
    """A baseline's clean runs: all of them or none, since some would give a narrower envelope."""
    baseline = intact_record(store / "baselines" / baseline_id)
    names = baseline.content["clean_ids"] if baseline else []
    records = [record for name in names if (record := intact_record(store / "clean" / name))]
    return records if len(records) == len(names) else []


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key, with lists spelled as on the command line."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value, separators=(",", ":")) if isinstance(value, list) else value
    return flat


def settings_row(request: Mapping[str, Any]) -> dict[str, Any]:
    settings = flatten(request.get("config", {}))
    named = {column: settings.pop(key, None) for column, key in SETTINGS.items()}
    others = {key: value for key, value in settings.items() if value is not None}
    return {**named, "protection": request.get("protection"), **others}


def _result_row(entry: Entry) -> dict[str, Any]:
    return {
        "run_id": entry.run_id,
        "baseline_id": entry.baseline_id,
        "status": entry.status,
        "error": entry.error,
        **settings_row(entry.request),
        **(entry.record.content["metrics"] if entry.record else {}),
    }


def _narrowest(column: pd.Series) -> pd.Series:
    """Whole numbers stay whole beside missing values, and mixed columns (10 and "1%") stay mixed."""
    if column.isna().any() and pd.api.types.infer_dtype(column) == "integer":
        return column.astype("Int64")
    return column.infer_objects()


def _run_tables(store: StorePath, run_ids: Collection[str] | None, name: str, schema: pa.Schema) -> pd.DataFrame:
    entries = list_runs(Path(store).expanduser(), run_ids)
    return _stack(
        [((e.run_id,), e.record) for e in entries if e.record and name in e.record.files], name, schema, ["run_id"]
    )


def _stack(
    sources: Iterable[tuple[tuple[Any, ...], Record]], name: str, schema: pa.Schema, labels: list[str]
) -> pd.DataFrame:
    """One table of each record, end to end, behind the columns that say whose rows they are."""
    keys, tables = [], []
    for key, record in sources:
        keys.append(key)
        tables.append(pq.ParquetFile(record.folder / name).read(use_threads=False))
    body = pa.concat_tables([schema.empty_table(), *tables], promote_options="default").to_pandas()
    owners = np.repeat(np.arange(len(keys)), [len(table) for table in tables])
    return pd.concat([pd.DataFrame(keys, columns=labels).iloc[owners].reset_index(drop=True), body], axis=1)
