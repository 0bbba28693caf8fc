"""Refuses work that the machine cannot hold, before anything is downloaded or trained."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from trainsdc.distributed.launch import this_process
from trainsdc.errors import SMALLER, ConfigError
from trainsdc.host import available_memory
from trainsdc.models.environment import require_cuda
from trainsdc.runs.cost import PROCESS_BYTES, Cost
from trainsdc.runs.identity import Run
from trainsdc.scheduling.tasks import Task

CostOf = Callable[[Run], Cost]

_ANYWAY = "This is an estimate: check_memory=false tries anyway."


def require_memory(tasks: Sequence[Task], cost: CostOf, workers: int) -> None:
    if not (tasks := _checked(tasks)):
        return
    process, largest = this_process(), max(tasks, key=lambda task: cost(task.run).host_bytes)
    one, name = cost(largest.run).host_bytes, largest.run.config.model.name
    # The estimate includes the imports, which each of the command's processes has made already.
    free = available_memory() + process.node_size * PROCESS_BYTES
    room = f"and {_gb(free)} is free within this machine's and this job's limits"
    if one > free:
        raise ConfigError(
            f"model={name} needs about {_gb(one)} of memory, {room}. Use a larger machine, {SMALLER}. {_ANYWAY}"
        )
    if process.size > 1:
        needs, who, fix = [one] * process.node_size, "processes", f"Start at most {free // one:.0f} on each node"
    else:
        needs, who, fix = _at_once(tasks, cost, workers), "workers", f"Set workers={free // one:.0f}"
    if sum(needs) > free:
        raise ConfigError(
            f"{len(needs)} {who} with model={name} need about {_gb(sum(needs))} of memory, {room}. {fix}. {_ANYWAY}"
        )


def require_gpus(tasks: Sequence[Task], cost: CostOf, workers: int) -> None:
    """By each GPU's whole memory. Asking what is free would open a context on it, which in Exclusive_Process mode
    would lock the workers out.
    """
    if not (tasks := [task for task in tasks if task.run.config.train.device == "cuda"]):
        return
    require_cuda()
    process, count = this_process(), torch.cuda.device_count()
    users = process.node_size if process.size > 1 else len(_at_once(tasks, cost, workers))
    gpus = [torch.cuda.get_device_properties(index) for index in range(min(count, users))]
    if len(names := sorted({gpu.name for gpu in gpus})) > 1:
        raise ConfigError(
            f"The GPUs here are of several models ({', '.join(names)}), whose bits differ. Choose those of one model "
            "with CUDA_VISIBLE_DEVICES."
        )
    if users > count and process.size > 1 and not process.by_srun:  # srun may show each process only its own GPU.
        raise ConfigError(f"{users} processes on this node have {count} GPU(s). Start no more processes than that.")
    for task in _checked(tasks):
        if users > count and process.size == 1:
            raise ConfigError(
                f"{workers} workers have {count} GPU(s). Set workers={count}, or check_memory=false to let them share."
            )
        if (need := cost(task.run).memory_bytes - cost(task.run).host_bytes) > gpus[0].total_memory:
            raise ConfigError(
                f"model={task.run.config.model.name} needs about {_gb(need)} on a GPU, and the {gpus[0].name} has "
                f"{_gb(gpus[0].total_memory)}. Use a larger GPU, {SMALLER}. {_ANYWAY}"
            )


def require_job_memory(tasks: Sequence[Task], cost: CostOf, mem_gb: float | None, processes: int) -> None:
    """The machine that submits says nothing about the nodes, but what a job asks for does."""
    for task in _checked(tasks):
        if mem_gb and (need := processes * cost(task.run).host_bytes / 2**30) > mem_gb:
            raise ConfigError(
                f"hydra.launcher.mem_gb={mem_gb:g} is too little for model={task.run.config.model.name}. Set "
                f"it to {int(need) + 1} or more. {_ANYWAY}"
            )


def _checked(tasks: Sequence[Task]) -> list[Task]:
    """An envelope loads no model."""
    return [task for task in tasks if task.run.config.check_memory and task.slot != task.run.baseline]


def _at_once(tasks: Sequence[Task], cost: CostOf, workers: int) -> list[float]:
    """What the workers hold at worst. Records of one kind are built side by side, and the kinds mostly in turn."""
    by_kind = defaultdict(list)
    for task in tasks:
        by_kind[task.slot.folder.parent].append(cost(task.run).host_bytes)
    return max((sorted(needs)[-workers:] for needs in by_kind.values()), key=sum)


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
