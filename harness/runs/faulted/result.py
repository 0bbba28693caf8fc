"""A finished run's metrics and tables."""

import math
import shutil
from collections.abc import Callable
from typing import Any

from trainsdc.analysis.stats.metrics import (
    Envelope,
    Spread,
    deviation,
    lost_updates,
    normalize,
    normalize_others,
    tail_spread,
)
from trainsdc.analysis.store.records import ALARMS, EVENTS, INCIDENTS, STEPS, Record
from trainsdc.analysis.store.schema import ALARM_SCHEMA, EVENT_SCHEMA, INCIDENT_SCHEMA, STEP_SCHEMA
from trainsdc.checkpoint.export import export_model
from trainsdc.checkpoint.files import load_evaluation, save_evaluation
from trainsdc.checkpoint.run_state import Row, RunState, TaskContext
from trainsdc.models.environment import describe_environment
from trainsdc.recovery.state import RecoveryState
from trainsdc.runs.baseline import stored_losses, stored_steps
from trainsdc.runs.faulted.accounting import mask_harmless
from trainsdc.runs.identity import Run
from trainsdc.training.evaluation import compare, evaluate
from trainsdc.training.trainer import Trainer

LAST_GOOD = "last_good"


def incident_rows(recovery_state: RecoveryState, cause_of: Callable[[int], tuple[int | None, int | None]]) -> list[Row]:
    """Joins the incidents to the faults, after the run."""
    rows = []
    for incident in recovery_state.incidents:
        onset, device = cause_of(incident["step"])
        innocent = incident["kind"] in ("hard_batch", "bad_data") or onset is None or onset > incident["reached"]
        rows.append(incident | ({} if innocent else {"onset": onset, "faulty_device": device}))
    return rows


def write_result(
    run: Run,
    run_state: RunState,
    recovery_state: RecoveryState,
    incidents: list[Row],
    halted: str | None,
    context: TaskContext,
) -> None:
    trainer, twin, draft = run_state.trainer, run.twin.open(), context.draft()
    steps, events, alarms = run_state.steps, run_state.rows["events"], run_state.rows["alarms"]
    metrics: dict[str, Any] = {
        "replays": recovery_state.replays,
        "replay_seconds": recovery_state.replay_seconds,
    }
    if run.config.train.devices or incidents:
        metrics |= _recovery_costs(run, run_state, recovery_state, twin, finished=not halted)
        draft.table(INCIDENTS, incidents, INCIDENT_SCHEMA)
    if halted:
        status = "halted"
        metrics["error"] = halted + _keep_last_good(context)
    else:
        diverged = not math.isfinite(steps[-1]["loss"]) or not trainer.weights_are_finite()
        status = "diverged" if diverged else "ok"
        faulty = [row["step"] for row in steps if row["faulty"]]
        losses, twin_losses = [row["loss"] for row in steps], stored_losses(twin)
        metrics |= deviation(losses, twin_losses, faulty, diverged) | _against_twin(trainer, twin, diverged)
        metrics |= _normalized(run, metrics)
        if losses == twin_losses and metrics["weight_l2"] == 0:
            mask_harmless(events)
    metrics |= _counts(steps, events, alarms) | lost_updates(steps, stored_steps(twin), run.config.train.clip)
    draft.table(STEPS, steps, STEP_SCHEMA)
    draft.table(EVENTS, events, EVENT_SCHEMA)
    if run.config.protection:
        draft.table(ALARMS, alarms, ALARM_SCHEMA)
    outcome: dict[str, Any] = {"status": status, "metrics": metrics | {"seconds": run_state.seconds}}
    if run.is_twin:
        outcome["ppl"] = save_evaluation(draft, trainer, is_twin=True)
    if run.is_twin or run.config.train.keep_weights:
        export_model(draft, trainer.model, run.config.data)
    environment = describe_environment(run.config.train.device) | {"processes": trainer.communicator.size}
    draft.finish({**outcome, **run.description(), "environment": environment})


def _keep_last_good(context: TaskContext) -> str:
    if not context.slot.saves.exists():
        return ""
    shutil.rmtree(context.slot.folder / LAST_GOOD, ignore_errors=True)
    context.slot.saves.rename(context.slot.folder / LAST_GOOD)
    return f" Its last good checkpoints are in runs/{context.slot.id}/{LAST_GOOD}."


def _recovery_costs(
    run: Run, run_state: RunState, recovery_state: RecoveryState, twin: Record, finished: bool
) -> dict[str, Any]:
    costs = {
        "incidents": len(recovery_state.incidents),
        "evictions": sum(incident["action"] == "evict" for incident in recovery_state.incidents),
        "rollbacks": recovery_state.rollbacks,
        "steps_lost": sum(incident["steps_lost"] for incident in recovery_state.incidents),
    }
    if not finished or len(run_state.steps) < run.config.train.steps:
        return costs
    useful = len(run_state.steps) * run.config.train.ranks / recovery_state.rank_passes
    clean_seconds = sum(row["seconds"] for row in stored_steps(twin))
    return costs | {"useful_work": useful, "goodput": clean_seconds / run_state.seconds}


def _against_twin(trainer: Trainer, twin: Record, diverged: bool) -> dict[str, float | None]:
    if diverged:
        return dict.fromkeys(("ppl", "delta_ppl", "weight_l2", "kl"), math.inf) | {"top1": None}
    found = compare(trainer, [load_evaluation(twin), evaluate(trainer)], twins=1)[0, 1]
    return {name: value for name, value in vars(found).items() if name != "positions"}


def _normalized(run: Run, metrics: dict[str, Any]) -> dict[str, Any]:
    baseline = run.baseline.open().content
    spreads = {name: Spread(**spread) for name, spread in baseline.get("held_out", {}).items()}
    spreads["d_tail"] = tail_spread([stored_losses(slot.open()) for slot in run.clean])
    of_the_loss = normalize(metrics["d_max"], metrics["d_final"], Envelope(**baseline["envelope"]))
    return of_the_loss | normalize_others(metrics, spreads)


def _counts(steps: list[Row], events: list[Row], alarms: list[Row]) -> dict[str, Any]:
    return {
        "events": len(events),
        "nonfinite_steps": sum(not math.isfinite(row["loss"]) for row in steps),
        "skipped_steps": sum(row["skipped"] for row in steps),
        "detected": sum(event["detected"] for event in events),
        "masked": sum(event["masked"] for event in events),
        "false_alarms": len({alarm["step"] for alarm in alarms if alarm["false_alarm"]}),
    }
