"""The shared checkpoint, the clean runs and their envelope."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from trainsdc.analysis.metrics import envelope
from trainsdc.analysis.records import STEPS, Record
from trainsdc.analysis.schema import STEP_SCHEMA
from trainsdc.data.batches import Batches
from trainsdc.data.tokens import map_tokens
from trainsdc.errors import RunError
from trainsdc.runs.identity import Run
from trainsdc.store.store import Draft
from trainsdc.training.checkpoint import load_state, save_state, save_tensors, save_weights, set_moments
from trainsdc.training.environment import describe_environment, make_repeatable
from trainsdc.training.evaluation import evaluate
from trainsdc.training.models import build_model
from trainsdc.training.optimizer import read_moments
from trainsdc.training.trainer import StepReport, Trainer

Tick = Callable[[], object]

PREDICTIONS = "predictions.safetensors"


def new_trainer(run: Run, replica: int = 0, pretrained: bool = False) -> Trainer:
    train = run.config.train
    make_repeatable(train)
    tokens = run.tokens.open()
    batches = Batches(map_tokens(tokens, "train"), map_tokens(tokens, "held_out"), train)
    return Trainer(build_model(run.config.model, train, pretrained), batches, train, replica)


def trainer_at_checkpoint(run: Run, replica: int = 0) -> Trainer:
    trainer = new_trainer(run, replica)
    load_state(run.checkpoint.open(), trainer)
    return trainer


def step_row(run: Run, report: StepReport, faulty: bool = False) -> dict[str, Any]:
    step = report.global_step - run.config.train.checkpoint_step
    return {**vars(report), **vars(report.outcome), "step": step, "faulty": faulty}


def stored_losses(record: Record) -> list[float]:
    return pq.ParquetFile(record.file(STEPS)).read(["loss"], use_threads=False)["loss"].to_pylist()


def build_checkpoint(run: Run, draft: Draft, tick: Tick) -> None:
    model = run.config.model
    trainer = new_trainer(run, pretrained=model.path is not None)
    if model.optimizer_state != "none":
        for parameter, moments in read_moments(Path(model.optimizer_state), trainer.model).items():
            set_moments(trainer, parameter, moments)
    draft.table(STEPS, clean_steps(run, trainer, run.config.train.checkpoint_step, tick), STEP_SCHEMA)
    draft.finish(save_state(draft, trainer) | provenance(run))


def build_clean_run(run: Run, replica: int, draft: Draft, tick: Tick) -> None:
    trainer = trainer_at_checkpoint(run, replica)
    draft.table(STEPS, clean_steps(run, trainer, run.config.train.steps, tick), STEP_SCHEMA)
    perplexity = None
    if replica == 0:
        perplexity, predictions = evaluate(trainer)
        save_tensors(draft, PREDICTIONS, {"tokens": predictions})
        save_weights(draft, trainer.model)
    draft.finish({"checkpoint_id": run.checkpoint.id, "replica": replica, "ppl": perplexity, **provenance(run)})


def build_envelope(run: Run, draft: Draft, tick: Tick) -> None:
    spread = envelope([stored_losses(slot.open()) for slot in run.clean])
    names = {"checkpoint_id": run.checkpoint.id, "clean_ids": [slot.id for slot in run.clean]}
    draft.finish({**names, "envelope": asdict(spread), **provenance(run)})


def clean_steps(run: Run, trainer: Trainer, steps: int, tick: Tick) -> list[dict[str, Any]]:
    """Stops at the first non-finite step, so that a baseline serves either value of train.on_nonfinite."""
    rows = []
    for _ in range(steps):
        report = trainer.step()
        scaler_overflow = trainer.scaler.is_enabled() and report.skipped
        if not math.isfinite(report.outcome.loss) or not (math.isfinite(report.grad_norm) or scaler_overflow):
            raise RunError(
                f"Training without any fault became non-finite at global step {report.global_step}, so there is "
                f"no baseline. Lower train.lr={run.config.train.lr:g}."
            )
        rows.append(step_row(run, report))
        tick()
    return rows


def provenance(run: Run) -> dict[str, Any]:
    config = run.config.as_dict()
    return {
        "config": {section: config[section] for section in ("model", "data", "train")},
        "environment": describe_environment(run.config.train.device),
    }
