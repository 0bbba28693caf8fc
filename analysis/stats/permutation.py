"""Spearman's correlation of a few points, with its exact p-value."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

MOST_POINTS = 12


def spearman(these: Iterable[float], those: Iterable[float]) -> float:
    """Where either side is all ties, nothing is ranked."""
    first, second = _centred_ranks(these), _centred_ranks(those)
    size = (_dot(first, first) * _dot(second, second)) ** 0.5
    return _dot(first, second) / size if size else 0.0


def exact_p(these: Iterable[float], those: Iterable[float]) -> float:
    """The share of all pairings whose correlation is as far from 0, on either side. For up to MOST_POINTS."""
    first, second = _centred_ranks(these), _centred_ranks(those)
    # Pairings that have used the same points are counted together, by their sum so far.
    sums = {frozenset[int](): Counter([0])}
    for rank in first:
        longer: dict[frozenset[int], Counter[int]] = {}
        for used, counts in sums.items():
            for point in set(range(len(second))) - used:
                added = {total + rank * second[point]: count for total, count in counts.items()}
                longer.setdefault(used | {point}, Counter()).update(added)
        sums = longer
    [counts], seen = sums.values(), abs(_dot(first, second))
    return sum(count for total, count in counts.items() if abs(total) >= seen) / counts.total()


def _centred_ranks(values: Iterable[float]) -> list[int]:
    """Doubled, so that those of ties are whole numbers too."""
    ranks = pd.Series(list(values), dtype=float).rank()
    return [int(2 * rank) - len(ranks) - 1 for rank in ranks]


def _dot(first: list[int], second: list[int]) -> int:
    return sum(a * b for a, b in zip(first, second, strict=True))
