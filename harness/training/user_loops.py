"""Checks on what a user's own training loop hands to the guard."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainsdc.errors import GuardError

log = logging.getLogger(__name__)


def check_model(model: nn.Module, protected: bool) -> None:
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise GuardError("The guard works in one process only: a replay in one of several would deadlock the others.")
    if protected and any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in model.modules()):
        log.warning("The guard runs this compiled model eagerly: compiled code would skip or merge its checks.")


def check_loss(loss: Any, parameters: Sequence[nn.Parameter]) -> Tensor:
    """A parameter that the guard does not know would keep a scaled gradient, or a rejected attempt's."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
        raise GuardError("loss_fn must return one number that has a gradient, such as model(**batch).loss.")
    known, seen, waiting = set(parameters), {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and leaf not in known:
            raise GuardError(
                f"The loss depends on a parameter of shape {list(leaf.shape)} outside the guarded model. Guard the "
                "model that loss_fn calls, and pass optimizer= if that trains further parameters."
            )
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= fresh
        waiting += fresh
    return loss
