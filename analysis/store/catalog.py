"""The runs that a store was asked for, and how far each has come."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainsdc.analysis.store.records import (
    FAILURE,
    MARKER,
    RECORD,
    REQUEST,
    DamagedFileError,
    Record,
    StoreError,
    read_document,
    read_record,
)

log = logging.getLogger(__name__)

_LEFT_OUT = "%s, and is left out until a repeat of its `trainsdc run` command rebuilds it."


@dataclass(frozen=True)
class Entry:
    run_id: str
    request: dict[str, Any]
    record: Record | None
    error: str | None

    @property
    def baseline_id(self) -> str | None:
        return self.request.get("baseline_id")

    @property
    def status(self) -> str:
        if self.record:
            return self.record.content["status"]
        return "failed" if self.error else "incomplete"


def require_store(store: Path) -> None:
    if not (store / MARKER).exists() and not (store / "runs").is_dir():
        inside = " or ".join(str(marker.parent) for marker in sorted(store.glob(f"*/{MARKER}"))[:3])
        fix = f"Did you mean {inside}?" if inside else "Name the folder given to `trainsdc run store=...`."
        raise StoreError(f"{store} is not a trainsdc store. {fix}")
    document_or_none(store / MARKER)


def list_runs(store: Path, only: Collection[str] | None = None) -> list[Entry]:
    """In the order asked for. A run with a damaged file is named in a warning, and is not finished."""
    require_store(store)
    folders = store.glob("runs/*/") if only is None else (store / "runs" / name for name in only)
    entries = [_entry(folder) for folder in folders if (folder / REQUEST).exists() or (folder / RECORD).exists()]
    return sorted(entries, key=lambda entry: (entry.request.get("order", []), entry.run_id))


def intact_record(folder: Path, whole: bool = False, warning: str | None = _LEFT_OUT) -> Record | None:
    """The record in `folder`, if it is finished and undamaged. Unless `whole`, large files go unchecked."""
    try:
        if record := read_record(folder):
            record.verify(record.files if whole else record.tables)
    except DamagedFileError as damage:
        if warning:
            log.warning(warning, damage)
        return None
    return record


def _entry(folder: Path) -> Entry:
    record = intact_record(folder)
    if record:
        return Entry(folder.name, document_or_none(folder / REQUEST) or record.content, record, None)
    failure = document_or_none(folder / FAILURE) or {}
    return Entry(folder.name, document_or_none(folder / REQUEST) or {}, None, failure.get("error"))


def document_or_none(path: Path, warning: str = _LEFT_OUT) -> dict[str, Any] | None:
    try:
        return read_document(path)
    except DamagedFileError as damage:
        log.warning(warning, damage)
        return None
