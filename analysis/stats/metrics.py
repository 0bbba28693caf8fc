"""How far a faulted run moved from its twin, against the spread between clean runs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

LEAST_ULPS = 16
LEAST_POSITIONS = 16
# An update is lost if clipping leaves the clean part of its gradient less than this share of its usual length.
LOST_BELOW = 0.1

# A metric -> the column of its envelope.
ENVELOPES = {"d_tail": "e_tail", "kl": "e_kl", "delta_ppl": "e_ppl", "top1": "e_top1", "weight_l2": "e_weight_l2"}


@dataclass(frozen=True)
class Envelope:
    e_max: float
    e_final: float
    # The least value of each that is more than the rounding of the loss itself.
    e_max_floor: float
    e_final_floor: float


@dataclass(frozen=True)
class Comparison:
    """A run's last weights against its twin's, on that many held-out positions."""

    ppl: float
    delta_ppl: float
    top1: float
    weight_l2: float
    kl: float
    positions: int


@dataclass(frozen=True)
class Spread:
    """A metric's largest value between any two clean runs, and the least that is more than rounding or chance."""

    largest: float
    floor: float


def envelope(clean_losses: Sequence[Sequence[float]]) -> Envelope:
    """From one row of losses for each clean run, the twin first."""
    losses = np.array(clean_losses, dtype=np.float64)
    spread = losses.max(axis=0) - losses.min(axis=0)
    floor = _rounding(losses[0])
    widest = int(spread.argmax())
    return Envelope(float(spread[widest]), float(spread[-1]), float(floor[widest]), float(floor[-1]))


def tail_spread(clean_losses: Sequence[Sequence[float]]) -> Spread:
    tails = _tail(np.array(clean_losses, dtype=np.float64)).mean(axis=1)
    return Spread(float(np.ptp(tails)), float(_rounding(tails[0])))


def held_out_spreads(pairs: Sequence[Comparison]) -> dict[str, Spread]:
    """From every ordered pair of clean runs. That of top1 is the share of positions at which two disagree."""
    ppl = pairs[0].ppl
    rounding = float(_rounding(math.log(ppl)))
    return {
        "kl": Spread(max(pair.kl for pair in pairs), rounding**2 / 2),
        "delta_ppl": Spread(max(pair.delta_ppl for pair in pairs), rounding * ppl),
        # Half a position less, so that no rounding of a percentage decides.
        "top1": Spread(100 - min(pair.top1 for pair in pairs), 100 * (LEAST_POSITIONS - 0.5) / pairs[0].positions),
        "weight_l2": Spread(max(pair.weight_l2 for pair in pairs), 100 * LEAST_ULPS * 2.0**-24),
    }


def deviation(
    losses: Sequence[float], twin: Sequence[float], faulty_steps: Collection[int], diverged: bool
) -> dict[str, float]:
    """Dmax, Dfinal, Dmax without the faulty steps' own losses, and the mean of the last tenth. All are signed."""
    if diverged:
        return dict.fromkeys(("d_max", "d_final", "d_max_after", "d_tail"), math.inf)
    difference = np.array(losses, dtype=np.float64) - np.array(twin, dtype=np.float64)
    steps = np.arange(len(difference))
    counted = np.isfinite(difference) & (steps >= min(faulty_steps, default=0))
    between = difference[counted & ~np.isin(steps, list(faulty_steps))]
    tail = _tail(difference)
    return {
        "d_max": float(difference[counted].max()),
        "d_final": float(difference[-1]),
        "d_max_after": float(between.max()) if len(between) else math.nan,
        "d_tail": float(tail[np.isfinite(tail)].mean()),
    }


def is_lost(skipped: bool, grad_norm: float, clean_norm: float, clip: float | None) -> bool:
    """Whether a faulty step's update was skipped, or emptied by clipping."""
    return skipped or (clip is not None and max(clean_norm, clip) < LOST_BELOW * max(grad_norm, clip))


def lost_updates(
    steps: Sequence[Mapping[str, Any]], twin: Sequence[Mapping[str, Any]], clip: float | None
) -> dict[str, Any]:
    """The columns `lost_updates` and `saturated`, from the rows of a run's steps and of its twin's."""
    faulty = [(row, clean) for row, clean in zip(steps, twin, strict=False) if row["faulty"]]
    lost = sum(is_lost(row["skipped"], row["grad_norm"], clean["grad_norm"], clip) for row, clean in faulty)
    return {"lost_updates": lost, "saturated": 2 * lost > len(faulty)}


def normalize(d_max: float, d_final: float, spread: Envelope) -> dict[str, Any]:
    """D / E. Where E is only rounding, the ratio is missing and `norm_note` says why."""
    resolved = {"Emax": spread.e_max >= spread.e_max_floor, "Efinal": spread.e_final >= spread.e_final_floor}
    unresolved = " and ".join(name for name, large in resolved.items() if not large)
    return {
        "e_max": spread.e_max,
        "e_final": spread.e_final,
        "d_max_norm": d_max / spread.e_max if resolved["Emax"] else None,
        "d_final_norm": d_final / spread.e_final if resolved["Efinal"] else None,
        "norm_note": f"{unresolved} under {LEAST_ULPS} fp32 ulps of the loss" if unresolved else None,
    }


def normalize_others(metrics: Mapping[str, Any], spreads: Mapping[str, Spread]) -> dict[str, Any]:
    """Each of ENVELOPES over its spread. Where a ratio is missing, `envelope_note` says why."""
    found: dict[str, Any] = {}
    small, unknown = [], []
    for name, column in ENVELOPES.items():
        spread, value = spreads.get(name), metrics[name]
        found |= {column: spread and spread.largest, f"{name}_norm": None}
        if spread is None:
            unknown.append(column)
        elif not spread.largest >= spread.floor:
            small.append(column)
        elif value is not None:
            found[f"{name}_norm"] = (100 - value if name == "top1" else value) / spread.largest
    notes = [
        small and f"{', '.join(small)} too small to divide by",
        unknown and f"no {', '.join(unknown)}, since the clean runs kept no weights: use a new store= to get them",
    ]
    return found | {"envelope_note": "; ".join(note for note in notes if note) or None}


def _tail(by_step: np.ndarray) -> np.ndarray:
    """The last tenth of the steps, rounded up."""
    return by_step[..., -math.ceil(by_step.shape[-1] / 10) :]


def _rounding(loss: Any) -> Any:
    return LEAST_ULPS * np.spacing(np.abs(loss).astype(np.float32))
