"""Carries out a run's schedule of faults, out of the trainer's sight."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from trainsdc.config.schema import RunConfig
from trainsdc.errors import RunError
from trainsdc.injectors.injection import Injection
from trainsdc.injectors.schedule import Strike
from trainsdc.injectors.taps import Taps
from trainsdc.training.passes import Context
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
        self.events: list[dict[str, Any]] = []

    @contextmanager
    def surround(self, context: Context) -> Iterator[None]:
        """Taps are attached to the struck pass alone. A fault is transient, so it spares a replay."""
        strike = self.strikes.get(self._trainer.global_step - self._config.train.checkpoint_step)
        if strike is None or context != Context(strike.rank, strike.microbatch):
            yield
            return
        assert self._config.fault is not None
        with Injection(self._taps, self._config.fault.kind, strike) as injection:
            yield
        self.events += [{**asdict(event), "detected": False, "masked": False} for event in injection.events]

    def check_all_fired(self) -> None:
        if missed := sorted(set(self.strikes) - {event["step"] for event in self.events}):
            raise RunError(f"The faults of steps {missed} did not fire.")
