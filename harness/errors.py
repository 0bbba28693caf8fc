import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainsdc.injectors.errors import InjectionError

SMALLER = "choose a smaller model, lower train.batch_size or train.seq_len, or set train.activation_checkpointing=true"
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class ConfigError(ValueError):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


class GuardError(ValueError):
    """The guard cannot protect as it was asked to. The message says why."""


class CorruptionError(RuntimeError):
    """A device gave a wrong result, and no repair gave a right one. `incident` says where."""

    def __init__(self, message: str, incident: Any = None) -> None:
        super().__init__(message)
        self.incident = incident


class RunError(RuntimeError):
    """A run that cannot give a result to be trusted, for a reason that the message explains."""


class SweepError(RuntimeError):
    """Some runs of a `sweep` did not finish. `results` is the table of all of them, or None if it ended without one."""

    def __init__(self, message: str, results: Any = None) -> None:
        super().__init__(message)
        self.results = results


class CommunicationError(RunError):
    """The processes of a run have lost contact: one has died, or hangs. `note` is for the next start to read."""

    note: dict[str, Any] | None = None

    def __init__(self, message: str, waiting_since: float = 0.0) -> None:
        super().__init__(message)
        self.waiting_since, self.noticed = waiting_since, time.time()

    def timed_out(self, timeout: float) -> bool:
        """By the clock, since gloo, NCCL and the stores each have their own words for it. They count milliseconds."""
        return self.noticed - self.waiting_since >= timeout - 0.001


class PeerError(CommunicationError):
    """Another process of the run raised an error, and said so. The processes are still in step."""


@contextmanager
def under_key(prefix: str) -> Iterator[None]:
    """A fault's or a protection's message starts with a bare key, such as `bits=`; this gives it its config path."""
    try:
        yield
    except (GuardError, InjectionError) as error:
        raise ConfigError(f"{prefix}{error}") from None


class Problems:
    """Gathers the errors of a whole sweep, so that a user can fix them all at once."""

    SHOWN = 20

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self._messages[str(error)] = None

    def raise_any(self) -> None:
        messages = list(self._messages)
        if len(messages) == 1:
            raise ConfigError(messages[0])
        if messages:
            more = [f"and {len(messages) - self.SHOWN} more."] if len(messages) > self.SHOWN else []
            lines = [f"{len(messages)} problems, so nothing was run:", *messages[: self.SHOWN], *more]
            raise ConfigError("\n- ".join(lines))


def out_of_memory(error: BaseException | None) -> BaseException | None:
    """The lack of memory behind an error, if any. On a CPU, PyTorch raises a plain RuntimeError for it."""
    while error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            break
        if isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY):
            break
        error = error.__cause__ or error.__context__
    return error
