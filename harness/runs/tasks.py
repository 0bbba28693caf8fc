"""The records that a sweep still lacks, and the order in which they can be built."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from trainsdc.analysis.records import FAILURE
from trainsdc.runs.baseline import Tick, build_checkpoint, build_clean_run, build_envelope
from trainsdc.runs.calibration import build_calibration, build_trial, longest_calibration
from trainsdc.runs.faulted import build_result
from trainsdc.runs.identity import Run
from trainsdc.runs.inventory import Inventory
from trainsdc.runs.trace import build_trace
from trainsdc.runs.validation import check_environment
from trainsdc.store.store import Draft, Slot


@dataclass(frozen=True)
class Task:
    run: Run
    slot: Slot
    label: str
    steps: int
    build: Callable[[Draft, Tick], None]
    needs: tuple[Slot, ...]

    @property
    def is_result(self) -> bool:
        return self.slot == self.run.result

    def is_done(self, inventory: Inventory) -> bool:
        return inventory.has_result(self.run) if self.is_result else inventory.has(self.slot)

    def __call__(self, tick: Tick) -> None:
        with self.slot.locked():
            if not self.is_done(Inventory()):  # Another command may have built it while this one waited.
                check_environment(self.run)
                (self.slot.folder / FAILURE).unlink(missing_ok=True)
                self.build(self.slot.draft(), tick)


def checkpoint_task(run: Run) -> Task:
    steps = run.config.train.checkpoint_step
    return Task(run, run.checkpoint, f"{run.config.model.name} checkpoint", steps, partial(build_checkpoint, run), ())


def calibration_tasks(run: Run) -> list[Task]:
    calibrators = [calibrator for part in run.config.protection if (calibrator := part.calibrator())]
    return [
        Task(
            run,
            run.calibrations[part.name],
            f"{run.config.model.name} calibration of {part.name}",
            part.calibration_length,
            partial(build_calibration, run, part),
            (run.checkpoint,),
        )
        for part in calibrators
    ]


def result_tasks(run: Run) -> list[Task]:
    """A result, after all that it stands on."""
    steps, name = run.config.train.steps, run.config.model.name
    clean = [
        Task(run, slot, f"{name} clean run {replica}", steps, partial(build_clean_run, run, replica), (run.checkpoint,))
        for replica, slot in enumerate(run.clean)
    ]
    envelope = Task(run, run.baseline, f"{name} envelope", 0, partial(build_envelope, run), tuple(run.clean))
    shared = [checkpoint_task(run), *calibration_tasks(run), *clean, envelope]
    needs = tuple(task.slot for task in shared)
    return [*shared, Task(run, run.result, run.label, steps, partial(build_result, run), needs)]


def trace_tasks(run: Run) -> list[Task]:
    trace = Task(run, run.trace, f"trace {run.trace.id}", 1, partial(build_trace, run), (run.checkpoint,))
    return [checkpoint_task(run), trace]


def trial_tasks(run: Run) -> list[Task]:
    steps = longest_calibration(run) + run.config.train.steps
    trial = Task(run, run.trial, f"trial {run.trial.id}", steps, partial(build_trial, run), (run.checkpoint,))
    return [checkpoint_task(run), trial]


def plan_tasks(wanted: Iterable[Task], inventory: Inventory) -> list[Task]:
    """Those not yet done, each once. Baselines come first, so that no core waits for one at a sweep's end."""
    missing = {task.slot: task for task in wanted if not task.is_done(inventory)}
    return sorted(missing.values(), key=lambda task: task.is_result)
