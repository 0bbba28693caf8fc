"""How often each test says "holds" on simulated runs of the design's size, with the noise that the pilot showed."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from design import SEEDS, SHIPPED

from trainsdc.analysis.claims import BY_CONSTRUCTION, CLAIMS
from trainsdc.analysis.claims.characterization import COMPARED, QK, VISIBLE
from trainsdc.analysis.claims.evidence import Evidence
from trainsdc.analysis.claims.protection import CONTESTS
from trainsdc.analysis.claims.verdicts import HOLDS
from trainsdc.analysis.store.rows import typed
from trainsdc.analysis.store.schema import K_COLUMN, SETTINGS

POOL, TESTED, OTHER = "no_top_exponent", "tested", "other"
FINDINGS = [number for number in range(1, len(CLAIMS) + 1) if number != BY_CONSTRUCTION]
# The effect in the tested model, and in another model of the same store.
SCENARIOS = {"No effect": (1, 1), "Tenfold in the other model only": (1, 10), "Twofold": (2, 1), "Tenfold": (10, 1)}
# Dfinal is signed, so its size is half-normal, and its log has this deviation. The pilot's was 1.1 to 1.3.
LOG_DEVIATION = 1.11
CELL_DEVIATION, SEED_DEVIATION = 0.2, 0.5  # Of the logs: of a cell within a training seed, and of the training seeds.
FALSE_ALARMS, TRIAL_STEPS, HELD_STEPS, FAULTS = 1 / 1628, 60, 90, 9  # The first is the paper's.

WORLDS, SAVED = 200, SHIPPED / "power.csv"

_USUAL = dict.fromkeys(SETTINGS, "same") | {"layer": 20, "elements": 3125, "rate": 0.5, "protection": "none"}
_USUAL |= {"phase": "forward", "bit_pool": POOL, "spoiled": False, "risk": np.nan, "gain": 0.0, "offset": 0.0}


def _cells() -> list[tuple[int, dict[str, Any]]]:
    """Each cell's count of fault seeds, and its settings. A claim's effect is raised to the power `gain`."""
    cells: list[tuple[int, dict[str, Any]]] = [(2, {"module": name, "gain": name in QK}) for name in sorted(COMPARED)]
    for name, change in product((*QK, "v_proj", "down_proj"), ({"rate": 0.1}, {"layer": 10}, {"elements": "1%"})):
        cells.append((3, {"module": name, "gain": name in QK, **change}))
    offsets = np.linspace(-1, 1, len(COMPARED)) / np.linspace(-1, 1, len(COMPARED)).std(ddof=1)
    for name, offset in zip(sorted(COMPARED), offsets, strict=True):
        cells.append((1, {"module": name, "elements": 30, "offset": offset}))
        cells.append((1, {"module": name, "elements": 30, "phase": "backward"}))
    scaled = {"module": "random", "phase": "backward", "protection": "exponent_scaling"}
    cells += [(1, scaled | {K_COLUMN: k, "risk": k, "gain": k / 8}) for k in range(9)]
    for elements, (claimed, rivals) in zip((10, 3125), CONTESTS.values(), strict=True):
        anywhere = {"module": "random", "phase": "random", "elements": elements}
        cells += [(1, anywhere | {"protection": name, "gain": name in rivals}) for name in (claimed, *rivals)]
    return cells


@cache
def _runs(model: str, seeds: int) -> pd.DataFrame:
    rows = [
        _USUAL | settings | {"train_seed": seed, "fault_seed": 10 * seed + turn, "cell": (seed, number)}
        for seed, (number, (count, settings)) in product(range(seeds), enumerate(_cells()))
        for turn in range(count)
    ]
    runs = typed(rows).astype({"gain": float}).assign(model=model, cell=lambda runs: runs["cell"].factorize()[0])
    names = model + runs["train_seed"].astype(str)
    return runs.assign(run_id=model + runs.index.astype(str), checkpoint_id=names, baseline_id=names)


def world(effect: float, rng: np.random.Generator, model: str = TESTED, seeds: int = len(SEEDS)) -> Evidence:
    """Every contrast is `effect` times in the paper's direction. For claim 6, from the least risk to the most."""
    runs = _runs(model, seeds)

    def noise(of: pd.DataFrame) -> np.ndarray:
        by_cell, by_seed = rng.normal(0, CELL_DEVIATION, len(runs)), rng.normal(0, SEED_DEVIATION, seeds)
        return np.abs(rng.normal(size=len(of))) * np.exp(by_cell[of["cell"]] + by_seed[of["train_seed"]]) / 100

    # Modules whose forward damage differs by this much have `effect` times the spread of noise alone.
    uneven = np.exp(runs["offset"] * LOG_DEVIATION * np.sqrt(min(max(effect, 1), 4) ** 2 - 1))
    size = noise(runs) * effect ** runs["gain"] * uneven
    runs = runs.assign(size=size, d_max=noise(runs) / effect ** runs["gain"], kl=np.nan)
    main = runs[runs["module"].isin([*QK, *VISIBLE]) & (runs["layer"] == 20) & (runs["rate"] == 0.5)]
    main = main[main["elements"] == 3125]
    r = noise(main) / effect ** main["gain"]
    traces = main.assign(trace_id=main["run_id"], at_layer=20, at_module="block_output", r=r)
    each = runs.drop_duplicates("train_seed").drop(columns=K_COLUMN)
    trials = each.assign(steps=TRIAL_STEPS, false_alarms=rng.binomial(TRIAL_STEPS, FALSE_ALARMS, seeds))
    longest = np.round(HELD_STEPS * rng.uniform(0.4, 1.6, seeds) * effect / 4).clip(1, HELD_STEPS).astype(int)
    held = each.assign(k=[[0] * length + list(range(1, HELD_STEPS - length + 1)) for length in longest])
    return Evidence(runs, runs[:0].assign(row=""), _events(runs, effect, rng), traces, trials, held)


