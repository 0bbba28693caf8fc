"""The records that a sweep still lacks, and the order in which they can be built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trainsdc.analysis.records import FAILURE
from trainsdc.runs.baseline import Tick, build_checkpoint, build_clean_run, build_envelope
from trainsdc.runs.faulted import build_result
from trainsdc.runs.identity import Run
from trainsdc.runs.inventory import Inventory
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

    def __call__(self, tick: Tick) -> None:
        with self.slot.locked():
            # Another command may have built it while this one waited.
            if not Inventory().has(self.slot, with_weights=self.slot == self.run.result and self._keeps_weights):
                check_environment(self.run)
                (self.slot.folder / FAILURE).unlink(missing_ok=True)
                self.build(self.slot.draft(), tick)

    @property
    def _keeps_weights(self) -> bool:
        return self.run.config.train.keep_weights


def plan_tasks(runs: Sequence[Run], inventory: Inventory) -> list[Task]:
    """Baselines first, so that no core waits for one at the end of a sweep."""
    shared: dict[Slot, Task] = {}
    results = []
    for run in runs:
        train, name = run.config.train, run.config.model.name
        chain = [
            Task(
                run,
                run.checkpoint,
                f"{name} checkpoint",
                train.checkpoint_step,
                partial(build_checkpoint, run),
                (),
            ),
            *(
                Task(
                    run,
                    slot,
                    f"{name} clean run {i}",
                    train.steps,
                    partial(build_clean_run, run, i),
                    (run.checkpoint,),
                )
                for i, slot in enumerate(run.clean)
            ),
            Task(run, run.baseline, f"{name} envelope", 0, partial(build_envelope, run), tuple(run.clean)),
        ]
        for task in chain:
            if not inventory.has(task.slot):
                shared.setdefault(task.slot, task)
        if not inventory.has_result(run):
            needs = tuple(task.slot for task in chain)
            results.append(Task(run, run.result, run.label, train.steps, partial(build_result, run), needs))
    return [*shared.values(), *results]
