"""From one value for each training seed to a verdict."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from trainsdc.analysis.stats.intervals import LEAST_FOR_LEVEL, NOTHING, Estimate, signed_rank_interval

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
TOO_FEW = f"needs {LEAST_FOR_LEVEL} training seeds"
# The standard errors between two values that a test at 2.5% tells apart 80% of the time.
_TO_TELL_APART = 2.8


@dataclass(frozen=True)
class Scale:
    """`none` is the value with no effect, and `material` the least that would matter. Ratios are judged as logs."""

    none: float
    material: float
    logarithmic: bool = False


RATIO = Scale(1, 2, logarithmic=True)
CORRELATION = Scale(0, 0.3)
POINTS = Scale(0, 20)


@dataclass(frozen=True)
class Finding:
    """`kl` is the same figure for that metric. `shown` has the runs to draw, with a `row` and a `series` for each."""

    ours: str
    verdict: str
    seeds: int = 0
    pairs: int = 0
    note: str = ""
    kl: str = ""
    controls: str = ""
    estimate: Estimate = NOTHING
    parts: Mapping[str, "Finding"] = field(default_factory=dict)
    shown: pd.DataFrame | None = field(default=None, compare=False)

    def noting(self, *notes: str) -> "Finding":
        return replace(self, note="; ".join(filter(None, [self.note, *notes])))


NOTHING_RUN = Finding("-", NOT_RUN)


def ratio(larger: float, smaller: float) -> float:
    """Equal values tie, two diverged runs among them. A value below 0 counts as none at all."""
    larger, smaller = max(larger, 0.0), max(smaller, 0.0)
    if larger == smaller:
        return 1.0
    return larger / smaller if smaller else math.inf


def estimate_of(values: Iterable[float], scale: Scale) -> Estimate:
    if not scale.logarithmic:
        return signed_rank_interval(values)
    return Estimate(*(math.exp(log) for log in vars(signed_rank_interval(map(math.log, values))).values()))


def judge(values: pd.Series, scale: Scale, wording: str, used: pd.DataFrame) -> Finding:
    """It holds if the whole interval shows an effect, and does not if the interval rules out a material one."""
    if values.empty:
        return NOTHING_RUN
    estimate = estimate_of(values, scale)
    if len(values) < LEAST_FOR_LEVEL:
        verdict, note = INCONCLUSIVE, TOO_FEW
    elif estimate.low > scale.none:
        verdict, note = HOLDS, ""
    elif estimate.high < scale.none:
        verdict, note = FAILS, "reversed"
    elif estimate.high < scale.material:
        verdict, note = FAILS, f"{scale.material:g}{'x' * scale.logarithmic} or more is ruled out"
    elif estimate.value == scale.none == scale.material:
        verdict, note = INCONCLUSIVE, "the estimate is at the limit, so no number of runs is sure to decide it"
    else:
        seeds = _seeds_to_decide(values, estimate, scale)
        verdict = INCONCLUSIVE
        note = f"about {seeds} training seeds, or {seeds * len(used) // len(values):,} runs, would decide it"
    pairs = len(used[["train_seed", "fault_seed"]].drop_duplicates())
    return Finding(wording.format(estimate), verdict, len(values), pairs, note, estimate=estimate)


def _seeds_to_decide(values: pd.Series, estimate: Estimate, scale: Scale) -> int:
    """With 80% power, if the estimate is right: enough for its interval to leave the further of the two limits."""
    plain = np.log if scale.logarithmic else np.asarray
    distance = np.abs(plain([scale.none, scale.material]) - plain(estimate.value)).max()
    return max(len(values) + 1, math.ceil((_TO_TELL_APART * plain(values).std(ddof=1) / distance) ** 2 + 2))


def unless_at_ceiling(finding: Finding, sides: Sequence[pd.DataFrame]) -> Finding:
    """Sides that have all lost most of their updates, or diverged, do not differ by what struck them."""
    if finding.verdict == NOT_RUN or not all(side["spoiled"].mean() > 0.5 for side in sides):
        return finding
    note = "at the ceiling: most runs are saturated or diverged, so only milder faults can decide it"
    return replace(finding, verdict=INCONCLUSIVE, note=note)


def all_of(parts: Mapping[str, Finding]) -> Finding:
    ran = {name: part for name, part in parts.items() if part.verdict != NOT_RUN}
    if not ran:
        return NOTHING_RUN
    verdicts = {part.verdict for part in parts.values()}
    shown = [part.shown.assign(series=name) for name, part in ran.items() if part.shown is not None]

    def joined(text: str, among: Mapping[str, Finding], between: str = " ") -> str:
        return "; ".join(f"{name}{between}{getattr(part, text)}" for name, part in among.items() if getattr(part, text))

    return Finding(
        joined("ours", {name: ran.get(name, replace(part, ours=NOT_RUN)) for name, part in parts.items()}),
        FAILS if FAILS in verdicts else HOLDS if verdicts == {HOLDS} else INCONCLUSIVE,
        min(part.seeds for part in ran.values()),
        min(part.pairs for part in ran.values()),
        joined("note", parts, ": "),
        joined("kl", ran),
        parts=parts,
        shown=pd.concat(shown) if shown else None,
    )
