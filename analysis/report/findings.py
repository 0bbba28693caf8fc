"""What a store shows, in a few sentences. Each gives a table's own figures, and says how sure they are."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd

from trainsdc.analysis.claims import BY_CONSTRUCTION
from trainsdc.analysis.report.parts import Finding, Picture, Section
from trainsdc.analysis.stats.intervals import LEAST_FOR_LEVEL, Estimate, median_interval
from trainsdc.analysis.tables.axes import (
    DAMAGE,
    Axis,
    Line,
    config_key,
    damage_metric,
    metric_values,
    points,
    shares_baseline,
)
from trainsdc.analysis.tables.grouping import CONTROL, DROPPED, Group, describe, is_control, largest, split
from trainsdc.analysis.tables.ranking import rank_sites
from trainsdc.analysis.tables.readable import HEADINGS

MOST_FINDINGS = 3
_LISTED = 3
_ONE_SEED = "one seed, which can be off tenfold"


def opening(
    results: pd.DataFrame, sections: Mapping[str, Section], verdicts: pd.DataFrame
) -> tuple[list[str], Picture | None]:
    """The sentences that the report opens with, and its one figure."""
    offered = [finding for section in sections.values() for finding in section.findings] or _one_setting(results)
    chosen = sorted(offered, key=lambda finding: -finding.runs)[:MOST_FINDINGS]
    # Those findings are of one training seed each, so verdicts over several take their place.
    sentences = [] if sections["claims"].parts else [finding.text for finding in chosen]
    tested = verdicts[verdicts["number"] != BY_CONSTRUCTION]
    for (model, pool), rows in tested.groupby(["model", "bit_pool"], sort=False):
        listed = [
            f"claim{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}: {verdict}"
            for verdict, numbers in rows.groupby("verdict", sort=False)["number"]
        ]
        sentences.append(f"On {model} with bit_pool={pool}, these runs test the paper's {'; '.join(listed)}.")
    if counts := ", ".join(f"{count} {status}" for status, count in results["status"].value_counts().items()):
        sentences.append(f"{_counted(len(results), 'run')}: {counts}.")
    over_seeds = [part for part in sections["claims"].parts if isinstance(part, Picture)]
    # With nothing to compare, the loss over time says the most.
    drawn = [p for section in (sections["curves"], *sections.values()) for p in section.parts if isinstance(p, Picture)]
    return sentences, next(filter(None, [*over_seeds, *(finding.picture for finding in chosen), *drawn]), None)


def worst_site(group: Group, picture: Picture) -> list[Finding]:
    table = rank_sites(group) if group.runs["d_final"].notna().any() else None
    if table is None or "rank" not in table or table["rank"].count() < 2:
        return []
    sites, controls = table[table["rank"].notna()], table[table["rank"].isna()]
    worst, rivals, several = sites.iloc[0], (sites["rank_low"] == 1).sum() - 1, sites["seeds"].max() > 1
    if damage_metric(group.runs) == DAMAGE:
        text = f"Faults at {(sites[DAMAGE] > 1).sum()} of {len(sites)} sites end outside the clean envelope"
        text += " in the median" * bool(several)
        if sites["seeds"].min() >= LEAST_FOR_LEVEL:
            text += f", and at {(sites[f'{DAMAGE}_low'] > 1).sum()} with its whole 95% interval"
        size = f", at {_estimate(worst, DAMAGE)} times Efinal"
    else:
        text, size = f"The clean runs are too alike to judge the {len(sites)} sites by their envelope", ""
    text += f" ({group.title}). "
    if lost := (2 * sites["diverged"] >= sites["seeds"]).sum():
        which = f"{lost} sites" if lost > 1 else f"{worst['module']}, {worst['phase']}"
        text += f"At {which}, {'at least half of the runs' if several else 'the one run'} diverged."
    else:
        text += f"The furthest is {worst['module']}, {worst['phase']}{size} ({_seeds([worst['seeds']])})."
        if rivals and several:
            text += f" On these seeds, {rivals} of the others could be the worst too."
    for _, control in controls[(controls[DAMAGE] > 1) & (controls["module"] == CONTROL)].iterrows():
        text += (
            f" Even the one-bit control ends at {_estimate(control, DAMAGE)}, so read the sites against that, not 1."
        )
    for _, control in controls[controls[DAMAGE].notna() & (controls["module"] == DROPPED)].iterrows():
        text += f" Only dropping the same updates gives {_estimate(control, DAMAGE)}."
    if lacking := group.runs["d_final"].isna().sum():
        text += f" With no value, and so not counted: {_counted(lacking, 'run')}."
    text += _saturated(sites)
    if worst["saturated"] > worst["seeds"] / 2 and not lost:
        text += " The furthest site is saturated, so its place says nothing about its module."
    return [Finding(text, group.runs["d_final"].count(), picture)]


def along_line(axis: Axis, line: Line, picture: Picture | None) -> list[Finding]:
    metric, alone, key = damage_metric(line.runs), replace(axis, lines=[line]), config_key(axis.key)
    every = points(alone, metric).set_index(axis.key)
    table = every[every["seeds"] > 0]
    if len(table) < 2:
        return []
    least, most = table[metric].idxmin(), table[metric].idxmax()
    setting = ", ".join(filter(None, [axis.title, line.label]))
    text = f"The lasting damage, {HEADINGS[metric]}, {_figures(table, metric, key)}"
    text += f" ({_seeds(table['seeds'])}; {setting})."
    if axis.tied:
        text += f" Changing with it: {', '.join(map(config_key, axis.tied))}."
    if least != most and table["seeds"].min() >= LEAST_FOR_LEVEL:
        apart = table.at[least, f"{metric}_high"] < table.at[most, f"{metric}_low"]
        text += f" The intervals with {least} and {most} {'do not ' * bool(apart)}overlap."
    elif least != most and table["seeds"].max() > 1:
        text += f" A 95% interval needs {LEAST_FOR_LEVEL} seeds."
    if least != most and metric == DAMAGE and not shares_baseline(line):
        raw = points(alone, "abs_d_final").set_index(axis.key)
        low, high = (f"{_estimate(raw.loc[place], 'abs_d_final')} with {place}" for place in (least, most))
        text += f" Each has its own envelope, and |Dfinal| itself is {low} and {high}."
    if diverged := every["diverged"].sum():
        text += f" Diverged, and counted as inf: {diverged} of these {len(line.runs)} runs."
    if lacking := every["no_value"].sum():
        text += f" With no value, and so not counted: {_counted(lacking, 'run')}."
    return [Finding(text + _saturated(table), line.runs["d_final"].count(), picture)]


def _figures(table: pd.DataFrame, metric: str, key: str) -> str:
    """Every point of a short line. Of a longer one, the least and the greatest, and that without a protection."""

    def at(place: str, named: bool = False) -> str:
        ties = (table[metric] == table.at[place, metric]).sum() - 1 if len(table) > _LISTED else 0
        others = f" and {_counted(ties, 'other')}" * bool(ties)
        return f"{_estimate(table.loc[place], metric)} with {f'{key}=' * named}{place}{others}"

    least, most = table[metric].idxmin(), table[metric].idxmax()
    if len(table) <= _LISTED:
        *firsts, last = (at(place, named=place == table.index[0]) for place in table.index)
        return f"is {', '.join(firsts)} and {last}"
    if least == most:
        return f"is {table.at[least, metric]:.3g} with all {len(table)} values of {key}"
    text = f"goes from {at(least, named=True)} to {at(most)}, among {len(table)} values"
    return f"{text}, and is {at('none')}" if "none" in table.index.drop([least, most]) else text


def exact_recoveries(runs: pd.DataFrame, picture: Picture | None) -> list[Finding]:
    counts = []
    for name, alike in runs[runs["fault"] != "none"].groupby("recovery", sort=False):
        halted = (alike["status"] == "halted").sum()
        exact = f"{(alike['weight_l2'] == 0).sum()} of {len(alike)} with recovery={name}"
        counts.append(f"{exact} ({halted} halted)" if halted else exact)
    text = f"Faulted runs that end with the clean run's weights, bit for bit: {', '.join(counts)}."
    return [Finding(text, len(runs), picture)] if counts else []


def _one_setting(results: pd.DataFrame) -> list[Finding]:
    """For a store that compares nothing: its largest set of seeds."""
    runs = results[results["d_final"].notna() & (results["fault"] != "none")]
    found = []
    for group in largest(split(runs if is_control(runs).all() else runs[~is_control(runs)], ["fault_seed"]), 1):
        metric, first = damage_metric(group.runs), group.runs.iloc[0]
        named = [key for key in ("module", "phase", "elements", "protection") if f"{key}=" not in group.title]
        size = median_interval(metric_values(group.runs, metric))
        if size.value == math.inf:
            outcome = f"{(group.runs['status'] == 'diverged').sum()} of {_counted(len(group.runs), 'run')} diverged"
        elif metric == DAMAGE:
            outcome = f"the loss ends {size} times as far from its twin's as the clean runs end from one another"
        else:
            outcome = f"the loss ends {size} from its twin's, and the clean runs are too alike to give a ratio"
        text = f"Under this fault, {outcome} ({_seeds([len(group.runs)])}; {group.title}, {describe(first, named)})."
        counts = pd.DataFrame({"saturated": [group.runs["saturated"].sum()], "seeds": [len(group.runs)]})
        found.append(Finding(text + _saturated(counts), len(group.runs)))
    return found


def _estimate(row: pd.Series, metric: str) -> str:
    return f"{Estimate(row[metric], row[f'{metric}_low'], row[f'{metric}_high'])}"


def _seeds(counts: Iterable[int]) -> str:
    fewest, most = min(counts := list(counts)), max(counts)
    if most == 1:
        return _ONE_SEED if len(counts) == 1 else _ONE_SEED.replace("seed", "seed each")
    bounds = "range" if most < LEAST_FOR_LEVEL else "95% interval"
    bounds += f", or under {LEAST_FOR_LEVEL} seeds the range," * bool(fewest < LEAST_FOR_LEVEL <= most)
    return f"median and {bounds} over {fewest if fewest == most else f'{fewest} to {most}'} seeds"


def _saturated(table: pd.DataFrame) -> str:
    count = table["saturated"].sum()
    return f" Saturated, so that D measures lost updates: {count} of these {table['seeds'].sum()} runs." * bool(count)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * int(count != 1)}"
