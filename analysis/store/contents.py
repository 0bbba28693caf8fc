"""All that a store holds, read and verified once however many tables are made from it."""

import logging
import os
from collections.abc import Collection, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from trainsdc.analysis.stats.exponent_risk import ExponentProfile
from trainsdc.analysis.stats.metrics import lost_updates
from trainsdc.analysis.store.archives import opened
from trainsdc.analysis.store.catalog import intact_record, list_runs
from trainsdc.analysis.store.records import ALARMS, ERRORS, EVENTS, INCIDENTS, STEPS, Record
from trainsdc.analysis.store.rows import results_table, settings_row, typed
from trainsdc.analysis.store.schema import (
    ALARM_SCHEMA,
    ERROR_SCHEMA,
    EVENT_SCHEMA,
    INCIDENT_SCHEMA,
    K_COLUMN,
    MEASURED,
    STEP_SCHEMA,
)

log = logging.getLogger(__name__)

StorePath = str | os.PathLike[str]
Ids = Collection[str] | None
Source = tuple[tuple[Any, ...], Record]

LEAST_REASSESSMENTS = 12

_OF_TRIAL = ("checkpoint_id", "steps", "false_alarms")
_OF_UPDATES = ["faulty", "skipped", "grad_norm"]
_FLAGS = (
    *("rank", "device", "elements", "module", "phase"),
    *("detected", "detected_by", "located", "masked", "masked_later", "replayed", "rejected"),
)


