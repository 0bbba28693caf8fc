"""The docs' tables that follow from the shipped results. Each stands between <!-- table: NAME --> and <!-- end -->."""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import power
import shipped
from design import ROOT

from trainsdc.analysis.claims import BY_CONSTRUCTION, CLAIMS
from trainsdc.analysis.claims.characterization import QK, WRITERS
from trainsdc.analysis.claims.contrasts import FLOORS, compare
from trainsdc.analysis.claims.evidence import sweeps
from trainsdc.analysis.claims.verdicts import RATIO, estimate_of
from trainsdc.analysis.stats.intervals import format_number, median_interval, share_interval
from trainsdc.analysis.store.schema import QK_PATH

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The first pattern that fits the path of an operation's module names its place.
PLACES = {
    "Q and K projections": r"\.[qk]_proj$",
    "The fused Q, K and V projection": r"query_key_value$",
    "V and output projections": r"\.([vo]_proj|dense)$",
    "Attention itself": r"\.(self_attn|attention)$",
    "The MLP": r"\.mlp",
    "The head": r"(lm_head|embed_out)$",
    "All else": "",
}

Rows = Iterator[dict[str, object]]


def verdicts() -> Rows:
    for number, (claim, *_) in enumerate(CLAIMS, 1):
        if number != BY_CONSTRUCTION:
            found = {model: finding.verdict for (at, model), finding in shipped.findings().items() if at == number}
            yield {"": number, "Claim": claim, **found}


def runs() -> Rows:
    store = shipped.store()
    for model, finished in store.finished.groupby("model", sort=False):
        packed = finished["train.mode"] == "packed"
        yield {
            "Model": model,
            "Training seeds, claims 1 to 6": finished.loc[packed, "train_seed"].nunique(),
            "Claims 7 to 10": finished.loc[~packed, "train_seed"].nunique(),
            "Full runs": len(finished),
            "Screened faults": (shipped.screened()["model"] == model).sum(),
            "Traces": store.all_traces.loc[store.all_traces["model"] == model, "trace_id"].nunique(),
        }


def claim(number: int) -> Rows:
    for (at, model), finding in shipped.findings().items():
        if at == number:
            yield {
                "Model": model,
                "Verdict": f"**{finding.verdict}**",
                "Seeds": finding.seeds,
                "Estimate": finding.ours,
                "By `kl`": finding.kl,
                "Controls": finding.controls,
                "Note": finding.note,
            }


def error_rates() -> Rows:
    for scenario, shares in pd.read_csv(power.SAVED, index_col="claim").items():
        yield {"Claim": scenario, **{str(number): f"{share:g}" for number, share in shares.items()}}


def lost_updates() -> Rows:
    for model, evidence in shipped.evidence().items():
        forward = evidence.runs.query("protection == 'none' and phase == 'forward'")
        for runs in sweeps(forward[forward["module"].isin([*QK, *WRITERS])], ["module"]):
            first, is_qk = runs.iloc[0], runs["module"].isin(QK)
            lost = 100 * runs["lost_updates"].groupby(is_qk).sum() / runs["events"].groupby(is_qk).sum()
            yield {
                "Model": model,
                "Layer": first["layer"],
                "Elements": first["elements"],
                "Faults": first["events"],
                "Lost updates, Q/K and others": f"{lost[True]:.0f}% and {lost[False]:.0f}%",
                "`kl`, all runs": compare(runs, "size", QK, WRITERS).kl,
                **{
                    f"{name}, none lost": _qk_over_others(runs[runs["lost_updates"] == 0], metric)
                    for name, metric in (("`kl`", "kl"), ("abs(Dfinal)", "size"))
                },
            }


def _qk_over_others(runs: pd.DataFrame, metric: str) -> str:
    """Run by run, since leaving some out breaks the pairs."""
    logs = np.log(runs[metric].clip(lower=FLOORS[metric])).groupby([runs["train_seed"], runs["module"].isin(QK)]).mean()
    sides = logs.unstack().reindex(columns=[True, False]).dropna()
    return f"{estimate_of(np.exp(sides[True] - sides[False]), RATIO)}x, {len(sides)} seeds"


def operations() -> Rows:
    faults = shipped.screened().dropna(subset="op")
    places = faults["module"].map(lambda path: next(name for name, form in PLACES.items() if re.search(form, path)))
    for model, name in ((model, name) for model in shipped.evidence() for name in PLACES):
        if len(cell := faults[(faults["model"] == model) & (places == name)]):
            yield {
                "Model": model,
                "Operations in": name,
                "Faults": len(cell),
                "Lost updates, %": f"{share_interval(cell['lost'].sum(), len(cell))}",
                "Not finite": (cell["outcome"] == "nonfinite").sum(),
                "Median `update_error`": f"{median_interval(cell['update_error'])}",
            }


def misses() -> Rows:
    for (model, elements), faults in shipped.forward_faults_under_protection().groupby(["model", "elements"]):
        missed = faults.loc[~faults["detected"], "module"].value_counts().sort_index()
        most = missed.sort_values(ascending=False, kind="stable")[:4]
        yield {
            "Model": model,
            "Elements": elements,
            "Faults": len(faults),
            "Recall, %": f"{share_interval(faults['detected'].sum(), len(faults))}",
            "Misses": missed.sum(),
            "On the Q/K path": missed[missed.index.isin(QK_PATH)].sum(),
            "In `attn_logits` and `attn_weights`": missed.filter(["attn_logits", "attn_weights"]).sum(),
            "The most misses": ", ".join(f"`{module}` {count}" for module, count in most.items()),
        }


def ablation() -> Rows:
    for model, evidence in shipped.evidence().items():
        runs = evidence.runs.query("phase == 'random'")
        for elements, alike in runs.groupby("elements"):
            cells = {f"`{name}`": _median_kl(cell) for name, cell in alike.groupby("protection", sort=False)}
            yield {"Model": model, "Elements": elements, **cells}


def _median_kl(runs: pd.DataFrame) -> str:
    diverged = (runs["status"] == "diverged").sum()
    return format_number(runs["kl"].median()) + f", {diverged} diverged" * bool(diverged)


def width() -> Rows:
    found = shipped.findings("width")
    for model in (model for number, model in found if number == 1):
        lasting, peak = found[1, model], found[2, model]
        runs = lasting.shown[lasting.shown["row"].isin(QK)]
        yield {
            "Width": model.rpartition("_")[2],
            "Claim 1": f"{lasting.verdict}: {lasting.ours}",
            "By `kl`": lasting.kl,
            "Claim 2": f"{peak.verdict}: {peak.ours}",
            "Q/K updates lost": f"{100 * runs['lost_updates'].sum() / runs['events'].sum():.0f}%",
        }


TABLES: dict[str, Callable[[], Rows]] = {
    **{make.__name__: make for make in (verdicts, runs, error_rates, lost_updates, operations, misses)},
    **{make.__name__: make for make in (ablation, width)},
    **{f"claim_{number}": partial(claim, number) for number in range(1, len(CLAIMS) + 1)},
}


def markdown(name: str) -> str:
    """Without the columns that are empty."""
    table = pd.DataFrame(TABLES[name]()).fillna("").astype(str)
    table = table.loc[:, (table != "").any()]
    lines = [list(table), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def filled(text: str) -> str:
    return BLOCK.sub(lambda found: f"{found[1]}\n{markdown(found[2])}\n{found[3]}", text)


def write_all() -> None:
    for page in PAGES:
        if (text := filled(page.read_text())) != page.read_text():
            page.write_text(text)
            print(f"Saved {page}", file=sys.stderr)
