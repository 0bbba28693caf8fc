"""Runs each task in a process of its own, so that no crash and no memory outlives its task."""

import errno
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol, cast

import torch

from trainsdc.analysis.store.records import StoreError
from trainsdc.checkpoint import stopping
from trainsdc.errors import SMALLER, ConfigError, GuardError, RunError, out_of_memory
from trainsdc.injectors.errors import InjectionError, one_line
from trainsdc.scheduling.plugins import WithRegistered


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

    @property
    def is_full_disk(self) -> bool:
        """By its words, which are all that some libraries give."""
        return any(os.strerror(number) in self.error for number in (errno.ENOSPC, errno.EDQUOT))

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Call it while the error is being handled. Only a bug has its traceback kept."""
        if lack := out_of_memory(error):
            return cls(f"It ran out of memory ({one_line(lack)}). Lower workers=, {SMALLER}.")
        if isinstance(error, ConfigError | GuardError | InjectionError | RunError | StoreError | OSError):
            return cls(str(error), traceback.format_exc() if error.__cause__ else None)
        return cls(f"{type(error).__name__}: {error}", traceback.format_exc())


Completions = Generator[tuple[Any, Failure | None], None, None]

_TICK, _STOPPED = "tick", "stopped"


@dataclass
class _Worker:
    job: Any
    process: Any
    number: int
    started: float
    out_of_time: bool = False


class Queue:
    """Hands out jobs once all that they need is finished. A job fails with any that it needs."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.waiting = list(jobs)
        self._unfinished = {job.slot for job in jobs}

    def take(self) -> Any:
        job = next((job for job in self.waiting if self._unfinished.isdisjoint(job.needs)), None)
        if job:
            self.waiting.remove(job)
        return job

    def end(self, job: Job, failure: Failure | None) -> Completions:
        self._unfinished.discard(job.slot)
        yield job, failure
        for dependent in [other for other in self.waiting if job.slot in other.needs] if failure else ():
            if dependent.slot in self._unfinished:
                self.waiting.remove(dependent)
                yield from self.end(dependent, failure)


def run_jobs(
    jobs: Sequence[Job],
    workers: int,
    gpus: int = 0,
    tick: Callable[[Any], object] = lambda job: None,
    minutes: float | None = None,
) -> Completions:
    """Yields each job as it ends, with its failure. Asked to stop, it lets its workers save, then raises Stopped.

    A job that takes longer than `minutes` saves, and fails.
    """
    # A fork inherits the imports, which cost more than a small run. CUDA and macOS do not survive one.
    forks = sys.platform == "linux" and not gpus
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    queue, stop = Queue(jobs), False
    requeue: stopping.RequeueRequested | None = None
    running: dict[Connection, _Worker] = {}
    try:
        while running or (queue.waiting and not stop):
            if stopping.requested() and not stop:
                stop = True
                for worker in running.values():
                    worker.process.terminate()
            while not stop and len(running) < workers and (job := queue.take()):
                number = min(set(range(workers)) - {worker.number for worker in running.values()})
                receiver, sender = context.Pipe(duplex=False)
                arguments = (
                    job if forks else WithRegistered(job),
                    sender,
                    os.getpid(),
                    number % gpus if gpus else None,
                )
                process = context.Process(target=_work, args=arguments)
                with stopping.ctrl_c_deferred():
                    process.start()
                    running[receiver] = _Worker(job, process, number, time.monotonic())
                sender.close()
            for worker in running.values():
                if minutes and not worker.out_of_time and time.monotonic() - worker.started > 60 * minutes:
                    worker.out_of_time = True
                    worker.process.terminate()
            for receiver in cast(list[Connection], wait(list(running), timeout=0.2)):
                worker = running[receiver]
                if (message := _receive(receiver, worker.process)) == _TICK:
                    tick(worker.job)
                    continue
                if isinstance(message, logging.LogRecord):
                    logging.getLogger(message.name).handle(message)
                    continue
                worker.process.join()
                del running[receiver]
                receiver.close()
                if isinstance(message, stopping.RequeueRequested):
                    requeue, message = message, _STOPPED
                if message == _STOPPED and worker.out_of_time:
                    message = Failure(
                        f"It reached hydra.launcher.timeout_min={minutes:g}. The same command resumes it."
                    )
                if message == _STOPPED:
                    queue.waiting.append(worker.job)
                    stopping.request()
                else:
                    yield from queue.end(worker.job, message)
    finally:
        for worker in running.values():
            worker.process.kill()
            worker.process.join()
    if queue.waiting:
        raise requeue or stopping.Stopped


def _receive(receiver: Connection, process: Any) -> Any:
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if -process.exitcode in stopping.SIGNALS:  # It was not yet listening.
            return _STOPPED
        if process.exitcode == -signal.SIGKILL:
            return Failure("Its process was killed, perhaps for lack of memory. Try a lower workers=.")
        cause = ", perhaps because its device hung for longer than timeout=" if process.exitcode == 1 else ""
        return Failure(f"Its process died with exit code {process.exitcode}{cause}.")


class _ToParent(QueueHandler):
    """The parent says each note once, however many workers have it."""

    def enqueue(self, record: logging.LogRecord) -> None:
        cast(Connection, self.queue).send(record)


def _work(job: Job, sender: Connection, parent: int, gpu: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends its workers.

    def tick() -> None:
        if os.getppid() != parent:
            os._exit(1)
        sender.send(_TICK)

    notes = logging.getLogger("trainsdc")
    notes.handlers, notes.propagate = [_ToParent(cast(Any, sender))], False
    notes.setLevel(logging.INFO)
    with suppress(OSError):  # When memory runs out, Linux is to kill a worker, and not the command with all its runs.
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.freeze()  # Collecting among the inherited objects would copy every page that holds them.
    message: Failure | stopping.RequeueRequested | str | None = None
    with stopping.handling_signals():
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)
            job(tick)
        except stopping.RequeueRequested as wish:
            message = wish
        except stopping.Stopped:
            message = _STOPPED
        except Exception as error:
            message = Failure.of(error)
        if os.getppid() == parent:
            sender.send(message)
