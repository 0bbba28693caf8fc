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


class LossCheck:
    """Finds trained tensors that the guard does not know: they would keep a scaled or a rejected gradient."""

    def __init__(self) -> None:
        self._earlier: set[Tensor] = set()

    def __call__(self, loss: Any, parameters: Sequence[nn.Parameter]) -> Tensor:
        if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
            raise GuardError("loss_fn must return one number that has a gradient, such as model(**batch).loss.")
        strangers = _leaves(loss.grad_fn) - set(parameters)
        for leaf in strangers:
            # A leaf that only one pass has is that pass's own, such as the output of a frozen embedding.
            if isinstance(leaf, nn.Parameter) or leaf in self._earlier:
                raise GuardError(
                    f"The loss trains a tensor of shape {list(leaf.shape)} outside the guarded model. Guard the model "
                    "that loss_fn calls, and pass optimizer= if that trains further tensors."
                )
        self._earlier = strangers
        return loss


def _leaves(root: Any) -> set[Tensor]:
    seen, waiting = {root}, [root]
    while waiting:
        fresh = {child for child, _ in waiting.pop().next_functions if child is not None} - seen
        seen |= fresh
        waiting += fresh
    return {node.variable for node in seen if hasattr(node, "variable")}
