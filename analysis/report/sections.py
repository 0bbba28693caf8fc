"""The report's sections. Each shows what the store has, and never joins runs of different settings."""

from collections.abc import Callable

import pandas as pd

from trainsdc.analysis.plots.ablation import ablation_groups, plot_ablation, plot_recall
from trainsdc.analysis.plots.axes import plot_along
from trainsdc.analysis.plots.curves import plot_curves
from trainsdc.analysis.plots.modules import plot_groups, plot_ranking
from trainsdc.analysis.plots.propagation import plot_traces
from trainsdc.analysis.plots.scaling import plot_held_k, plot_k_sweep, plot_risk
from trainsdc.analysis.report.axes import axes
from trainsdc.analysis.report.claims import claims
from trainsdc.analysis.report.findings import along_line, worst_site
from trainsdc.analysis.report.leaderboard import leaderboard
from trainsdc.analysis.report.parts import MAX_FIGURES, MEDIANS, Picture, Section, Table
from trainsdc.analysis.report.recovery import recovery
from trainsdc.analysis.report.screen import screen
from trainsdc.analysis.store.contents import StoreContents
from trainsdc.analysis.store.schema import K_COLUMN
from trainsdc.analysis.tables.axes import DAMAGE, Axis, along, damage_metric
from trainsdc.analysis.tables.grouping import (
    CONTROLS,
    by_density,
    describe,
    is_control,
    largest,
    split,
    varying_settings,
)
from trainsdc.analysis.tables.ranking import RANKING_CAPTION, at_named_modules, module_groups, rank_sites, rankable
from trainsdc.analysis.tables.recall import recall
from trainsdc.analysis.tables.summaries import summarize

_FINDINGS_EACH = 2  # So that one section does not fill the opening.


def ranking(contents: StoreContents) -> Section:
    section = Section(
        "Most vulnerable modules",
        f"{RANKING_CAPTION}. The figures are as wide as a paper's column. The {MAX_FIGURES} largest sweeps are here, "
        "and trainsdc results --view ranking has all.",
        "run -m experiment=vulnerability model.path=MODEL data.path=TEXT",
    )
    for group in rankable(contents.results)[:MAX_FIGURES]:
        table = rank_sites(group)
        fewest, most = table["seeds"].min(), table["seeds"].max()
        caption = f"{group.title}; {fewest if fewest == most else f'{fewest} to {most}'} seed{'s' * int(most > 1)}"
        section.parts.append(Picture(caption, plot_ranking(group)))
        section.parts.append(Table(caption, table.drop(columns=["seeds"] * int(fewest == most)), folded=True))
    return section


def modules(contents: StoreContents) -> Section:
    placed = at_named_modules(contents.results)
    section = Section(
        "Damage by module",
        "D is how far a run's loss moved from its clean twin's, and E is the widest gap between clean runs. Inside "
        f"the grey band, a fault did no more than the order of a sum does. The {MAX_FIGURES} largest sweeps are "
        "drawn; the table has all.",
        "run -m experiment=characterization",
    )
    if len(placed):
        for group in module_groups(placed, MAX_FIGURES):
            section.parts.append(picture := Picture(group.title, plot_groups([group])))
            sites = group.runs[~group.runs["module"].isin(CONTROLS)]
            if damage_metric(sites) != DAMAGE and sites["module"].nunique() > 1:
                section.parts.append(picture := _without_envelope(along(sites, "module", "phase"), group.title))
            section.findings.extend(worst_site(group, picture))
        del section.findings[_FINDINGS_EACH:]
        section.parts.append(Table(MEDIANS, summarize(placed), folded=True))
    return section


def _without_envelope(axis: Axis, title: str) -> Picture:
    return Picture(
        f"D itself, since the envelope is too small to divide by: {title}", plot_along(axis, ["abs_d_final"])
    )


def curves(contents: StoreContents) -> Section:
    section = Section(
        "Loss over time",
        "Single runs, chosen by rule: of each protection, and of each phase without one, the run with the median "
        "|Dfinal| in the setting where that median is largest. The scale is linear near 0 and logarithmic beyond.",
        "run",
    )
    runs = contents.finished
    runs = runs if len(runs) <= MAX_FIGURES else runs[(runs["fault"] != "none") & ~is_control(runs)]
    chosen = runs.index if len(runs) <= MAX_FIGURES else _typical_of_the_worst(runs)
    if len(chosen):
        runs = runs.loc[chosen]
        keys = dict.fromkeys(["model", "module", "phase", "elements", *varying_settings(runs)])
        titles = {run["run_id"]: describe(run, [*keys, "run_id"]) for _, run in runs.iterrows()}
        twins = runs.set_index("run_id")["twin_id"].dropna().to_dict()
        steps = StoreContents(contents.root, {*titles, *twins.values()}).steps()
        section.parts.append(Picture("Loss differences over time", plot_curves(steps, titles, twins)))
    return section


