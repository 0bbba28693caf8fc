"""One faulted run, from the shared checkpoint to its metrics."""

import math
import time
from typing import Any

from safetensors.torch import load_file

from trainsdc.analysis.metrics import Envelope, deviation, normalize
from trainsdc.analysis.records import EVENTS, STEPS, WEIGHTS, Record
from trainsdc.analysis.schema import EVENT_SCHEMA, STEP_SCHEMA
from trainsdc.errors import RunError
from trainsdc.runs.baseline import PREDICTIONS, Tick, step_row, stored_losses, trainer_at_checkpoint
from trainsdc.runs.faults import Saboteur
from trainsdc.runs.identity import Run
from trainsdc.store.store import Draft
from trainsdc.training.checkpoint import save_weights, weight_distance
from trainsdc.training.environment import describe_environment
from trainsdc.training.evaluation import evaluate
from trainsdc.training.trainer import Trainer


def build_result(run: Run, draft: Draft, tick: Tick) -> None:
    started = time.perf_counter()
    train = run.config.train
    twin = run.clean[0].open()
    twin_losses = stored_losses(twin)
    trainer = trainer_at_checkpoint(run)
    saboteur = Saboteur(run.config, trainer)
    steps = []
    for step in range(train.steps):
        report = trainer.step(saboteur.surround)
        if not saboteur.events and report.loss != twin_losses[step]:
            raise RunError(
                f"Before any fault, step {step} has loss {report.loss!r} and its twin has {twin_losses[step]!r}. "
                "This machine does not repeat the baseline's arithmetic. Build a baseline here, in another store=."
            )
        steps.append(step_row(run, report, faulty=step in saboteur.strikes))
        tick()
    saboteur.check_all_fired()

    losses = [row["loss"] for row in steps]
    diverged = not math.isfinite(losses[-1]) or not all(p.isfinite().all() for p in trainer.parameters)
    moved = deviation(losses, twin_losses, saboteur.strikes, diverged)
    metrics = {
        **moved,
        **normalize(moved["d_max"], moved["d_final"], Envelope(**run.baseline.open().content["envelope"])),
        **_against_twin(trainer, twin, diverged),
        **_counts(steps, saboteur.events),
        "seconds": time.perf_counter() - started,
    }
    draft.table(STEPS, steps, STEP_SCHEMA)
    draft.table(EVENTS, saboteur.events, EVENT_SCHEMA)
    if train.keep_weights:
        save_weights(draft, trainer.model)
    outcome = {"status": "diverged" if diverged else "ok", "metrics": metrics}
    draft.finish({**outcome, **run.description(), "environment": describe_environment(train.device)})


def _against_twin(trainer: Trainer, twin: Record, diverged: bool) -> dict[str, float | None]:
    if diverged:
        return {"ppl": math.inf, "delta_ppl": math.inf, "top1": None, "weight_l2": math.inf}
    perplexity, predictions = evaluate(trainer)
    agreeing = predictions == load_file(twin.file(PREDICTIONS))["tokens"]
    return {
        "ppl": perplexity,
        "delta_ppl": perplexity - twin.content["ppl"],
        "top1": 100 * float(agreeing.double().mean()),
        "weight_l2": weight_distance(trainer.model, twin.file(WEIGHTS)),
    }


def _counts(steps: list[dict[str, Any]], events: list[dict[str, Any]]) -> dict[str, int]:
    return {
        "events": len(events),
        "nonfinite_steps": sum(not math.isfinite(row["loss"]) for row in steps),
        "skipped_steps": sum(row["skipped"] for row in steps),
        "saturated": 2 * sum(row["skipped"] and row["faulty"] for row in steps) > len(events),
        "replays": sum(row["replays"] for row in steps),
        "detected": sum(event["detected"] for event in events),
        "masked": sum(event["masked"] for event in events),
        "false_alarms": 0,
    }
