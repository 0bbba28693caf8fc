"""Copies one store's records into another."""

import shutil
from collections import Counter

from trainsdc.analysis.store.catalog import document_or_none
from trainsdc.analysis.store.joining import covers, disagreement
from trainsdc.analysis.store.records import FAILURE, RECORD, REQUEST, Record, StoreError, write_document
from trainsdc.store.store import Slot, Store

# What others stand on comes first, so that a merge which is cut short leaves no run without its baseline.
KINDS = (
    "tokens",
    "checkpoints",
    "clean",
    "baselines",
    "calibrations",
    "traces",
    "trials",
    "snapshots",
    "screens",
    "runs",
)


def merge(source: Store, target: Store) -> Counter[str]:
    """Counts the records that were `copied`, `present` already, and `unfinished` or damaged in the source."""
    pairs = [
        (Slot(folder), target.slot(kind, folder.name))
        for kind in KINDS
        for folder in sorted(source.root.glob(f"{kind}/*/"))
    ]
    found = {theirs: theirs.find(name_damage=True) for theirs, _ in pairs}
    for theirs, ours in pairs:
        if (record := found[theirs]) and (own := ours.find(whole=False)) and (how := disagreement(record, own)):
            raise StoreError(
                f"{theirs.folder} and {ours.folder} have {how}, so nothing of {source.root} was merged. "
                "Keep these stores apart, or give each kind of machine a train.seed of its own."
            )
    target.create()
    counts: Counter[str] = Counter()
    for theirs, ours in pairs:
        with ours.locked():
            if request := document_or_none(theirs.folder / REQUEST):
                target.ensure_document(ours.folder / REQUEST, request)
            record, own = found[theirs], ours.find()
            if record and not (own and covers(own, record)):
                _copy(record, ours)
            elif not own and (failure := document_or_none(theirs.folder / FAILURE)):
                target.ensure_document(ours.folder / FAILURE, failure)
            counts["present" if own else "copied" if record else "unfinished"] += 1
    return counts


def _copy(record: Record, slot: Slot) -> None:
    draft = slot.draft()
    for name in record.files:
        with draft.file(name) as path:
            shutil.copyfile(record.folder / name, path)
    # With the source's own checksums, so that a bad copy is seen.
    write_document(slot.folder / RECORD, record.content)
    (slot.folder / FAILURE).unlink(missing_ok=True)
    slot.tidy()
