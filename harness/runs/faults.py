"""Carries out a run's schedule of faults, out of the trainer's sight."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from trainsdc.config.schema import RunConfig
from trainsdc.errors import RunError
from trainsdc.injectors.bits import raw_bits
from trainsdc.injectors.context import Context
from trainsdc.injectors.injection import Injection
from trainsdc.injectors.schedule import Strike
from trainsdc.injectors.sites import QK_PATH
from trainsdc.injectors.taps import Taps
from trainsdc.training.trainer import Trainer


def planned_strikes(config: RunConfig, taps: Taps) -> list[Strike]:
    if config.fault is None:
        return []
    train = config.train
    return config.fault.placement.strikes(
        modules=taps.modules,
        layers=len(taps.blocks),
        steps=train.steps,
        ranks=train.ranks,
        microbatches=train.microbatches,
    )


class Saboteur:
    def __init__(self, config: RunConfig, trainer: Trainer) -> None:
        self._config = config
        self._trainer = trainer
        self._taps = Taps(trainer.model)
        self.strikes = {strike.step: strike for strike in planned_strikes(config, self._taps)}
        self.events: dict[int, dict[str, Any]] = {}

    @contextmanager
    def surround(self, context: Context) -> Iterator[None]:
        """Taps are attached to the struck pass alone. A fault is transient, so it spares a replay."""
        step = self._trainer.global_step
        strike = self.strikes.get(step - self._config.train.checkpoint_step)
        if strike is None or context != Context(strike.rank, strike.microbatch):
            yield
            return
        assert self._config.fault is not None
        with Injection(self._taps, self._config.fault.kind, strike) as injection, self._audit(strike) as entered:
            yield
        if entered:
            # From a clean pass of its own, so that a check which misses a fault cannot call it masked.
            with torch.no_grad(), self._audit(strike) as clean:
                self._trainer.seed_dropout(context)
                self._trainer.loss(self._trainer.batches.microbatch(step, strike.rank, strike.microbatch))
        masked = bool(entered) and all(
            torch.equal(raw_bits(a), raw_bits(b)) for a, b in zip(entered, clean, strict=True)
        )
        self.events[strike.step] = {**asdict(injection.events[0]), "masked": masked}

    @contextmanager
    def _audit(self, strike: Strike) -> Iterator[list[Tensor]]:
        """The Q and K that enter attention, where qk_recompute is answerable for this fault."""
        site = strike.site
        entered: list[Tensor] = []
        checked = any(part.name == "qk_recompute" for part in self._config.protection)
        with ExitStack() as stack:
            if checked and site.module in QK_PATH and site.phase == "forward":
                stack.enter_context(self._taps.read_query_key(site.layer, lambda _, *both: entered.extend(both)))
            yield entered

    def check_fired(self, step: int) -> None:
        if step in self.strikes and step not in self.events:
            raise RunError(f"The fault of step {step} did not fire.")
