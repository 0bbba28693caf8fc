"""Each protection's calibration: measured once on clean steps, and shared."""

from contextlib import nullcontext
from dataclasses import asdict

from trainsdc.analysis.store.records import STEPS
from trainsdc.analysis.store.schema import STEP_SCHEMA
from trainsdc.checkpoint.run_state import TaskContext
from trainsdc.protections import Protection
from trainsdc.runs.baseline import clean_steps, provenance, trainer_at_checkpoint
from trainsdc.runs.identity import Run
from trainsdc.training.trainer import Trainer


def build_calibration(run: Run, calibrator: Protection, context: TaskContext) -> None:
    """With a lead-in, on the steps that lead to the checkpoint. Otherwise on as many after it as it asks for."""
    lead_in = run.config.train.lead_in
    trainer = trainer_at_checkpoint(run.before_lead_in, communicator=context.communicator)
    trainer.protect([calibrator])
    [part] = trainer.guard.protections
    clean_steps(run, context, trainer, lead_in or part.calibration_length)
    if trainer.writes:
        names = {"checkpoint_id": run.checkpoint.id, "protection": part.name, "settings": asdict(part)}
        context.draft().finish(
            {**names, "state": part.state_dict() if lead_in else part.calibration(), **provenance(run)}
        )


def build_trial(run: Run, context: TaskContext) -> None:
    """Counts alarms on clean steps that come after all that the protections calibrated themselves on."""
    trainer = trainer_at_checkpoint(run, communicator=context.communicator)
    trainer.protect(run.config.protection)
    first = longest_calibration(run)
    rows = clean_steps(run, context, trainer, first + run.config.train.steps)
    counts = {"steps": len(rows[first:]), "false_alarms": sum(row["alarmed"] for row in rows[first:])}
    alpha = trainer.guard.state_dict()["protections"].get("residual_guard", {}).get("alpha")
    names = {"checkpoint_id": run.checkpoint.id, "config": run.config.as_dict(), "plugins": run.plugins}
    if trainer.writes:
        draft = context.draft()
        draft.table(STEPS, rows, STEP_SCHEMA)
        draft.finish({**provenance(run), **names, **counts, "alpha": alpha})


def longest_calibration(run: Run) -> int:
    return max(part.calibration_length for part in run.config.protection)


def protect(run: Run, trainer: Trainer) -> None:
    trainer.protect(run.config.protection, run.config.recovery.cross_check if run.config.recovery else None)
    for part in trainer.guard.protections:
        if part.name in run.calibrations:
            part.load_state_dict(run.calibrations[part.name].open().content["state"])
    if trainer.guard.compares_bits:  # Outside the run's steps, so that it adds nothing to their counts and times.
        trainer.guard.repeatability.test(lambda work: trainer.recompute(work, nullcontext), trainer.rank_map)
