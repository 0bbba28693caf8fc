"""Intervals that assume little: D is heavy-tailed, and infinite for a diverged run."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

LEVEL = 0.95
LEAST_FOR_LEVEL = 6  # The range of fewer values misses their median more often than that allows.


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        if math.isnan(self.value):
            return "-"
        value, low, high = (format(number, spec) if spec else format_number(number) for number in vars(self).values())
        return value if low == high == value else f"{value} [{low}, {high}]"

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


NOTHING = Estimate(math.nan, math.nan, math.nan)


def format_number(number: float) -> str:
    """Two digits. Three near 1, where it matters on which side a ratio lies, and where a share is not quite 100."""
    if 99.5 <= number < 100:
        return f"{math.floor(10 * number) / 10}"
    if 0.9 < abs(number) < 1.1:
        return f"{number:.3g}"
    return f"{number:.0f}" if 10 <= abs(number) < 1e6 else f"{number:.2g}"


def median_interval(values: Iterable[float]) -> Estimate:
    """From order statistics. Under 6 values no interval reaches 95%, and this is their range."""
    ordered = sorted(value for value in values if not math.isnan(value))
    count = len(ordered)
    if not count:
        return NOTHING
    cut = beyond_interval(count)
    low, high = ordered[(count - 1) // 2], ordered[count // 2]
    return Estimate(low if low == high else (low + high) / 2, ordered[cut], ordered[-1 - cut])


@cache
def beyond_interval(count: int) -> int:
    """How many of `count` values lie beyond each end of their median's interval."""
    count = int(count)
    tails = np.cumsum([math.comb(count, below) / 2**count for below in range(count)])
    return max(0, int((tails <= (1 - LEVEL) / 2).sum()) - 1)


def signed_rank_interval(values: Iterable[float]) -> Estimate:
    """Hodges and Lehmann's estimate of the centre, with the exact interval of Wilcoxon's signed-rank test.

    It needs finite values that lie symmetrically about their centre. Under 6 values this is their range.
    """
    found = np.array(list(values), dtype=float)
    if not len(found):
        return NOTHING
    means = np.sort(np.add.outer(found, found)[np.triu_indices(len(found))] / 2)
    chances = np.ones(1)  # Of each sum of the ranks that have a plus sign.
    for rank in range(1, len(found) + 1):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    cut = max(0, int((np.cumsum(chances) <= (1 - LEVEL) / 2).sum()) - 1)
    return Estimate(float(np.median(means)), float(means[cut]), float(means[-1 - cut]))


def clustered_share_interval(hits: Sequence[int], trials: Sequence[int]) -> Estimate:
    """Wilson's, on as many fewer trials as the clusters' shares vary by more than chance (Rao and Scott, 1992)."""
    counts, sizes = np.array(hits), np.array(trials)
    share = counts.sum() / sizes.sum()
    excess = 1.0
    if 0 < share < 1 and len(sizes) > 1:
        excess = max(1.0, ((counts - share * sizes) ** 2 / (sizes * share * (1 - share))).sum() / (len(sizes) - 1))
    return replace(share_interval(round(counts.sum() / excess), round(sizes.sum() / excess)), value=100 * share)


def share_interval(hits: int, trials: int) -> Estimate:
    """Wilson's interval, in percent."""
    from scipy.stats import binomtest  # Slow to import, and most commands need no share.

    if not trials:
        return NOTHING
    low, high = binomtest(int(hits), int(trials)).proportion_ci(LEVEL, method="wilson")
    return Estimate(100 * hits / trials, 100 * float(low), 100 * float(high))


def rank_correlation(first: np.ndarray, second: np.ndarray, resamples: int = 2000) -> Estimate:
    """Spearman's, with the percentile interval of a bootstrap over the pairs. It takes infinite values and ties."""
    from scipy.stats import rankdata

    if len(first) < LEAST_FOR_LEVEL:
        return NOTHING
    draws = np.random.default_rng(0).integers(len(first), size=(resamples, len(first)))
    samples = np.vstack([np.arange(len(first)), draws])
    a, b = (rankdata(values[samples], axis=1) - (len(first) + 1) / 2 for values in (first, second))
    with np.errstate(invalid="ignore"):
        found = (a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1))
    if math.isnan(found[0]):
        return NOTHING
    return Estimate(float(found[0]), *map(float, np.nanquantile(found[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])))
