"""Updates that are skipped or clipped to nothing, and the control that only drops them."""

import math

import pytest

from trainsdc.analysis import load_results, load_steps
from trainsdc.analysis.stats.metrics import is_lost
from trainsdc.analysis.store.records import read_document, write_document

# The gradient gets far longer, and stays finite.
HUGE = ("fault=noise", "fault.scale=1e6", "fault.module=down_proj", "fault.phase=backward", "fault.elements=50%")


@pytest.mark.parametrize(
    ("skipped", "norm", "clean", "clip", "lost"),
    [
        (True, math.nan, 1, None, True),
        (False, 1e30, 1, None, False),
        (False, math.inf, 1, 1, True),
        (False, 10.1, 0.01, 1, True),
        (False, 9.9, 0.01, 1, False),
        (False, 150, 20, 1, False),  # The clean update is clipped too.
        (False, 250, 20, 1, True),
    ],
)
def test_which_update_is_lost(skipped, norm, clean, clip, lost):
    assert is_lost(skipped, norm, clean, clip) == lost


def test_clipping_saturates_a_run_that_skips_nothing_and_an_older_record_is_corrected(run, filled):
    row = run(*HUGE).row
    assert (row["skipped_steps"], row["lost_updates"], row["saturated"]) == (0, row["events"], True)
    path = filled / "runs" / row["run_id"] / "record.json"
    record = read_document(path)
    del record["metrics"]["lost_updates"]
    write_document(path, record | {"metrics": record["metrics"] | {"saturated": False}})
    [older] = load_results(filled, row["run_id"]).to_dict("records")
    assert (older["lost_updates"], older["saturated"]) == (row["events"], True)


def test_the_control_drops_the_updates_of_the_same_steps_and_does_nothing_else(run, filled):
    overflow = ("fault.phase=backward", "fault.bit_pool=[14]", "fault.bits=1", "fault.elements=50%", "fault.seed=3")
    dropped, skipped = run("fault=drop", "fault.seed=3").row, run(*overflow).row
    assert dropped["events"] == dropped["lost_updates"] == skipped["skipped_steps"] > 0
    steps = load_steps(filled).groupby("run_id")["loss"].agg(list)
    assert steps[dropped["run_id"]] == steps[skipped["run_id"]]
    assert dropped["weight_l2"] == skipped["weight_l2"] > 0


def test_the_control_is_one_run_whatever_fault_it_stands_beside(run, filled):
    beside = run("fault=drop", "fault.module=v_proj", "fault.bits=2", "train.on_nonfinite=propagate")
    assert beside.row["run_id"] == run("fault=drop").row["run_id"] and beside.row["status"] == "ok"
    for key in ("fault.module", "fault.bits", "train.on_nonfinite"):
        assert f"{key} has no effect" in beside.err
    assert "no effect" not in run("fault=drop", "fault.rate=0.5", "fault.seed=1", "--dry-run").err


def test_the_control_is_an_unranked_row_of_a_characterization(run, cli, filled):
    run("-m", "fault=bitflip,drop", "fault.module=q_proj,v_proj")
    rows = cli("results", filled, "--view", "ranking", "--format", "json").rows
    assert [(row["module"], row["rank"]) for row in rows][-1] == ("dropped updates", None) and len(rows) == 3
