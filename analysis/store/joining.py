"""Whether two records of one id, from different stores, may stand for each other."""

import json

import pyarrow.parquet as pq

from trainsdc.analysis.store.records import STEPS, Record


def covers(ours: Record, theirs: Record) -> bool:
    """A screen's record grows, so the one with more faults is kept."""
    if "screen_id" in ours.content:
        return ours.content["faults"] >= theirs.content["faults"]
    return set(theirs.files) <= set(ours.files)


def disagreement(theirs: Record, ours: Record) -> str | None:
    """An id names settings, not hardware. One machine's run beside another's baseline would be a wrong number."""
    shared = [name for name in theirs.files if name in ours.files and name.endswith((".safetensors", ".bin"))]
    if _numbers(theirs, shared) == _numbers(ours, shared):
        return None
    first, second = (record.content.get("environment", {}) for record in (theirs, ours))
    causes = [f"{key} {first[key]} against {second.get(key)}" for key in first if first[key] != second.get(key)]
    return f"the same settings but different numbers ({'; '.join(causes) or 'although from like machines'})"


def _numbers(record: Record, files: list[str]) -> str:
    """As text, in which a NaN equals itself."""
    losses = pq.read_table(record.file(STEPS), columns=["loss"]).to_pydict() if STEPS in record.files else None
    digests = [record.content["files"][name] for name in files]
    return json.dumps([digests, losses, record.content.get("envelope"), record.content.get("state")])
