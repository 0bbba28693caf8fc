"""A case is a file in cases/, with `SHARE` and `run(check)`. It fails by raising an error.

`SHARE` is about the seconds that it needs on a GPU. The time limit is divided among the cases in that proportion, so
a case imports torch and trainsdc inside `run`, where this is paid for.
"""

import json
import os
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
NAMES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))

ON_GPU = ["train.device=cuda", "train.precision=bf16", "train.batch_size=1", "train.lr=5e-5"]
REAL = ["model=qwen3_0_6b", "train.seq_len=1024"]
SMALLEST = ["model=tiny_qwen3", "model.config.num_hidden_layers=2", "train.seq_len=16"]


@dataclass(frozen=True)
class Check:
    """What a case is handed. It runs in an empty folder, which is deleted afterwards."""

    rows: Path
    deadline: float
    rehearsal: bool

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def settings(self, *more: str) -> list[str]:
        """Those of Qwen3-0.6B with the paper's microbatch, or in a rehearsal those of the smallest model."""
        return [*ON_GPU, *(SMALLEST if self.rehearsal else REAL), *more]

    def record(self, row: str, **figures: Any) -> None:
        """Adds a row to the case's table, or replaces it. It is kept even if the case then fails."""
        with self.rows.open("a") as file:
            print(json.dumps([row, figures]), file=file)


def share_of(name: str) -> float:
    return import_module(f"cases.{name}").SHARE


if __name__ == "__main__":
    import_module(f"cases.{sys.argv[1]}").run(Check(Path(sys.argv[2]), float(sys.argv[3]), "--rehearsal" in sys.argv))
    os._exit(0)  # Autograd's thread aborts an orderly exit if it is still releasing the last backward pass.
