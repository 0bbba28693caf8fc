"""How much a flipped exponent bit can amplify gradients that were scaled by 2^k."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CODES = 256
LARGEST_FINITE_CODE = 254
LARGEST_K = 126  # Beyond it, 2^-k is not a normal number.
LARGEST_SEARCHED = 40
TOLERANCE = 1.25


@dataclass(frozen=True)
class ExponentProfile:
    """`histogram` counts the 8-bit exponent codes of unscaled gradients; `top_code` is the largest of any."""

    histogram: Sequence[int]
    top_code: int
    exponent_bits: Sequence[int]

    @property
    def largest_safe_k(self) -> int:
        return min(LARGEST_K, LARGEST_FINITE_CODE - self.top_code)

    def risk(self, k: int) -> float:
        counts = np.array(self.histogram[1:], dtype=np.float64)  # Zeros, with code 0, do not scale.
        scaled = np.arange(1, CODES) + k
        return float(
            sum(counts[scaled >> j & 1 == 0].sum() / counts.sum() * (2.0**2**j - 1) ** 2 for j in self.exponent_bits)
        )

    def best_k(self) -> int:
        """Ties go to the smallest."""
        return min(range(min(LARGEST_SEARCHED, self.largest_safe_k) + 1), key=self.risk)

    def admits(self, k: int) -> bool:
        return k <= self.largest_safe_k and self.risk(k) <= TOLERANCE * self.risk(self.best_k())

    def next_k(self, held: int | None) -> int:
        """A k is kept for as long as it is admissible."""
        return held if held is not None and self.admits(held) else self.best_k()