class StoreContents:
    def __init__(self, store: StorePath, run_ids: Ids = None) -> None:
        self.name = Path(store).expanduser().resolve().name
        self.root = opened(Path(store).expanduser())
        self.entries = {entry.run_id: entry for entry in list_runs(self.root, run_ids)}
        self._record = cache(intact_record)

    @cached_property
    def results(self) -> pd.DataFrame:
        return results_table(self.entries.values(), self._lost_updates)

    def _lost_updates(self, record: Record) -> dict[str, Any]:
        """For a run from before clipping counted, whose `saturated` knows only of skipped steps."""
        own = record.content.get("twin_id")
        twins = self.records("runs", [own]).values() if own else self.clean_runs(record.content["baseline_id"])
        for twin in twins:
            steps = (pq.read_table(one.folder / STEPS, columns=_OF_UPDATES).to_pylist() for one in (record, twin))
            return lost_updates(next(steps), next(steps), record.content["config"]["train"]["clip"])
        return {}

    @cached_property
    def finished(self) -> pd.DataFrame:
        return self.results[self.results["status"].isin(MEASURED)]

    @cached_property
    def finished_with_checkpoints(self) -> pd.DataFrame:
        checkpoints = {name: record.content["checkpoint_id"] for name, record in self.records("baselines").items()}
        runs = self.finished
        return runs.assign(checkpoint_id=runs["baseline_id"].map(checkpoints)).dropna(subset="checkpoint_id")

    def steps(self, run_ids: Ids = None) -> pd.DataFrame:
        entries = [self.entries[name] for name in (self.entries if run_ids is None else run_ids)]
        sources: list[Source] = [
            ((f"{baseline_id}-clean{replica}", baseline_id, replica), record)
            for baseline_id in dict.fromkeys(entry.baseline_id for entry in entries if entry.baseline_id)
            for replica, record in enumerate(self.clean_runs(baseline_id))
        ]
        for baseline_id in {entry.baseline_id for entry in entries if entry.record} - {key[1] for key, _ in sources}:
            log.warning(
                "Baseline %s lacks its clean runs. Repeat the `trainsdc run` command to rebuild them.", baseline_id
            )
        sources += [((entry.run_id, entry.baseline_id, None), entry.record) for entry in entries if entry.record]
        return _stack(sources, STEPS, STEP_SCHEMA, ["run_id", "baseline_id", "replica"]).astype({"replica": "Int64"})

    def events(self, run_ids: Ids = None) -> pd.DataFrame:
        return _stack(self._having(EVENTS, run_ids), EVENTS, EVENT_SCHEMA, ["run_id"])

    def alarms(self, run_ids: Ids = None) -> pd.DataFrame:
        return _stack(self._having(ALARMS, run_ids), ALARMS, ALARM_SCHEMA, ["run_id"])

    def incidents(self, run_ids: Ids = None) -> pd.DataFrame:
        table = _stack(self._having(INCIDENTS, run_ids), INCIDENTS, INCIDENT_SCHEMA, ["run_id"])
        return table.astype({field.name: "Int64" for field in INCIDENT_SCHEMA if field.type == pa.int64()})

    @cached_property
    def protected_events(self) -> pd.DataFrame:
        """Only the columns that recall needs, which in a large store is most of the time saved."""
        schema = pa.schema([EVENT_SCHEMA.field(name) for name in _FLAGS])
        return _stack(self._having(ALARMS, None), EVENTS, schema, ["run_id"])

    @cached_property
    def all_traces(self) -> pd.DataFrame:
        return self.traces()

    def traces(self, trace_ids: Ids = None) -> pd.DataFrame:
        records = self.records("traces", trace_ids)
        errors = _stack([((name,), record) for name, record in records.items()], ERRORS, ERROR_SCHEMA, ["trace_id"])
        settings = [
            {
                "trace_id": name,
                "checkpoint_id": record.content["checkpoint_id"],
                **settings_row(record.content),
                **{key: record.content["event"][key] for key in ("module", "layer", "phase")},
                "protection": "none",
            }
            for name, record in records.items()
        ]
        errors = errors.rename(columns={"layer": "at_layer", "module": "at_module"}).astype({"at_layer": "Int64"})
        return errors.merge(typed(settings), on="trace_id") if records else errors

    @cached_property
    def profiles(self) -> dict[str, tuple[str, ExponentProfile]]:
        """Each exponent calibration's model and profile, by its id."""
        return {
            name: (record.content["config"]["model"]["name"], ExponentProfile(**record.content["state"]["profile"]))
            for name, record in self.records("calibrations").items()
            if record.content["protection"] == "exponent_scaling"
            and record.content["state"]["profile"]
            and record.content["settings"]["k"] == "auto"
        }

    @cached_property
    def trials(self) -> pd.DataFrame:
        """Each count of false alarms, with its settings."""
        return typed(
            [
                {"trial_id": name, **{key: record.content[key] for key in _OF_TRIAL}, **settings_row(record.content)}
                for name, record in self.records("trials").items()
            ]
        )

    @cached_property
    def held_k(self) -> pd.DataFrame:
        """The runs without faults and the trials in which exponent scaling often reassessed its `k`, step by step."""
        runs, trials = self.finished_with_checkpoints, self.records("trials")
        records = {name: self.entries[name].record for name in runs.loc[runs["fault"] == "none", "run_id"]} | trials
        checkpoints = dict(zip(runs["run_id"], runs["checkpoint_id"], strict=True))
        rows = []
        for name, record in records.items():
            if record and STEPS in record.files and (row := settings_row(record.content)).get(K_COLUMN) == "auto":
                held = pq.read_table(record.folder / STEPS, columns=["k"])["k"].to_pylist()
                held = held[name in trials :]  # A trial's first step only measures.
                if len(held) >= LEAST_REASSESSMENTS * row["protection.exponent_scaling.interval"]:
                    checkpoint = checkpoints.get(name) or record.content["checkpoint_id"]
                    rows.append({"id": name, "checkpoint_id": checkpoint, **row, "k": held})
        return typed(rows)

    def records(self, kind: str, ids: Ids = None) -> dict[str, Record]:
        folders = sorted(self.root.glob(f"{kind}/*/")) if ids is None else [self.root / kind / name for name in ids]
        return {folder.name: record for folder in folders if (record := self._record(folder))}

    def clean_runs(self, baseline_id: str) -> list[Record]:
        """All of them or none, since some would give a narrower envelope."""
        baseline = self._record(self.root / "baselines" / baseline_id)
        names = baseline.content["clean_ids"] if baseline else []
        records = list(self.records("clean", names).values())
        return records if len(records) == len(names) else []

    def _having(self, file: str, run_ids: Ids) -> list[Source]:
        entries = (self.entries[name] for name in (self.entries if run_ids is None else run_ids))
        return [((entry.run_id,), entry.record) for entry in entries if entry.record and file in entry.record.files]


def _stack(sources: Iterable[Source], name: str, schema: pa.Schema, labels: Sequence[str]) -> pd.DataFrame:
    """One table of each record, end to end, behind the columns that say whose rows they are."""
    keys, tables = [], []
    for key, record in sources:
        keys.append(key)
        tables.append(pq.ParquetFile(record.folder / name).read(schema.names, use_threads=False))
    body = pa.concat_tables([schema.empty_table(), *tables], promote_options="default").to_pandas()
    owners = np.repeat(np.arange(len(keys)), [len(table) for table in tables])
    return pd.concat([pd.DataFrame(keys, columns=labels).iloc[owners].reset_index(drop=True), body], axis=1)
