"""Each protection's calibration: measured once on clean steps from the checkpoint, and shared."""

from dataclasses import asdict

from trainsdc.protections import Protection
from trainsdc.runs.baseline import Tick, clean_steps, provenance, trainer_at_checkpoint
from trainsdc.runs.identity import Run
from trainsdc.store.store import Draft
from trainsdc.training.trainer import Trainer


def build_calibration(run: Run, calibrator: Protection, draft: Draft, tick: Tick) -> None:
    trainer = trainer_at_checkpoint(run)
    trainer.protect([calibrator])
    [part] = trainer.guard.protections
    clean_steps(run, trainer, part.calibration_length, tick)
    names = {"checkpoint_id": run.checkpoint.id, "protection": part.name, "settings": asdict(part)}
    draft.finish({**names, "state": part.calibration(), **provenance(run)})


def build_trial(run: Run, draft: Draft, tick: Tick) -> None:
    """Counts alarms on clean steps that come after all that the protections calibrated themselves on."""
    trainer = trainer_at_checkpoint(run)
    trainer.protect(run.config.protection)
    clean_steps(run, trainer, longest_calibration(run), tick)
    rows = clean_steps(run, trainer, run.config.train.steps, tick)
    counts = {"steps": len(rows), "false_alarms": sum(row["replays"] for row in rows)}
    alpha = trainer.guard.state_dict()["protections"].get("residual_guard", {}).get("alpha")
    names = {"checkpoint_id": run.checkpoint.id, "config": run.config.as_dict()}
    draft.finish({**provenance(run), **names, **counts, "alpha": alpha})


def longest_calibration(run: Run) -> int:
    return max(part.calibration_length for part in run.config.protection)


def protect(run: Run, trainer: Trainer) -> None:
    trainer.protect(run.config.protection)
    for part in trainer.guard.protections:
        if part.name in run.calibrations:
            part.load_state_dict(run.calibrations[part.name].open().content["state"])
