"""Each claim's test on simulated runs: where it is true, where it is reversed, and where a verdict would be unsound."""

from dataclasses import replace

import numpy as np
import pandas as pd
import power
import pytest

from trainsdc.analysis.claims import BY_CONSTRUCTION, CLAIMS, POOLS, findings_of, with_verdicts
from trainsdc.analysis.claims.characterization import QK
from trainsdc.analysis.claims.contrasts import compare
from trainsdc.analysis.claims.evidence import gather
from trainsdc.analysis.claims.protection import guard_trials
from trainsdc.analysis.claims.verdicts import RATIO, Scale, judge
from trainsdc.analysis.store.contents import StoreContents
from trainsdc.analysis.store.schema import K_COLUMN

TESTS = {number: test for number, (_, _, test, _) in enumerate(CLAIMS, 1)}


def world(effect, **settings):
    return power.world(effect, np.random.default_rng(0), **settings)


@pytest.fixture(scope="module")
def true():
    return world(100)


@pytest.fixture(scope="module")
def reverse():
    return world(0.01)


@pytest.mark.parametrize("number", power.FINDINGS)
def test_a_claim_holds_where_it_is_true_and_not_where_it_is_reversed(number, true, reverse):
    assert (TESTS[number](true).verdict, TESTS[number](reverse).verdict) == ("holds", "does not hold")


def test_a_model_gets_no_verdict_from_another(true, reverse):
    both = power.together(world(100, model="other"), reverse)
    found = {(number, model): one.verdict for number, model, pool, one in findings_of(both) if pool == power.POOL}
    assert {found[number, "other"] for number in power.FINDINGS} == {"holds"}
    assert {found[number, power.TESTED] for number in power.FINDINGS} == {"does not hold"}


@pytest.mark.parametrize(
    ("used", "shown"), [(POOLS[:1], POOLS[:1]), (POOLS[1:], POOLS[1:]), (POOLS, POOLS), ((), POOLS[:1])]
)
def test_the_claim_without_faults_is_not_shown_under_a_bit_pool_that_no_run_used(used, shown):
    rows = [(1, "a", pool, "holds" if pool in used else "not run") for pool in POOLS]
    rows += [(7, "a", pool, "holds") for pool in POOLS]
    found = with_verdicts(pd.DataFrame(rows, columns=["number", "model", "bit_pool", "verdict"]))
    assert found[["number", "bit_pool"]].to_numpy().tolist() == [[1, p] for p in used] + [[7, p] for p in shown]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["Tenfold in the other model only", "Twofold"])
def test_the_saved_error_rates_are_those_of_the_tests(scenario):
    worlds, saved = 40, pd.read_csv(power.SAVED, index_col="claim")[scenario]
    for number, share in power.holds(scenario, worlds).items():
        deviation = np.sqrt(max(5, saved[number]) * max(5, 100 - saved[number]) / worlds)
        assert abs(share - saved[number]) <= 3 * deviation, number


def test_many_fault_seeds_do_not_stand_in_for_training_seeds(true):
    few = world(100, seeds=5)
    assert {TESTS[number](few).verdict for number in power.FINDINGS} == {"inconclusive"}
    finding = TESTS[1](replace(true, runs=true.runs.assign(train_seed=0, checkpoint_id="one")))
    assert (finding.verdict, finding.seeds, finding.pairs) == ("inconclusive", 1, 20)


def test_a_second_baseline_of_a_training_seed_counts_for_nothing(true, reverse):
    again = reverse.runs.assign(checkpoint_id="later", run_id="later")
    assert TESTS[1](replace(true, runs=pd.concat([true.runs, again], ignore_index=True))) == TESTS[1](true)


def test_two_sides_at_the_ceiling_give_no_verdict_but_one_does(true):
    finding = TESTS[1](replace(true, runs=true.runs.assign(spoiled=True)))
    assert finding.verdict == "inconclusive" and "at the ceiling" in finding.note
    finding = TESTS[1](replace(true, runs=true.runs.assign(spoiled=true.runs["module"].isin(QK))))
    assert finding.verdict == "holds" and "40 of 40 Q/K runs saturated" in finding.note


def test_backward_faults_that_are_alike_because_all_lost_their_update_give_no_verdict(true):
    assert (
        TESTS[3](replace(true, runs=true.runs.assign(spoiled=true.runs["phase"] == "backward"))).verdict
        == "inconclusive"
    )


def test_claim_4_does_not_divide_by_the_size_of_the_fault(reverse):
    """A huge Q/K fault that the softmax shrinks is still the larger one at the write-back here."""
    own = reverse.traces.assign(at_module=reverse.traces["module"], r=np.where(reverse.traces["gain"], 1e32, 0.5))
    assert (
        TESTS[4](replace(reverse, traces=pd.concat([own, reverse.traces], ignore_index=True))).verdict
        == "does not hold"
    )


def test_a_diverged_run_ranks_worst(true):
    runs = true.runs.copy()
    runs.loc[runs["module"].isin(["v_proj", "o_proj", "up_proj", "down_proj", "block_output"]), "size"] = np.inf
    assert TESTS[1](replace(true, runs=runs)).note == "reversed"


def test_the_side_with_more_runs_does_not_win_by_diverging_more_often():
    rng, runs = (
        np.random.default_rng(0),
        world(1, seeds=200).runs.query("elements == 3125 and layer == 20 and rate == 0.5"),
    )
    runs = runs.assign(size=runs["size"].mask(rng.random(len(runs)) < 0.1, np.inf))
    estimate = compare(runs, "size", ["v_proj", "o_proj", "up_proj", "down_proj", "block_output"], QK).estimate
    assert estimate.low < 1.1 and 0.9 < estimate.value < 1.25


