"""The shared checkpoint, the clean runs and their envelope."""

import math
from contextlib import nullcontext
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainsdc.analysis.stats.metrics import Comparison, envelope, held_out_spreads
from trainsdc.analysis.store.records import STEPS, WEIGHTS, Record
from trainsdc.analysis.store.schema import STEP_SCHEMA
from trainsdc.checkpoint.files import (
    load_evaluation,
    load_state,
    save_evaluation,
    save_state,
    save_weights,
    set_moments,
    state_digest,
)
from trainsdc.checkpoint.run_state import Row, RunState, TaskContext
from trainsdc.data.batches import Batches
from trainsdc.data.tokens import map_tokens
from trainsdc.distributed.communicator import Communicator
from trainsdc.errors import RunError
from trainsdc.models.building import WithoutRandomWeights, build_model
from trainsdc.models.environment import describe_environment, make_repeatable
from trainsdc.models.optimizer import read_moments
from trainsdc.runs.identity import Run
from trainsdc.runs.inputs import InputResolver
from trainsdc.training.compiling import compile_if_worthwhile
from trainsdc.training.evaluation import compare, pass_rows, vocabulary
from trainsdc.training.trainer import StepReport, Trainer

# The bytes of weights and logits that the envelope holds at once, unless 4 clean runs take more.
COMPARED_BYTES = 2**28
# The twin hashes its state after at least this many tokens, whose training takes some ten times as long as the hash.
DIGESTS, DIGEST_TOKENS = "digests.parquet", 512


def new_trainer(
    run: Run, replica: int = 0, pretrained: bool = False, communicator: Communicator | None = None
) -> Trainer:
    train = run.config.train
    make_repeatable(train)
    tokens, held_out = run.tokens.open(), (run.eval_tokens or run.tokens).open()
    batches = Batches(map_tokens(tokens, "train"), map_tokens(held_out, "held_out"), train)
    # A pretrained model's weights come from its files or from the checkpoint, so random ones would be thrown away.
    with WithoutRandomWeights() if run.config.model.path and not pretrained else nullcontext():
        model = build_model(run.config.model, train, pretrained)
    return Trainer(model, batches, train, replica, communicator)


def trainer_at_checkpoint(run: Run, replica: int = 0, communicator: Communicator | None = None) -> Trainer:
    trainer = new_trainer(run, replica, communicator=communicator)
    load_state(run.checkpoint.open(), trainer)
    return trainer


def step_row(run: Run, report: StepReport, faulty: bool = False) -> Row:
    found = vars(report) | vars(report.outcome) | vars(report.cost)
    found |= {"faulty": faulty, "alarmed": bool(report.outcome.alarms)}
    found["step"] = report.global_step - run.config.train.checkpoint_step
    return {name: found[name] for name in STEP_SCHEMA.names}


def stored_steps(record: Record, columns: list[str] | None = None) -> list[Row]:
    return pq.ParquetFile(record.file(STEPS)).read(columns, use_threads=False).to_pylist()


def stored_losses(record: Record) -> list[float]:
    return [row["loss"] for row in stored_steps(record, ["loss"])]


def build_checkpoint(run: Run, context: TaskContext) -> None:
    model = run.config.model
    InputResolver().check_weights(model, run.inputs)
    trainer = new_trainer(run, pretrained=model.path is not None, communicator=context.communicator)
    if model.optimizer_state != "none":
        for parameter, moments in read_moments(Path(model.optimizer_state), trainer.model).items():
            set_moments(trainer, parameter, moments)
    compile_if_worthwhile(run.config, trainer, run.config.train.checkpoint_step)
    rows = clean_steps(run, context, trainer, run.config.train.checkpoint_step)
    if trainer.writes:
        draft = context.draft()
        draft.table(STEPS, rows, STEP_SCHEMA)
        draft.finish(save_state(draft, trainer) | provenance(run))


def build_clean_run(run: Run, replica: int, context: TaskContext) -> None:
    """Never compiled, so that every run is checked against the stock model, and a protected one timed against it."""
    trainer = trainer_at_checkpoint(run, replica, context.communicator)
    every = -(-DIGEST_TOKENS // run.config.train.tokens_per_step) if replica == 0 else None
    rows = clean_steps(run, context, trainer, run.config.train.steps, every)
    if trainer.writes:
        draft = context.draft()
        draft.table(STEPS, rows, STEP_SCHEMA)
        if digested := [row for row in rows if "digest" in row]:
            draft.table(DIGESTS, digested, pa.schema({"step": pa.int64(), "digest": pa.string()}))
        save_weights(draft, trainer.model)
        ppl = save_evaluation(draft, trainer, is_twin=replica == 0)
        draft.finish({"checkpoint_id": run.checkpoint.id, "replica": replica, "ppl": ppl, **provenance(run)})


def build_envelope(run: Run, context: TaskContext) -> None:
    if context.communicator.index == 0:
        clean = [slot.open() for slot in run.clean]
        spread = envelope([stored_losses(record) for record in clean])
        content: dict[str, Any] = {"checkpoint_id": run.checkpoint.id, "clean_ids": [slot.id for slot in run.clean]}
        if all(WEIGHTS in record.files for record in clean):  # The first release kept only the twin's.
            spreads = held_out_spreads(_compare_all(run, clean, context))
            content["held_out"] = {name: asdict(found) for name, found in spreads.items()}
        context.draft().finish({**content, "envelope": asdict(spread), **provenance(run)})


def _compare_all(run: Run, clean: list[Record], context: TaskContext) -> list[Comparison]:
    """Every ordered pair of clean runs. A large model's meet in groups, which take less memory than its training."""
    trainer = new_trainer(run)
    logits = pass_rows(trainer) * run.config.train.seq_len * vocabulary(trainer)
    size = max(2, COMPARED_BYTES // (8 * (logits + sum(parameter.numel() for parameter in trainer.parameters))))
    groups = [clean[first : first + size] for first in range(0, len(clean), size)]
    found: list[Comparison] = []
    for meeting in combinations(groups, min(2, len(groups))):
        found += compare(trainer, [load_evaluation(record) for group in meeting for record in group]).values()
        context.tick()
    return found


def clean_steps(
    run: Run, context: TaskContext, trainer: Trainer, steps: int, digest_every: int | None = None
) -> list[Row]:
    """Stops at the first non-finite step, so that a baseline serves either value of train.on_nonfinite."""
    run_state = RunState(context, trainer)
    while len(run_state.steps) < steps:
        report = trainer.step()
        dropped = report.skipped and (trainer.scaler.is_enabled() or not report.outcome.accepted)
        if not math.isfinite(report.outcome.loss) or not (math.isfinite(report.grad_norm) or dropped):
            raise RunError(
                f"Training without any fault became non-finite at global step {report.global_step}, so there is "
                f"no baseline. Lower train.lr={run.config.train.lr:g}."
            )
        run_state.steps.append(step_row(run, report))
        if digest_every and len(run_state.steps) % digest_every == 0:
            run_state.steps[-1]["digest"] = state_digest(trainer)
        run_state.end_step(last=len(run_state.steps) == steps)
    return run_state.steps


def provenance(run: Run) -> dict[str, Any]:
    config = run.config.as_dict()
    return {
        "config": {section: config[section] for section in ("model", "data", "train")},
        "environment": describe_environment(run.config.train.device),
    }