def _events(runs: pd.DataFrame, effect: float, rng: np.random.Generator) -> pd.DataFrame:
    """Half of the faults are forward. The guard sees 40% of the sparse ones, and `effect` times that of the dense."""
    guarded = runs[runs["protection"].isin(["residual_guard", "qk_recompute"])]
    events = guarded.loc[guarded.index.repeat(FAULTS), ["run_id", "elements", "protection"]].reset_index(drop=True)
    recall = np.where(events["elements"] == 10, 0.4, 0.4 * effect)
    detected = (rng.random(len(events)) < recall) | (events["protection"] == "qk_recompute")
    phases = rng.choice(["forward", "backward"], len(events))
    return events.astype({"elements": int}).assign(phase=phases, module="q_proj", masked=False, detected=detected)


def together(first: Evidence, second: Evidence) -> Evidence:
    tables = {name: pd.concat([table, vars(second)[name]], ignore_index=True) for name, table in vars(first).items()}
    return replace(first, **tables)


def holds(scenario: str, worlds: int) -> dict[int, float]:
    """For each claim, the percentage of worlds in which it held for the tested model."""
    rng, counts = np.random.default_rng(list(SCENARIOS).index(scenario)), Counter[int]()
    own, other = SCENARIOS[scenario]
    for _ in range(worlds):
        evidence = world(own, rng) if other == 1 else together(world(own, rng), world(other, rng, OTHER))
        evidence = evidence.of(TESTED, POOL)
        counts.update(number for number in FINDINGS if CLAIMS[number - 1][2](evidence).verdict == HOLDS)
    return {number: 100 * counts[number] / worlds for number in FINDINGS}


def save() -> None:
    table = pd.DataFrame({scenario: holds(scenario, WORLDS) for scenario in SCENARIOS}).rename_axis("claim")
    table.to_csv(SAVED)
    print(table.to_string())
