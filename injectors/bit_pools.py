"""The bit positions that a fault may touch. Position 0 is the lowest bit of the mantissa."""

import torch

from trainsdc.injectors.bits import mantissa_width, type_name, width
from trainsdc.injectors.errors import InjectionError, unknown

BitPool = str | tuple[int, ...]


def pool_positions(pool: BitPool, dtype: torch.dtype) -> list[int]:
    sign, mantissa = width(dtype) - 1, mantissa_width(dtype)
    named = {
        "any": list(range(sign + 1)),
        "no_top_exponent": [*range(sign - 1), sign],
        "exponent": list(range(mantissa, sign)),
        "mantissa": list(range(mantissa)),
        "sign": [sign],
    }
    if isinstance(pool, str):
        if pool not in named:
            raise InjectionError(unknown("bit_pool", pool, [*named, "or a list such as [0,1,2]"]))
        return named[pool]
    if not pool or len(set(pool)) < len(pool) or not set(pool) <= set(named["any"]):
        raise InjectionError(
            f"bit_pool={list(pool)} does not fit {type_name(dtype)}. List distinct positions from 0 to {sign}."
        )
    return sorted(pool)
