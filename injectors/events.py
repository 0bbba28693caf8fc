"""The record of one fault that fired."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainsdc.injectors.bits import raw_bits, type_name, width
from trainsdc.injectors.faults import Change, locate
from trainsdc.injectors.schedule import Strike

DETAIL_CAP = 128


@dataclass(frozen=True)
class Event:
    """`indices`, `masks`, `before` and `after` list the first DETAIL_CAP elements; the rest covers all."""

    step: int
    rank: int
    microbatch: int
    layer: int
    module: str
    phase: str
    dtype: str
    shape: list[int]
    elements: int
    max_abs_change: float
    relative_change: float
    nonfinite_elements: int
    hits_under_mask: int | None
    indices: list[int]
    masks: list[int]
    before: list[float]
    after: list[float]


def describe(strike: Strike, clean: Tensor, change: Change, attention_mask: Tensor | None) -> Event:
    where = locate(clean, change.indices)
    before, after = clean[where], change.values
    flipped = raw_bits(before) ^ raw_bits(after)
    difference = after.double() - before.double()
    hidden = None if attention_mask is None else int((attention_mask.expand(clean.shape)[where] < 0).sum())
    return Event(
        step=strike.step,
        rank=strike.rank,
        microbatch=strike.microbatch,
        layer=strike.site.layer,
        module=strike.site.module,
        phase=strike.site.phase,
        dtype=type_name(clean.dtype),
        shape=list(clean.shape),
        elements=int(flipped.count_nonzero()),
        max_abs_change=float(difference.abs().max()),
        relative_change=float(difference.norm() / torch.linalg.vector_norm(clean, dtype=torch.float64)),
        nonfinite_elements=int((~after.isfinite()).sum()),
        hits_under_mask=hidden,
        indices=change.indices[:DETAIL_CAP].tolist(),
        masks=[mask % 2 ** width(clean.dtype) for mask in flipped[:DETAIL_CAP].tolist()],
        before=before[:DETAIL_CAP].tolist(),
        after=after[:DETAIL_CAP].tolist(),
    )
