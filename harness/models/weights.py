"""A model's weights as tensors by name."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that a pretrained checkpoint holds too, such as a router's bias."""
    stored = model.state_dict()
    return {name: stored[name] for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in stored}


def set_weights(own: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """In place, since a compiled pass knows the weights by their addresses."""
    torch._foreach_copy_(list(own.values()), [values[name] for name in own])


def distance(weights: Mapping[str, Tensor], reference: Mapping[str, Tensor], names: Iterable[str]) -> float:
    """The L2 distance over those tensors, as a percentage of the reference's norm."""
    apart = size = 0.0
    for name in names:
        # In pieces that fit the cache, since float64 copies of whole matrices would take most of the time.
        pieces = (tensors[name].cpu().flatten().split(2**16) for tensors in (weights, reference))
        for ours, theirs in zip(*pieces, strict=True):
            exact = theirs.double()
            apart += float((ours.double() - exact).square().sum())
            size += float(exact.square().sum())
    return 100 * (apart / size) ** 0.5