def _typical_of_the_worst(runs: pd.DataFrame) -> list[int]:
    settings = [c for c in dict.fromkeys(["baseline_id", *varying_settings(runs)]) if c != "fault_seed"]
    runs = runs.assign(size=runs["d_final"].abs(), setting=runs.groupby(settings, dropna=False, sort=False).ngroup())
    kinds = runs["protection"].where(runs["protection"] != "none", runs["phase"].replace("random", "none"))
    chosen = []
    for _, kind in runs.groupby(kinds, sort=False):
        medians = kind.groupby("setting")["size"].median()
        finite = medians[medians < float("inf")]
        worst = kind[kind["setting"] == (finite if len(finite) else medians).idxmax()].sort_values("size")
        chosen.append(worst.index[(len(worst) - 1) // 2])
    return chosen[: MAX_FIGURES + 2]


def propagation(contents: StoreContents) -> Section:
    section = Section(
        "Propagation",
        "One fault at the shared checkpoint, and the relative error R of every tensor after it. Each figure shows "
        "one seed; the table has the error that each trace ends with.",
        "trace fault.module=q_proj",
    )
    traces = contents.all_traces
    if traces.empty:
        return section
    ends = traces.drop_duplicates("trace_id", keep="last").rename(columns={"checkpoint_id": "baseline_id"})
    ends = ends.sort_values(["model", "bit_pool", "fault_seed", "module"], ascending=[True, False, True, False])
    for group in largest(split(ends, ["module", "fault_seed"]), MAX_FIGURES):
        first = group.runs[group.runs["fault_seed"] == group.runs["fault_seed"].min()]
        shown = first.sort_values(
            "module", key=lambda names: ~names.isin(["q_proj", "v_proj", "down_proj"]), kind="stable"
        )
        figure = plot_traces(pd.concat(traces[traces["trace_id"] == name] for name in shown["trace_id"][:3]))
        section.parts.append(Picture(f"{group.title}, fault_seed={first['fault_seed'].iloc[0]}", figure))
    columns = dict.fromkeys(["trace_id", "model", "module", *varying_settings(ends), "at_module", "r"])
    section.parts.append(Table("The last error of each trace", ends[list(columns)], folded=True))
    return section


def scaling(contents: StoreContents) -> Section:
    section = Section(
        "The choice of k",
        "Exponent scaling multiplies the backward pass by 2^k. The risk of a k is the expected squared amplification "
        "from one flipped exponent bit, given the clean gradients.",
        "select-k",
    )
    profiles = {name: (f"{model} ({name[:6]})", profile) for name, (model, profile) in contents.profiles.items()}
    if profiles:
        section.parts.append(Picture("Risk against k", plot_risk(list(profiles.values())[:MAX_FIGURES])))
    results = contents.results
    if K_COLUMN in results:
        fixed = results[results[K_COLUMN].notna() & (results[K_COLUMN] != "auto")]
        sweeps = [group for group in split(fixed, [K_COLUMN, "fault_seed"]) if group.runs[K_COLUMN].nunique() > 1]
        if sweeps:
            section.parts.append(
                picture := Picture("Measured damage against k", plot_k_sweep(largest(sweeps, MAX_FIGURES)))
            )
            axis = along(largest(sweeps, 1)[0].runs, K_COLUMN, among=results)
            section.findings.extend(along_line(axis, axis.lines[0], picture))
            section.parts.append(Table(MEDIANS, summarize(fixed), folded=True))
    if len(held := contents.held_k[:MAX_FIGURES]):
        named = {f"{describe(run, ['model', 'train_seed'])} ({run['id'][:6]})": run["k"] for _, run in held.iterrows()}
        section.parts.append(Picture("The k held along runs without faults", plot_held_k(named)))
    return section


def ablation(contents: StoreContents) -> Section:
    section = Section(
        "Protections",
        "The same faults under each protection. With on_nonfinite=skip, a non-finite update is dropped; with "
        "propagate, it is applied.",
        "run -m experiment=ablation",
    )
    results = contents.results
    groups = ablation_groups(results)
    for group in largest(groups, MAX_FIGURES):
        section.parts.append(picture := Picture(group.title, plot_ablation(group)))
        axis = along(group.runs, "protection", most=_FINDINGS_EACH, swept_only=True, among=results)
        if axis.lines and damage_metric(axis.runs) != DAMAGE:
            section.parts.append(picture := _without_envelope(axis, group.title))
        section.findings.extend(finding for line in axis.lines for finding in along_line(axis, line, picture))
    del section.findings[_FINDINGS_EACH:]
    compared = results.index.isin([index for group in groups for index in group.runs.index])
    rest = results["protection"].ne("none") | results["module"].isna() | results["module"].eq("random")
    for caption, runs in (
        (MEDIANS, results[compared]),
        ("Other runs at random sites, protected, or without faults", results[rest & ~compared]),
    ):
        if len(runs):
            section.parts.append(Table(caption, summarize(runs), folded=True))
    return section


def detection(contents: StoreContents) -> Section:
    section = Section(
        "Recall",
        "The share of faults that raised an alarm, with Wilson's 95% intervals. Faults that rounding absorbed before "
        "attention are left out, and so are those that struck a model which had already diverged.",
        "run -m experiment=ablation",
    )
    runs, events = contents.finished, contents.protected_events
    runs = runs[~runs["protection"].isin(["none", "exponent_scaling"]) & (runs["fault"] != "none")]
    if runs.empty:
        return section
    groups = sorted(split(runs, ["elements", "fault_seed"]), key=lambda g: g.runs["protection"].iloc[0] != "trainsdc")
    for group in groups[:4]:
        table = recall(group.runs, events[events["phase"] == "forward"], ["module"], keep=["elements"])
        if len(table):
            table = pd.concat(table[table["elements"] == elements] for elements in by_density(table["elements"]))
            section.parts.append(Picture(group.title, plot_recall(group.title, table)))
    section.parts.append(Table("By phase", recall(runs, events, ["phase"]), folded=True))
    section.parts.append(Table("By phase and module", recall(runs, events), folded=True))
    return section


def failures(contents: StoreContents) -> Section:
    results = contents.results
    runs = results[results["status"] != "ok"]
    if runs.empty:
        return Section("Diverged and unfinished runs", "")
    runs = runs.sort_values("status", key=lambda status: status == "diverged", kind="stable")
    columns = dict.fromkeys(["run_id", "status", "model", *varying_settings(runs), "error"])
    return Section(
        "Diverged and unfinished runs",
        "A diverged run is a result, and ranks as the worst. A halted one has no D. Failed and incomplete runs are in "
        "no figure's median: repeat their command to finish them.",
        parts=[Table("Each of them", runs[list(columns)].dropna(axis=1, how="all"), folded=len(runs) > 10)],
    )


def provenance(contents: StoreContents) -> Section:
    rows = []
    for name, record in contents.records("baselines").items():
        config, environment = record.content["config"], record.content["environment"]
        train, data = config["train"], config["data"]
        rows.append(
            {
                "baseline_id": name,
                "model": config["model"]["path"] or config["model"]["name"],
                "data": data["path"] or ", ".join(data.get("mix") or [data["source"]]),
                "steps": f"{train['checkpoint_step']} + {train['steps']}",
                "batch": " x ".join(str(train[key]) for key in ("ranks", "microbatches", "batch_size", "seq_len")),
                **{key: train[key] for key in ("precision", "lr", "seed", "clean_runs")},
                **{key: record.content["envelope"][key] for key in ("e_max", "e_final")},
                **{key: environment[key] for key in ("device", "torch", "transformers", "trainsdc")},
            }
        )
    return Section(
        "Provenance",
        "The baselines. A batch is ranks x microbatches x sequences x tokens. An envelope from few runs is weak: one "
        "more clean run lands outside Efinal 13.5% of the time with 5, and 6% with 8.",
        parts=[Table("Baselines", pd.DataFrame(rows))] if rows else [],
    )


SECTIONS: dict[str, Callable[[StoreContents], Section]] = {
    section.__name__: section
    for section in (
        *(claims, screen, axes, ranking, modules, curves, propagation, scaling, ablation, detection),
        *(leaderboard, recovery, failures, provenance),
    )
}