def test_a_contrast_is_the_ratio_of_geometric_means_of_means():
    sizes = {"q_proj": (1, 3), "k_proj": (8, 8), "v_proj": (0.5, 1.5)}
    rows = [(module, seed, size) for module, both in sizes.items() for seed, size in enumerate(both)]
    unpaired = ("q_proj", 2, 1e6)
    runs = pd.DataFrame([*rows, unpaired], columns=["module", "fault_seed", "size"])
    found = compare(runs.assign(train_seed=0, spoiled=False, kl=runs["size"] ** 2), "size", QK, ["v_proj"])
    assert (found.ours, found.kl) == ("4x", "14x")


@pytest.mark.parametrize(
    ("values", "verdict", "note"),
    [
        ([1.1, 1.2, 1.3, 1.4, 1.5, 1.6], "holds", ""),
        ([1.0, 2, 3, 4, 5, 6], "inconclusive", "about 7 training seeds, or 14 runs, would decide it"),
        ([0.9, 1, 1.1, 1.2, 1.5, 1.9], "does not hold", "2x or more is ruled out"),
        ([0.25, 0.5, 1, 1, 2, 4], "inconclusive", "about 18 training seeds, or 36 runs, would decide it"),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.9], "does not hold", "reversed"),
        ([9, 9, 9, 9, 9], "inconclusive", "needs 6 training seeds"),
    ],
)
def test_a_verdict_needs_the_whole_interval(values, verdict, note):
    """The interval of six values is their range."""
    used = pd.DataFrame({"train_seed": list(range(len(values))) * 2, "fault_seed": 0})
    finding = judge(pd.Series(values), RATIO, "{}", used)
    assert (finding.verdict, finding.note) == (verdict, note)


def test_an_estimate_at_a_claims_only_limit_names_no_number_of_runs():
    used = pd.DataFrame({"train_seed": range(6), "fault_seed": 0})
    finding = judge(pd.Series([10, 20, 25, 25, 30, 40]), Scale(25, 25), "{}", used)
    assert finding.verdict == "inconclusive" and "at the limit" in finding.note


def test_the_controls_of_the_same_baselines_stand_beside_a_verdict(true):
    each = true.runs.drop_duplicates("train_seed")
    elsewhere = each.assign(row="dropped updates", size=9.0, baseline_id="another")
    controls = [each.assign(row="one-bit control", size=0.001), each.assign(row="dropped updates", size=0.5), elsewhere]
    finding = TESTS[1](replace(true, controls=pd.concat(controls)))
    assert finding.controls == "one-bit control 0.001; dropped updates 0.5"


@pytest.mark.parametrize(
    ("alarms", "verdict"),
    [([0] * 10, "holds"), ([3] * 10, "does not hold"), ([30] + [0] * 9, "inconclusive"), ([1, 0] * 5, "inconclusive")],
)
def test_claim_9_needs_almost_no_false_alarms(true, alarms, verdict):
    """The same 30 alarms say less if they are all one training seed's."""
    assert TESTS[9](replace(true, trials=true.trials.assign(false_alarms=alarms))).verdict == verdict


def test_claim_9_is_open_without_a_trial(true):
    assert TESTS[9](replace(true, trials=pd.DataFrame())).verdict == "inconclusive"


def test_claim_9_takes_each_training_seeds_longest_trial_of_the_ablations_own_guard(true):
    alpha, others = "protection.residual_guard.alpha", "protection.zclip.threshold"
    columns = ["train_seed", "steps", alpha, others, K_COLUMN]
    rows = [
        (0, 400, "auto"),
        (0, 100, "auto"),
        (0, 900, 9.0),
        (1, 500, "auto", None, "auto"),
        (1, 900, "auto", 2, None),
    ]
    trials = pd.DataFrame([dict(zip(columns, row, strict=False)) for row in rows])
    assert guard_trials(trials, true.runs[:1].assign(**{alpha: "auto"}))["steps"].tolist() == [400, 500]


def test_other_settings_in_the_store_do_not_enter_a_claim(true, reverse):
    others = reverse.runs[reverse.runs["module"].isin(["q_proj", "v_proj"])].assign(bits=1)
    assert TESTS[1](replace(true, runs=pd.concat([true.runs, others], ignore_index=True))) == TESTS[1](true)


def test_a_run_at_another_k_leaves_the_ablation_as_it_was(true):
    runs = true.runs.copy()
    runs.loc[runs["protection"] == "trainsdc", K_COLUMN] = 7
    extra = runs[runs["protection"] == "trainsdc"][:1].assign(**{K_COLUMN: 15, "run_id": "extra"})
    assert TESTS[10](replace(true, runs=pd.concat([runs, extra], ignore_index=True))) == TESTS[10](true)


@pytest.mark.parametrize(("masked", "expected"), [(False, "does not hold"), (True, "holds")])
def test_one_miss_fails_the_check_of_qk_unless_the_fault_was_masked(true, masked, expected):
    miss = true.events.query("protection == 'qk_recompute' and phase == 'forward'")[:1]
    events = pd.concat([true.events, miss.assign(detected=False, masked=masked)], ignore_index=True)
    assert TESTS[BY_CONSTRUCTION](replace(true, events=events)).verdict == expected


def test_claim_10_must_beat_every_rival(true):
    runs = true.runs.copy()
    runs.loc[runs["protection"] == "residual_guard", "size"] = 1e-6
    finding = TESTS[10](replace(true, runs=runs))
    assert finding.verdict == "does not hold" and "against residual_guard" in finding.ours


def test_a_loss_that_ends_below_its_twins_is_damage_too(filled):
    contents = StoreContents(filled)
    contents.results["d_final"] = -0.5
    assert gather(contents).runs["size"].tolist() == [0.5]
