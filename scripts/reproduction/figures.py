"""The docs' figures, from the shipped results."""

import sys
from collections.abc import Iterator

import pandas as pd
import shipped
from design import ROOT, SHIPPED
from matplotlib.figure import Figure

from trainsdc.analysis.plots import save_figure
from trainsdc.analysis.plots.ablation import plot_recall
from trainsdc.analysis.plots.claims import plot_runs
from trainsdc.analysis.plots.propagation import plot_traces
from trainsdc.analysis.plots.scaling import plot_held_k, plot_risk
from trainsdc.analysis.report.claims import claim_pictures
from trainsdc.analysis.report.parts import Picture
from trainsdc.analysis.report.sections import SECTIONS
from trainsdc.analysis.stats.intervals import share_interval
from trainsdc.analysis.tables.grouping import sorted_by_module

sys.path.append(str(ROOT / "scripts/benchmarks"))

FIGURES = ROOT / "docs/figures"
# A file's name -> the results, the report's section, and words from the picture's caption.
FROM_REPORTS = {
    "modules": ("demo", "modules", ""),
    "detection": ("detection", "recovery", "detection"),
    "leaderboard": ("leaderboard_operators", "leaderboard", "Dmax/Emax under"),
}


def figures() -> Iterator[tuple[str, Figure]]:
    from checker.curves import plot_curves

    contents = shipped.store()
    yield from ((f"claim_{number}", picture.figure) for number, picture in claim_pictures(contents).items())
    yield "claim_7", _held_k()
    yield "claim_9", _recall()
    yield "breadth", _breadth()
    yield "risk", plot_risk(list(dict(sorted(contents.profiles.values(), key=lambda named: named[0])).items()))
    traces = contents.all_traces.query("model == 'SmolLM2-135M' and fault_seed == 10")
    yield "smollm2_trace", plot_traces(pd.concat(traces[traces["module"] == name] for name in ("q_proj", "v_proj")))
    for name, (results, section, words) in FROM_REPORTS.items():
        pictures = [part for part in SECTIONS[section](shipped.store(results)).parts if isinstance(part, Picture)]
        yield name, next(picture.figure for picture in pictures if words in picture.caption)
    widths = {model: found.shown for (number, model), found in shipped.findings("width").items() if number == 1}
    yield "width", plot_runs(widths, ["kl"])
    yield "checker_recall", plot_curves(pd.read_csv(SHIPPED / "checker_recall.csv"))


def _held_k() -> Figure:
    runs = shipped.store().held_k.query("train_seed <= 2").sort_values(["model", "train_seed"])
    return plot_held_k({f"{run.model}, seed {run.train_seed}": run.k for run in runs.itertuples()})


def _recall() -> Figure:
    faults = shipped.forward_faults_under_protection()
    series = faults["model"] + ", " + faults["elements"].astype(str)
    rows = [
        {"elements": name, "module": module, **share_interval(cell.sum(), len(cell)).columns("recall")}
        for (name, module), cell in faults["detected"].groupby([series, faults["module"]])
    ]
    return plot_recall("All three protections, with 95% intervals", pd.DataFrame(rows))


def _breadth() -> Figure:
    faults = sorted_by_module(shipped.screened().query("protection == 'none' and op.isna()"))
    faults = faults.assign(row=faults["module"], series=faults["phase"], spoiled=faults["lost"])
    panels = {f"{model}, layer {layer}": rows for (model, layer), rows in faults.groupby(["model", "layer"])}
    return plot_runs(panels, ["update_error"])


def draw_all() -> None:
    for name, figure in figures():
        save_figure(figure, FIGURES / f"{name}.png")
        print(f"Saved {FIGURES / name}.png", file=sys.stderr)
