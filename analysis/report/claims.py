"""The report's figures of the paper's claims, the only ones that put several training seeds together."""

from typing import Any

from trainsdc.analysis.claims import CLAIMS, findings_in
from trainsdc.analysis.plots.claims import plot_runs
from trainsdc.analysis.report.parts import MAX_FIGURES, Picture, Section
from trainsdc.analysis.store.contents import StoreContents

_METRICS = {2: ["d_max"], 4: ["r"]}


def claim_pictures(contents: StoreContents) -> dict[int, Picture]:
    panels: dict[int, dict[str, Any]] = {}
    drawn = [entry for entry in findings_in(contents) if entry[-1].seeds > 1 and entry[-1].shown is not None]
    pools = {pool for _, _, pool, _ in drawn}
    for number, model, pool, finding in drawn:
        title = f"{model}{f', bit_pool={pool}' * (len(pools) > 1)}: {finding.verdict}"
        panels.setdefault(number, {})[title] = finding.shown
    return {
        number: Picture(
            f"Claim {number}: {CLAIMS[number - 1][0]}",
            plot_runs(dict(list(runs.items())[:MAX_FIGURES]), _METRICS.get(number, ["size", "kl"])),
        )
        for number, runs in panels.items()
    }


def claims(contents: StoreContents) -> Section:
    intro = "The runs behind each verdict, from all of its training seeds. The shaded rows are the controls."
    return Section("The claims' runs", intro, parts=list(claim_pictures(contents).values()))
