"""The forward and backward passes of one step, over logical ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from trainsdc.injectors.context import Context

Surround = Callable[[Context], AbstractContextManager[Any]]


def run_passes(
    parameters: Sequence[nn.Parameter],
    loss_fn: Callable[[Any], Tensor],
    ranks: Mapping[int, Sequence[Any]],
    surround: Surround,
    scale: Callable[[Tensor], Tensor],
    attempt: int = 0,
) -> dict[int, list[float]]:
    """Leaves the gradient of the scaled mean loss in .grad, and returns each rank's microbatch losses.

    Each rank has a gradient of its own, and they are summed in the order of `ranks`. Running them in that
    order too keeps two copies of the gradient alive, however many ranks there are.
    """
    count = sum(len(microbatches) for microbatches in ranks.values())
    total: dict[nn.Parameter, Tensor] = {}
    losses: dict[int, list[Tensor]] = {}
    for rank, microbatches in ranks.items():
        for parameter in parameters:
            parameter.grad = None
        for index, microbatch in enumerate(microbatches):
            with surround(Context(rank, index, attempt)):
                loss = loss_fn(microbatch)
                with torch.autocast(loss.device.type, enabled=False):  # In case the caller's encloses the step.
                    scale(loss / count).backward()
            losses.setdefault(rank, []).append(loss.detach().reshape(()))
        for parameter in parameters:
            if parameter.grad is not None:
                total[parameter] = total[parameter].add_(parameter.grad) if parameter in total else parameter.grad
    for parameter in parameters:
        parameter.grad = total.get(parameter)
    return {rank: torch.stack(losses[rank]).tolist() for rank in sorted(losses)}
