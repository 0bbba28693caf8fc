"""A trainer held at a snapshot, whose next step is taken again and again with another fault."""

import copy
import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import reduce
from operator import or_

from trainsdc.analysis.stats.metrics import is_lost
from trainsdc.checkpoint.run_state import Row
from trainsdc.errors import RunError
from trainsdc.guard.passes import PassWrapper
from trainsdc.injectors.modules.taps import Taps
from trainsdc.injectors.schedule import Placement, Strike
from trainsdc.recovery.state import RecoveryState
from trainsdc.runs.baseline import new_trainer
from trainsdc.runs.faulted.accounting import account
from trainsdc.runs.faulted.transient import TransientFaults, TransientOperatorFaults, needs_decoys, planned_strikes
from trainsdc.runs.identity import Run
from trainsdc.runs.screen.reuse import Kept, MaskedError, Reach
from trainsdc.runs.screen.update import TrialUpdate
from trainsdc.runs.snapshots import load_snapshot
from trainsdc.training.trainer import StepReport

_OF_EVENT = ("module", "layer", "phase", "parameter", "op", "operator", "gradient", "dtype")


class Bench:
    def __init__(self, run: Run) -> None:
        assert run.config.fault is not None
        self._run, self._fault = run, run.config.fault
        self.trainer = new_trainer(run)
        self._taps = Taps(self.trainer.model)
        self._faults = (TransientOperatorFaults if self._fault.placement.op else TransientFaults)(
            run.config, self.trainer
        )
        self._kept = Kept(self.trainer, self._taps.blocks)
        self._update = TrialUpdate(self.trainer.optimizer, self.trainer.parameters)
        self.step: int | None = None

    def plan(self, placement: Placement) -> Strike:
        """The one fault of a run with that placement."""
        [strike] = planned_strikes(
            replace(self._run.config, fault=replace(self._fault, placement=placement)), self._taps
        )
        return strike

    def strike(self, strike: Strike) -> Row:
        """What that fault does to its step."""
        if strike.step != self.step:
            self._move_to(strike)
        faults, clean = self._faults, self._clean
        faults.strikes = {strike.step: strike}
        faults.begin_step(strike.step, RecoveryState())
        self._kept.reach = Reach(strike.rank, strike.microbatch, faults.struck_layer)
        report, error = clean, self._no_error
        with suppress(MaskedError):
            report = self._take_step(faults.wrap_pass)
            error = self._update.error()
        # A fault in the sum or the update does not fire in a step that a protection drops anyway.
        event = faults.end_step() or {"module": strike.site.module, "rank": strike.rank, "elements": 0, "masks": []}
        account(strike.step, report.outcome, event)
        flipped = reduce(or_, event["masks"], 0)
        return {
            "fault_seed": strike.seed,
            **{key: getattr(strike, key) for key in ("step", "rank", "microbatch")},
            **{key: event.get(key) for key in (*_OF_EVENT, "max_abs_change", "relative_change")},
            "changed_elements": event["elements"],
            "flipped_bits": [bit for bit in range(flipped.bit_length()) if flipped >> bit & 1],
            "update_error": error.weights,
            "moment_error": error.moment,
            "loss_change": report.outcome.loss - clean.outcome.loss,
            "grad_norm_ratio": report.grad_norm / clean.grad_norm if clean.grad_norm else math.nan,
            "masked": error.masked,
            "lost": not error.masked
            and is_lost(report.skipped, report.grad_norm, clean.grad_norm, self.trainer.config.clip),
            "nonfinite": not error.masked and self._is_nonfinite(report),
            **{key: event[key] for key in ("detected", "detected_by", "replayed", "rejected")},
            "alarms": "; ".join(dict.fromkeys(map(str, report.outcome.alarms))),
        }

    def _move_to(self, strike: Strike) -> None:
        trainer = self.trainer
        trainer.optimizer.zero_grad()
        self._kept.forget()
        self._update.forget()
        load_snapshot(self._run, strike.step, trainer)
        # A plug-in may count on seeing every pass, and packed ranks are all in the struck one.
        if not (needs_decoys(self._run.config) or trainer.config.packs_ranks):
            self._kept.attach()
        self._state = trainer.global_step, trainer.scaler.state_dict(), trainer.guard.state_dict()
        self._kept.reach = Reach(strike.rank, strike.microbatch, None)
        self._clean = self._take_step(lambda context: nullcontext())
        if not math.isfinite(self._clean.outcome.loss):
            raise RunError(f"Step {strike.step} is not finite without any fault. Lower train.lr={trainer.config.lr:g}.")
        self._no_error = self._update.settle()
        self.step = strike.step

    def _take_step(self, wrap_pass: PassWrapper) -> StepReport:
        trainer = self.trainer
        trainer.optimizer.zero_grad()
        trainer.global_step, scaler, guard = self._state
        trainer.scaler.load_state_dict(copy.copy(scaler))
        if trainer.guard.protections:
            trainer.guard.load_state_dict(guard)
        return trainer.step(wrap_pass)

    def _is_nonfinite(self, report: StepReport) -> bool:
        """A gradient's norm overflows long before its elements do."""
        if math.isfinite(report.grad_norm) or not report.outcome.accepted:
            return False
        return not all(p.grad.isfinite().all() for p in self.trainer.parameters if p.grad is not None)
