"""What is known of one wrong result, and how it is told."""

import os
import shlex
import socket
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import torch
import torch.distributed as dist

from trainsdc.checker.history import Kind


@dataclass(frozen=True)
class Incident:
    """One wrong result.

    `op` is the kind of operation, `operator` PyTorch's name for it, and `module` the path of the module around it.
    `phase` is `forward`, `backward` or `update`. `kind` is `transient`, `intermittent` or `permanent`. If it was
    `repaired`, `repair` says by what. `evidence` is the file with its operands, if one was saved.

    Steps count from 0. `since` is the step from which the device has been wrong, and `unchecked_steps` the number
    of steps just before this one that were not checked.
    """

    step: int
    kind: Kind
    repaired: bool
    repair: str | None
    op: str
    operator: str
    module: str
    phase: str
    evidence: Path | None
    since: int
    unchecked_steps: int
    time: str
    host: str
    rank: int
    device: str
    device_uuid: str | None

    def __str__(self) -> str:
        uuid = f" ({self.device_uuid})" if self.device_uuid else ""
        since = "It began in this step" if self.since == self.step else f"It has been wrong since step {self.since}"
        if self.kind != "transient" and self.unchecked_steps:
            since += f", and the {self.unchecked_steps} steps before this one were not checked"
        outcome = f"The result was repaired by {self.repair}" if self.repaired else "The result was NOT repaired"
        advice = {
            "transient": "One such fault is no reason to move the job",
            "intermittent": "The device is wrong too often, so move the job off it",
            "permanent": "The device repeats the error, so it is defective: move the job off it",
        }
        test = f"replay {shlex.quote(str(self.evidence))}" if self.evidence else "probe"
        return (
            f"Step {self.step}: a hardware fault ({self.kind}) in {self.operator} of {self.module or 'the step'} "
            f"({self.phase}), on {self.device}{uuid} of {self.host}, rank {self.rank}. {since}. {outcome}. "
            f"{advice[self.kind]}. To test it, on {self.host}: trainsdc {test} --device {self.device}"
        )


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def host() -> str:
    """By the name that Slurm knows it by."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def uuid_of(device: torch.device) -> str | None:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def whereabouts(device: torch.device) -> dict[str, object]:
    """The fields of an incident that say when and where it happened."""
    return {"time": now(), "host": host(), "rank": rank(), "device": str(device), "device_uuid": uuid_of(device)}
