from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainsdc.injectors.bit_pools import BitPool, pool_positions
from trainsdc.injectors.bits import raw_bits, type_name
from trainsdc.injectors.errors import InjectionError
from trainsdc.injectors.faults import Change, Fault, locate, register_fault
from trainsdc.injectors.schedule import Strike


@register_fault
@dataclass(frozen=True)
class BitFlip(Fault):
    """Flips `bits` distinct bits of `bit_pool` in each struck element."""

    name = "bitflip"
    bits: int = 4
    bit_pool: BitPool = "any"

    def check(self, dtype: torch.dtype) -> None:
        available = len(pool_positions(self.bit_pool, dtype))
        if self.bits not in range(1, available + 1):
            pool = self.bit_pool if isinstance(self.bit_pool, str) else list(self.bit_pool)
            raise InjectionError(
                f"bits={self.bits} does not fit: bit_pool={pool} has {available} in {type_name(dtype)}. "
                f"Choose 1 to {available}."
            )

    def corrupt(self, tensor: Tensor, strike: Strike) -> Change:
        indices = strike.choose_indices(tensor.numel())
        masks = _draw_masks(
            pool_positions(self.bit_pool, tensor.dtype), self.bits, len(indices), strike.generator("bits")
        )
        signed = torch.from_numpy(masks.astype(f"int{8 * tensor.element_size()}")).to(tensor.device)
        return Change(indices, (raw_bits(tensor)[locate(tensor, indices)] ^ signed).view(tensor.dtype))


def _draw_masks(positions: list[int], bits: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Floyd's sampling, for all elements at once: every subset of `bits` positions is equally likely."""
    single = np.uint64(1) << np.array(positions, dtype=np.uint64)
    masks = np.zeros(count, dtype=np.uint64)
    for top in range(len(positions) - bits, len(positions)):
        drawn = single[rng.integers(top + 1, size=count)]
        masks |= np.where(masks & drawn, single[top], drawn)
    return masks
