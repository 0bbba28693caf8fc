"""What a store shows, in a few sentences."""

import pandas as pd

from trainsdc.analysis.claims.verdicts import NOT_RUN
from trainsdc.analysis.intervals import short
from trainsdc.analysis.plots.modules import CONTROL, module_groups


def findings(results: pd.DataFrame, claims: pd.DataFrame) -> list[str]:
    counts = results["status"].value_counts()
    sentences = [f"{len(results)} runs: {', '.join(f'{n} {status}' for status, n in counts.items())}."] * bool(
        len(results)
    )
    placed = results[results["module"].notna() & (results["module"] != "random") & results["d_final_norm"].notna()]
    for group in module_groups(placed, most=2):
        runs = group.runs[group.runs["module"] != CONTROL]
        medians = runs["d_final_norm"].abs().groupby([runs["module"], runs["phase"]]).agg(["median", "size"])
        (module, phase), worst = medians["median"].idxmax(), medians["median"].max()
        seeds = medians.loc[(module, phase), "size"]
        saturated = runs["saturated"].sum()
        sentences.append(
            f"{group.title}: {(medians['median'] > 1).sum()} of {len(medians)} sites end outside the clean envelope. "
            f"The furthest is {module}, {phase}, at {short(worst)} times Efinal "
            f"({f'the median of {seeds} seeds' if seeds > 1 else 'one seed, which can be off tenfold'})."
            + f" Saturated, so that D measures lost updates: {saturated} of these {len(runs)} runs."
            * bool(saturated)
        )
    for pool, rows in claims.groupby("bit_pool", sort=False):
        if (rows["verdict"] != NOT_RUN).any():
            verdicts = rows.groupby("verdict", sort=False)["number"].agg(lambda numbers: ", ".join(map(str, numbers)))
            listed = "; ".join(f"{verdict}: {numbers}" for verdict, numbers in verdicts.items())
            sentences.append(f"The paper's claims with bit_pool={pool}. {listed[0].upper()}{listed[1:]}.")
    return sentences
