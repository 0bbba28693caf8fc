"""The residual guard's false alarms, on clean steps that come after all that it was calibrated on.

.venv/bin/python scripts/benchmarks/false_alarms.py [KEY=VALUE ...]
"""

import sys

from trainsdc.analysis.intervals import median_interval, share_interval
from trainsdc.cli.run import carry_out
from trainsdc.config.compose import compose_runs
from trainsdc.errors import Problems
from trainsdc.runs.baseline import trainer_at_checkpoint
from trainsdc.runs.identity import Run
from trainsdc.runs.inputs import Pinner
from trainsdc.runs.inventory import Inventory
from trainsdc.runs.requests import identify
from trainsdc.runs.sweep import Sweep
from trainsdc.runs.tasks import checkpoint_task

SETTINGS = "fault=none protection=residual_guard train.seed=range(5) train.steps=400 train.total_steps=1000"


def count_alarms(run: Run) -> int:
    trainer = trainer_at_checkpoint(run)
    trainer.protect(run.config.protection)
    [guard] = trainer.guard.protections
    for _ in range(guard.calibration_length):
        trainer.step()
    alarms = sum(trainer.step().outcome.replays for _ in range(run.config.train.steps))
    print(f"train.seed={run.config.train.seed}: alpha {guard.state_dict()['alpha']}, {alarms} alarms", flush=True)
    return alarms


if __name__ == "__main__":
    pinner, problems = Pinner(), Problems()
    configs = compose_runs([*SETTINGS.split(), "store=results/false_alarms", *sys.argv[1:]], multirun=True)
    runs = identify(configs, pinner, problems)
    carry_out(Sweep(runs, Inventory(), problems, lambda run: [checkpoint_task(run)]), pinner)
    counts, steps = [count_alarms(run) for run in runs], runs[0].config.train.steps
    print(f"{sum(counts)} in {steps * len(runs)} steps: {share_interval(sum(counts), steps * len(runs)):.2f}%")
    print(f"Median and range over seeds: {median_interval(100 * count / steps for count in counts):.2f}%")
