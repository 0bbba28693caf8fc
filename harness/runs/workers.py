"""Runs each task in a process of its own, so that no crash and no memory outlives its task."""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, cast

import torch

from trainsdc.analysis.records import StoreError
from trainsdc.errors import ConfigError, GuardError, RunError
from trainsdc.injectors.errors import InjectionError


class Job(Protocol):
    @property
    def slot(self) -> Any: ...
    @property
    def needs(self) -> tuple[Any, ...]: ...
    def __call__(self, tick: Callable[[], object]) -> None: ...


@dataclass(frozen=True)
class Failure:
    error: str
    traceback: str | None = None


@dataclass(frozen=True)
class Ended:
    failure: Failure | None


@dataclass
class _Worker:
    job: Any
    process: Any
    seat: int


def run_jobs(jobs: Sequence[Job], workers: int, gpus: int = 0) -> Generator[tuple[Any, Ended | None], None, None]:
    """Yields (job, None) for each tick and (job, Ended) at its end. A job fails with any that it needs."""
    # A fork inherits the imports, which cost more than a small run. CUDA and macOS do not survive one.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" and not gpus else "spawn")
    waiting = list(jobs)
    unfinished = {job.slot for job in jobs}
    running: dict[Connection, _Worker] = {}

    def end(job: Job, failure: Failure | None) -> Iterator[tuple[Job, Ended]]:
        unfinished.discard(job.slot)
        yield job, Ended(failure)
        for dependent in [other for other in waiting if job.slot in other.needs] if failure else ():
            if dependent.slot in unfinished:
                waiting.remove(dependent)
                yield from end(dependent, failure)

    try:
        while waiting or running:
            while len(running) < workers and (
                job := next((j for j in waiting if unfinished.isdisjoint(j.needs)), None)
            ):
                waiting.remove(job)
                seat = min(set(range(workers)) - {worker.seat for worker in running.values()})
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, sender, os.getpid(), seat % gpus if gpus else None))
                process.start()
                running[receiver] = _Worker(job, process, seat)
                sender.close()
            for receiver in cast(list[Connection], wait(list(running))):
                worker = running[receiver]
                message = _receive(receiver, worker.process)
                if message is None:
                    yield worker.job, None
                    continue
                worker.process.join()
                del running[receiver]
                receiver.close()
                yield from end(worker.job, message.failure)
    finally:
        for worker in running.values():
            worker.process.kill()
            worker.process.join()


def _receive(receiver: Connection, process: Any) -> Ended | None:
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGKILL:
            return Ended(Failure("Its process was killed, perhaps for lack of memory. Try a lower workers=."))
        return Ended(Failure(f"Its process died with exit code {process.exitcode}."))


def _work(job: Job, sender: Connection, parent: int, gpu: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends its workers.

    def tick() -> None:
        if os.getppid() != parent:
            os._exit(1)
        sender.send(None)

    gc.freeze()  # Collecting among the inherited objects would copy every page that holds them.
    failure = None
    try:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        job(tick)
    except (ConfigError, GuardError, InjectionError, RunError, StoreError, OSError) as error:
        failure = Failure(str(error))
    except Exception as error:
        failure = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
    if os.getppid() == parent:
        sender.send(Ended(failure))
