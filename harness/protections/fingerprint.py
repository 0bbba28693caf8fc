"""The paper's 128-bit fingerprint of a tensor."""

import torch
from torch import Tensor

from trainsdc.injectors.bits import raw_bits, width

# SplitMix64's constants, as signed integers.
_STRIDE, _FIRST, _SECOND = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def fingerprint(tensor: Tensor) -> Tensor:
    """Two 64-bit words. The first sees any one changed element, and the second stops pairs from cancelling."""
    size = width(tensor.dtype)
    bits = raw_bits(tensor).flatten().long() & (2**size - 1)
    index = torch.arange(len(bits), device=bits.device)
    lanes = bits << size * (index % (64 // size))
    return torch.stack([torch.hash_tensor(word).view(torch.int64) for word in (lanes, _mix(index, bits))])


def _mix(index: Tensor, bits: Tensor) -> Tensor:
    """The multiplications make it non-linear over XOR."""
    mixed = (index + 1) * _STRIDE + bits
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        mixed = (mixed ^ (mixed >> shift & 2 ** (64 - shift) - 1)) * factor
    return mixed
