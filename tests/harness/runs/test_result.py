"""A run's metrics, against plain PyTorch and cases worked by hand."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import parameters_to_vector

from support import small_model
from trainsdc.analysis import load_events, load_results, load_steps
from trainsdc.analysis.stats.metrics import lost_updates
from trainsdc.analysis.store.records import WEIGHTS
from trainsdc.analysis.tables.recall import recall
from trainsdc.checkpoint.files import LOGITS, PREDICTIONS
from trainsdc.checkpoint.run_state import RunState
from trainsdc.config.schema import TrainConfig
from trainsdc.data.batches import Batches
from trainsdc.runs.faulted.result import _against_twin, _counts
from trainsdc.training import evaluation
from trainsdc.training.trainer import Trainer


def plain_kl(twin_logits, logits):
    theirs, ours = (torch.distributions.Categorical(logits=one.double()) for one in (twin_logits, logits))
    return torch.distributions.kl_divergence(theirs, ours).mean().item()


@torch.no_grad()
def test_the_held_out_metrics_are_plain_pytorchs(tmp_path, monkeypatch):
    config = TrainConfig(precision="fp32", seq_len=8, batch_size=2, eval_sequences=5)  # The last batch is short.
    batches = Batches(*np.random.default_rng(0).integers(256, size=(2, 400)), config)
    held_out = torch.cat(list(batches.evaluation()))
    twin = small_model(attention_dropout=0.5).eval()
    model = copy.deepcopy(twin)
    model.lm_head.weight[:128] *= 1.5
    ours, theirs = (one(input_ids=held_out, labels=held_out) for one in (model, twin))
    predicted, expected = (output.logits[:, :-1].argmax(-1).flatten() for output in (ours, theirs))
    weights, twin_weights = (parameters_to_vector(one.parameters()).double() for one in (model, twin))
    save_file({"tokens": expected}, tmp_path / PREDICTIONS)
    save_file(twin.state_dict(), tmp_path / WEIGHTS)
    record = SimpleNamespace(file=tmp_path.joinpath, files=[], content={"ppl": 100.0})

    found = _against_twin(Trainer(model.train(), batches, config), record, diverged=False)
    assert 0 < found["top1"] < 100
    assert found == pytest.approx(
        {
            "ppl": ours.loss.exp().item(),
            "delta_ppl": ours.loss.exp().item() - 100,
            "kl": plain_kl(theirs.logits[:, :-1], ours.logits[:, :-1]),
            "top1": 100 * (predicted == expected).sum().item() / 40,
            "weight_l2": 100 * ((weights - twin_weights).norm() / twin_weights.norm()).item(),
        },
        rel=1e-5,
    )
    assert torch.equal(parameters_to_vector(model.parameters()).double(), weights) and model.training
    monkeypatch.setattr(evaluation, "PASS_LOGITS", 2 * 8 * 256)
    save_file({"logits": evaluation.logits_to_keep(Trainer(twin, batches, config), 40)}, tmp_path / LOGITS)
    record.files.append(LOGITS)
    with_kept = _against_twin(Trainer(model, batches, config), record, diverged=False)
    assert with_kept == pytest.approx(found, rel=1e-5)
    in_bf16 = _against_twin(Trainer(model, batches, replace(config, precision="bf16")), record, diverged=False)
    assert in_bf16["kl"] == with_kept["kl"] and in_bf16["ppl"] != found["ppl"]
    assert _against_twin(Trainer(model, batches, config), record, diverged=True)["kl"] == float("inf")


@pytest.mark.parametrize(("skipped", "saturated"), [({0, 1, 2}, True), ({0, 1}, False), ({0, 4, 5}, False)])
def test_a_run_is_saturated_if_over_half_of_its_faulty_steps_were_skipped(skipped, saturated):
    steps = [{"grad_norm": 1.0, "faulty": step < 4, "skipped": step in skipped} for step in range(6)]
    assert lost_updates(steps, steps, clip=1)["saturated"] == saturated


def test_false_alarms_are_counted_by_the_step():
    alarms = [{"step": step, "false_alarm": step < 3} for step in (1, 1, 1, 2, 3)]
    assert _counts([], [], alarms)["false_alarms"] == 2


def test_a_fault_that_changes_no_value_is_masked(filled, run):
    """The first row of the attention weights is 0 after its first column."""
    row = run("fault=zero", "fault.module=attn_weights", "fault.indices=[1]").row
    assert (row["events"], row["masked"], row["weight_l2"]) == (1, 1, 0)


def test_a_run_with_its_twins_bits_has_its_faults_masked_unless_they_were_caught(filled, run):
    """The second logit of the first row is hidden by the causal mask."""
    fault = ["fault=zero", "fault.module=attn_logits"]
    hidden, missed = run("-m", *fault, "fault.indices=[1]", "protection=none,nonfinite").rows
    seen = run(*fault, "fault.elements=100%").row
    caught = run(*fault, "fault.elements=100%", "protection=duplicate").row
    found = [
        (row["events"], row["masked"], row["detected"], row["weight_l2"] == 0) for row in (hidden, missed, seen, caught)
    ]
    assert found == [(1, 1, 0, True), (1, 1, 0, True), (1, 0, 0, False), (1, 0, 1, True)]
    [event] = load_events(filled, [hidden["run_id"]]).to_dict("records")
    assert (event["elements"], event["masked"], event["masked_later"]) == (1, True, True)
    table = recall(load_results(filled), load_events(filled)).set_index("protection")
    assert table["recall"].to_dict() == {"nonfinite": 0, "duplicate": 100} and not table["masked"].any()


def test_doing_each_pass_twice_halves_the_useful_work_and_goodput_is_from_the_twins_time(filled, run, monkeypatch):
    monkeypatch.setattr(RunState, "seconds", 100.0)
    row = run("fault.lasting=permanent", "fault.bit_pool=mantissa", "protection=duplicate").row
    twin = load_steps(filled, [row["run_id"]]).query("replica == 0")
    assert (row["useful_work"], row["goodput"]) == pytest.approx((0.5, twin["seconds"].sum() / 100))
