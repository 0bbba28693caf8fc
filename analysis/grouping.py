"""Which runs may stand side by side: those that differ only in what a table or a figure shows."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import pandas as pd

from trainsdc.analysis.schema import MODULE_ORDER, RESULT_COLUMNS, SETTINGS

# These change no number, so runs that differ in them alone are one experiment.
_IMMATERIAL = ("train.keep_weights", "train.activation_checkpointing")


@dataclass(frozen=True)
class Group:
    title: str
    runs: pd.DataFrame


def varying_settings(results: pd.DataFrame) -> list[str]:
    """The setting columns in which runs differ. Those that only follow from another are left out."""
    others = [column for column in results if column not in (*RESULT_COLUMNS, *_IMMATERIAL)]
    varying = []
    for column in [*SETTINGS, "protection", *others]:
        section = SETTINGS.get(column, column).split(".")[0]
        values = as_text(results[column])
        if section in ("model", "fault", "protection") and column != section:
            count = values.groupby(results[section]).nunique().max()
        else:
            count = values.nunique()
        if count > 1:
            varying.append(column)
    return varying


def split(results: pd.DataFrame, within: Collection[str]) -> list[Group]:
    """Groups whose runs share a baseline and every setting but those in `within`."""
    keys = [column for column in varying_settings(results) if column not in within]
    labels = [as_text(results[column]) for column in ("baseline_id", *keys)]
    groups = [runs for _, runs in results.groupby(labels, sort=False)]
    titles = [describe(runs.iloc[0], dict.fromkeys(["model", *keys])) for runs in groups]
    return [
        Group(title if titles.count(title) == 1 else f"{title}, baseline {runs['baseline_id'].iloc[0]}", runs)
        for title, runs in zip(titles, groups, strict=True)
    ]


def describe(run: pd.Series, columns: Iterable[str]) -> str:
    return ", ".join(str(run[c]) if c == "model" else f"{c}={run[c]}" for c in columns if pd.notna(run[c]))


def is_control(results: pd.DataFrame) -> pd.Series:
    """One flip of the lowest bit: what any disturbance at all does."""
    return (as_text(results["elements"]) == "1") & (as_text(results["bit_pool"]) == "[0]")


def in_module_order(modules: Iterable[str]) -> list[str]:
    rank = {name: position for position, name in enumerate(MODULE_ORDER)}
    return sorted(set(modules), key=lambda name: (rank.get(name, len(rank)), name))


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "").astype(str)
