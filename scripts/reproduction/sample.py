"""Trains a few of the shipped runs again, and compares the two."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from design import SEEDS, SHIPPED, settings
from parts import run_commands

from trainsdc.analysis.store.contents import StoreContents
from trainsdc.cli.output.tables import print_rows
from trainsdc.models.environment import MUST_MATCH

# On another kind of processor: the most by which any step's loss may differ, and the factor by which kl may.
LOSS_TOLERANCE, KL_FACTOR = 0.1, 5.0


def commands() -> list[str]:
    """The first and the last seed were trained on different processors."""
    starts = [("pythia", SEEDS[0]), ("pythia", SEEDS[-1])]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Without it, SmolLM2 is ten times slower.
        starts.append(("smollm2", SEEDS[0]))
    faults = ("fault.module=q_proj,v_proj", "fault=drop")
    return [f"run -m {settings(model, seed)} {fault}" for model, seed in starts for fault in faults]


def compare(again: StoreContents, shipped: StoreContents) -> list[dict[str, Any]]:
    rows = []
    for name, run in again.finished.set_index("run_id").iterrows():
        if name not in shipped.entries:
            raise SystemExit(f"error: docs/results has no run {name}. The hub's model or the settings differ.")
        new, old = (contents.entries[name].record.content for contents in (again, shipped))
        alike = all(new["environment"][key] == old["environment"][key] for key in MUST_MATCH)
        gap = largest_gap(_losses(again, name), _losses(shipped, name))
        kl = new["metrics"]["kl"], old["metrics"]["kl"]
        exact, close = gap == 0 and kl[0] == kl[1], gap <= LOSS_TOLERANCE and max(kl) <= KL_FACTOR * min(kl)
        verdict = "the same bits" if exact else "within the tolerance" if close and not alike else "differs"
        figures = {"largest gap in loss": gap, "kl": kl[0], "shipped kl": kl[1], "same processor and versions": alike}
        rows.append({**run[["model", "train_seed", "fault", "module"]], **figures, "verdict": verdict})
    return rows


def largest_gap(new: np.ndarray, old: np.ndarray) -> float:
    """A struck step's loss may not be finite, which is no gap if it is so in both."""
    if not np.array_equal(finite := np.isfinite(new), np.isfinite(old)):
        return np.inf
    return float(np.abs(new[finite] - old[finite]).max(initial=0))


def _losses(contents: StoreContents, name: str) -> np.ndarray:
    steps: pd.DataFrame = contents.steps([name])
    return steps.loc[steps["run_id"] == name, "loss"].to_numpy()


def repeat(store: Path) -> int:
    run_commands(commands(), store)
    rows = compare(StoreContents(store), StoreContents(SHIPPED / "reproduction"))
    print_rows(rows, list(rows[0]))
    print(f"The runs are in {store}. To train them again, delete it.", file=sys.stderr)
    return int(any(row["verdict"] == "differs" for row in rows))
