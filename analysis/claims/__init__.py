"""A verdict on each of the paper's ten claims for each model, from whatever a store holds."""

from collections.abc import Iterator
from functools import lru_cache

import pandas as pd

from trainsdc.analysis.claims import characterization, protection, scaling
from trainsdc.analysis.claims.evidence import Evidence, gather
from trainsdc.analysis.claims.verdicts import NOT_RUN, Finding
from trainsdc.analysis.store.contents import StoreContents, StorePath

POOLS = ("no_top_exponent", "any")
BY_CONSTRUCTION = 8  # It checks the code, and counts in no tally of findings.
_WITHOUT_FAULTS = 7  # It is the same for both bit pools.
_SEEDS = "'train.seed=range(1,11)' 'fault.seed=${train.seed}0,${train.seed}1'"
_COLUMNS = ("ours", "verdict", "pairs", "note", "seeds", "kl", "controls")

# The claim, the paper's figure where it gives one, the test, and the experiment that feeds it.
CLAIMS = (
    (
        "Forward Q/K faults leave a larger Dfinal than V, attention-output, MLP and block faults",
        "larger",
        characterization.lasting_damage,
        "run -m experiment=characterization",
    ),
    (
        "Forward V, norm, MLP and block faults give a larger Dmax than Q/K faults",
        "larger",
        characterization.peak_damage,
        "run -m experiment=characterization",
    ),
    (
        "Dfinal varies less across modules backward than forward",
        "less",
        characterization.backward_is_even,
        "run -m experiment=characterization",
    ),
    (
        "Q/K faults are attenuated by the next write-back; V and MLP faults are still visible there",
        "attenuated",
        characterization.attenuation,
        "trace -m experiment=propagation",
    ),
    (
        "Claim 1 survives a lower rate, another layer and a 1% budget",
        "in all three",
        characterization.variants,
        "run -m experiment=variants",
    ),
    (
        "risk(k) ranks the measured Dfinal over nine k",
        "Spearman 0.650 and 0.867",
        scaling.risk_ranks_damage,
        "run -m experiment=k_sweep",
    ),
    (
        "A selected k stays admissible over long stretches of training",
        "k = 15 for 52% of Pythia-1B's steps",
        scaling.k_is_stable,
        "run -m experiment=k_stability",
    ),
    (
        "A check of the code: Q/K recomputation catches every forward fault that changes the Q or K entering attention",
        "100%",
        protection.qk_catches_all,
        "run -m experiment=ablation",
    ),
    (
        "The residual guard's recall rises with density, at almost no false alarms",
        "with Q/K, 43 to 86% and 41 to 78%; 0.06% false",
        protection.recall_rises,
        "run -m experiment=ablation",
    ),
    (
        "Scaling is the best single part against sparse faults; only all three hold against dense ones",
        "sparse 48x and 18x; dense 143x and 166x",
        protection.parts_complement,
        "run -m experiment=ablation",
    ),
)


def findings_of(evidence: Evidence) -> Iterator[tuple[int, str | None, str, Finding]]:
    """Each claim's number, with its finding for each model and bit pool. Models are never pooled."""
    models: list[str | None] = [*evidence.models] or [None]
    parts = {(model, pool): evidence.of(model, pool) for model in models for pool in POOLS}
    for number, (_, _, test, _) in enumerate(CLAIMS, 1):
        yield from ((number, model, pool, test(part)) for (model, pool), part in parts.items())


@lru_cache(maxsize=1)  # A report has both their table and their figures.
def findings_in(contents: StoreContents) -> list[tuple[int, str | None, str, Finding]]:
    return list(findings_of(gather(contents)))


def claims_of(contents: StoreContents) -> pd.DataFrame:
    rows = []
    for number, model, pool, finding in findings_in(contents):
        claim, paper, _, command = CLAIMS[number - 1]
        row = {"number": number, "claim": claim, "model": model, "bit_pool": pool, "paper": paper}
        rows.append(row | {name: getattr(finding, name) for name in _COLUMNS} | {"command": f"{command} {_SEEDS}"})
    return pd.DataFrame(rows)


def with_verdicts(claims: pd.DataFrame) -> pd.DataFrame:
    """The claim without faults stands under the pools that the model's other claims use, or else under the first."""
    tested = claims[claims["verdict"] != NOT_RUN]
    faulted = tested[tested["number"] != _WITHOUT_FAULTS]
    pools = faulted.groupby("model")["bit_pool"].agg(set)
    return tested.loc[[row.bit_pool in pools.get(row.model, POOLS[:1]) for row in tested.itertuples()]]


def check_claims(store: StorePath = "results") -> pd.DataFrame:
    """For each claim, model and bit pool: the paper's figure, this store's with its interval, and a verdict."""
    return claims_of(StoreContents(store))
