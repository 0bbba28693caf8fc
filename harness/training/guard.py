"""One step's passes under protections. The runner and a user's own loop both use it."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trainsdc.config.protections import Choice, build_protections
from trainsdc.errors import ConfigError, GuardError
from trainsdc.injectors.context import Context
from trainsdc.injectors.errors import InjectionError
from trainsdc.injectors.taps import Taps
from trainsdc.protections import Alarm
from trainsdc.training.passes import Surround, run_passes
from trainsdc.training.rewind import RandomState, spare_copy
from trainsdc.training.user_loops import LossCheck, check_model

log = logging.getLogger(__name__)

STATE_FORMAT = 1

LossFn = Callable[[Any], Tensor]


@dataclass(frozen=True)
class Outcome:
    """`loss` is the last attempt's. `inactive` names the protections that were not yet active, and why."""

    accepted: bool
    loss: float
    alarms: list[Alarm]
    replays: int
    inactive: dict[str, str]
    rank_losses: list[float]


class Guard:
    """Runs a step's forward and backward passes, replays them once on an alarm, and leaves the gradients.

    `protection` is a name, a list of names, or a mapping of names to settings. With a `scaler`, the gradients
    are left scaled, for `scaler.step`. Hooks are on the model only while `step` runs.
    """

    def __init__(
        self,
        model: nn.Module,
        protection: Choice = "trainsdc",
        optimizer: torch.optim.Optimizer | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self._model, self._optimizer, self._scaler = model, optimizer, scaler
        try:
            self.protections = build_protections(protection)
            self._taps = Taps(model) if self.protections else None
            if self._taps:
                self._taps.require_family()
        except (ConfigError, InjectionError) as error:
            raise GuardError(str(error)) from None
        for part in self.protections:
            assert self._taps is not None
            part.attach(self._taps, loss_scaler=scaler is not None and scaler.is_enabled())
        self._detached, self._steps, self._check_loss = False, 0, LossCheck()
        check_model(model, protected=bool(self.protections))

    @property
    def inactive(self) -> dict[str, str]:
        """The protections that are not yet active, and why."""
        return {part.name: part.inactive_because for part in self.protections if part.inactive_because}

    def step(self, loss_fn: LossFn, microbatches: Iterable[Any]) -> Outcome:
        """Replaces every .grad with the gradient of the mean of `loss_fn(microbatch)`.

        If the outcome is not accepted, every .grad is None: call neither the optimizer nor the scaler.
        """
        if isinstance(microbatches, Mapping) or not (listed := list(microbatches)):
            raise GuardError("microbatches must be a list with at least one microbatch in it, such as [batch].")
        self._steps += 1
        for name, reason in self.inactive.items() if self._steps == 1 else ():
            log.warning("%s is not active yet: %s.", name, reason)
        if self._steps > 2:
            return self.step_ranks(loss_fn, {0: listed})
        return self.step_ranks(lambda batch: self._check_loss(loss_fn(batch), self._parameters()), {0: listed})

    def step_ranks(
        self, loss_fn: LossFn, ranks: Mapping[int, Sequence[Any]], surround: Surround = lambda context: nullcontext()
    ) -> Outcome:
        """`step`, for logical ranks. `surround` is entered around each pass, outside the protections' taps."""
        if self._detached:
            raise GuardError("This guard is detached. Make a new one.")
        parameters, inactive = self._parameters(), self.inactive
        random_state = RandomState({parameter.device for parameter in parameters})
        spare = spare_copy(dict(ranks)) if self.protections else ranks
        losses, alarms = self._attempt(parameters, loss_fn, ranks, surround, 0)
        replays = int(bool(alarms))
        persisting: list[Alarm] = []
        if replays:
            random_state.restore()
            losses, persisting = self._attempt(parameters, loss_fn, spare, surround, 1)
        # What is only unusual twice is a hard batch. What is surely wrong twice is no transient fault.
        accepted = not any(alarm.certain for alarm in persisting)
        if accepted:
            self._accept(parameters)
        else:
            for parameter in parameters:
                parameter.grad = None
        with np.errstate(invalid="ignore"):
            means = np.array([np.mean(values, dtype=np.float64) for values in losses.values()])
            return Outcome(accepted, float(means.mean()), alarms + persisting, replays, inactive, means.tolist())

    def state_dict(self) -> dict[str, Any]:
        states = {part.name: part.state_dict() for part in self.protections}
        return copy.deepcopy({"format": STATE_FORMAT, "model": self._signature(), "protections": states})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != STATE_FORMAT:
            raise GuardError(f"This is not a guard's state of format {STATE_FORMAT}. Give a Guard.state_dict().")
        if missing := [part.name for part in self.protections if part.name not in state["protections"]]:
            raise GuardError(f"This state has nothing for {', '.join(missing)}. Use the protections it was saved with.")
        if self.protections and state["model"] != self._signature():
            raise GuardError(
                f"This calibration is from another model: {state['model']}, where the guarded one is "
                f"{self._signature()}. Leave it out, and the guard calibrates itself."
            )
        for part in self.protections:
            part.load_state_dict(copy.deepcopy(state["protections"][part.name]))

    def detach(self) -> None:
        self._detached = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    @property
    def loss_exponent(self) -> int:
        return sum(part.loss_exponent for part in self.protections)

    def _attempt(
        self,
        parameters: list[nn.Parameter],
        loss_fn: LossFn,
        ranks: Mapping[int, Sequence[Any]],
        surround: Surround,
        attempt: int,
    ) -> tuple[dict[int, list[float]], list[Alarm]]:
        @contextmanager
        def watched(context: Context) -> Iterator[None]:
            with surround(context), ExitStack() as stack:
                for part in self.protections:
                    stack.enter_context(part.watch(context))
                yield

        for part in self.protections:
            part.begin({rank: len(microbatches) for rank, microbatches in ranks.items()})
        # Compiled code would skip the taps, or merge a recomputation with its original.
        with torch.compiler.set_stance("force_eager") if self.protections else nullcontext():
            losses = run_passes(parameters, loss_fn, ranks, watched, self._scale, attempt)
        return losses, [replace(alarm, attempt=attempt) for part in self.protections for alarm in part.alarms()]

    def _scale(self, loss: Tensor) -> Tensor:
        loss = self._scaler.scale(loss) if self._scaler else loss
        return loss * 2.0**self.loss_exponent if self.loss_exponent else loss

    def _accept(self, parameters: list[nn.Parameter]) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if self.loss_exponent:
            torch._foreach_mul_(gradients, 2.0**-self.loss_exponent)
        for part in self.protections:
            part.accept(gradients)

    def _parameters(self) -> list[nn.Parameter]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return list(dict.fromkeys([*self._model.parameters(), *(p for group in groups for p in group["params"])]))

    def _signature(self) -> str | None:
        if self._taps is None:
            return None
        size = sum(parameter.numel() for parameter in self._taps.decoder.parameters())
        return f"{self._taps.family_name} with {len(self._taps.blocks)} layers and {size} parameters in them"
