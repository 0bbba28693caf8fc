"""Which runs may stand side by side: those that differ only in what a table or a figure shows."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from trainsdc.analysis.store.schema import MODULE_ORDER, SETTINGS

CONTROLS = CONTROL, DROPPED = "one-bit control", "dropped updates"

# These change no number, so runs that differ in them alone are one experiment.
_IMMATERIAL = ("train.keep_weights", "train.activation_checkpointing")


@dataclass(frozen=True)
class Group:
    title: str
    runs: pd.DataFrame


def setting_columns(results: pd.DataFrame) -> list[str]:
    return [*SETTINGS, "protection", *(column for column in results if "." in column and column not in _IMMATERIAL)]


def varying_settings(results: pd.DataFrame) -> list[str]:
    """The setting columns in which runs differ. Those that only follow from another are left out."""
    varying = []
    for column in setting_columns(results):
        section = SETTINGS.get(column, column).split(".")[0]
        if results[column].nunique(dropna=False) < 2:
            continue
        follows = section in ("model", "fault", "protection", "recovery") and column != section
        if not follows or results[column].groupby(results[section]).nunique(dropna=False).max() > 1:
            varying.append(column)
    return varying


def split(results: pd.DataFrame, within: Collection[str], named: bool = True) -> list[Group]:
    """Groups whose runs share a baseline and every setting but those in `within`, in the order asked for.

    A title gives the settings that tell its group from the others, after the model if `named`.
    """
    if results.empty:
        return []
    keys = [column for column in varying_settings(results) if column not in within]
    labels = [as_text(results[column]) for column in ("baseline_id", *keys)]
    groups = [runs for _, runs in results.groupby(labels, sort=False)]
    titles = [describe(runs.iloc[0], dict.fromkeys(["model"] * named + keys)) for runs in groups]
    counts = Counter(titles)
    return [
        Group(title if counts[title] == 1 else f"{title}, baseline {runs['baseline_id'].iloc[0]}", runs)
        for title, runs in zip(titles, groups, strict=True)
    ]


def over_seeds(results: pd.DataFrame, keep: Sequence[str] = ()) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each distinct setting, and the positions of its runs. It names the model, `keep`, and whatever varies."""
    if results.empty:
        return
    keys = [column for column in dict.fromkeys(["model", *varying_settings(results), *keep]) if column != "fault_seed"]
    if results.groupby([as_text(results[key]) for key in keys])["baseline_id"].nunique().gt(1).any():
        keys.append("baseline_id")
    settings = results[keys].to_numpy(dtype=object)
    positions = results.groupby([as_text(results[key]) for key in keys], sort=False).indices.values()
    for at in sorted(positions, key=min):
        yield dict(zip(keys, settings[at[0]], strict=True)), at


def fault_columns(results: pd.DataFrame) -> list[str]:
    return [column for column in results if SETTINGS.get(column, column).startswith("fault.")]


def protection_columns(results: pd.DataFrame) -> list[str]:
    return [column for column in results if column.startswith("protection.")]


def largest(groups: list[Group], most: int | None) -> list[Group]:
    return sorted(groups, key=lambda group: -len(group.runs))[:most]


def by_density(elements: Iterable[int | str]) -> list[int | str]:
    """Sparsest first. A share is taken to be denser than a count."""
    return sorted(set(elements), key=lambda value: (isinstance(value, str), float(str(value).removesuffix("%"))))


def describe(run: pd.Series, columns: Iterable[str]) -> str:
    return ", ".join(
        str(run[c]) if c == "model" else f"{c.removeprefix('protection.')}={run[c]}"
        for c in columns
        if pd.notna(run[c])
    )


def control_names(results: pd.DataFrame) -> pd.Series:
    """One flip of the lowest bit shows what any disturbance does, and dropped updates show the ceiling of clipping."""
    one_bit = (as_text(results["elements"]) == "1") & (as_text(results["bit_pool"]) == "[0]")
    names = pd.Series(None, index=results.index, dtype=object)
    return names.mask(one_bit, CONTROL).mask(as_text(results["fault"]) == "drop", DROPPED)


def is_control(results: pd.DataFrame) -> pd.Series:
    return control_names(results).notna()


def in_module_order(modules: Iterable[str]) -> list[str]:
    rank = {name: position for position, name in enumerate(("embedding", *MODULE_ORDER, "final_norm"))}
    return sorted(set(modules), key=lambda name: (rank.get(name, len(rank)), name))


def sorted_by_module(table: pd.DataFrame) -> pd.DataFrame:
    order = in_module_order(table["module"])
    return table.sort_values("module", key=lambda modules: modules.map(order.index), kind="stable")


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "").astype(str)
