"""The commands with train.device=cuda. Faults and protections come from the registries, so new ones join."""

import shutil
import signal

import pytest

from forks import all_numbers
from support import PROTECTIONS_HERE
from trainsdc.analysis import load_events, load_incidents, load_steps
from trainsdc.checkpoint import stopping
from trainsdc.checkpoint.run_state import RunState
from trainsdc.cli import exits
from trainsdc.injectors.faults import FAULTS
from trainsdc.injectors.faults.outages import Outage
from trainsdc.injectors.modules.sites import OF_PARAMETERS

pytestmark = pytest.mark.gpu

ON_GPU = [
    "train.device=cuda",
    "train.precision=bf16",
    "workers=1",
    "model.config.num_hidden_layers=1",
    "model.config.attention_dropout=0.1",
    "train.ranks=3",
    "train.clean_runs=2",
    "train.keep_weights=true",
    "fault.layer=0",
]
NO_DROPOUT = "model.config.attention_dropout=0"  # Each kind of device draws it in its own way.
OUTAGES = [name for name, fault in FAULTS.all().items() if issubclass(fault, Outage)]
CORRUPTIONS = [name for name in FAULTS.names() if name not in (*OUTAGES, "drop")]


@pytest.fixture
def on_gpu(trained_once, run, store):
    shutil.copytree(trained_once("gpu", *ON_GPU, "fault=none"), store, ignore=shutil.ignore_patterns("runs"))
    return lambda *settings: run(*ON_GPU, *settings)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16_emulated", "fp16"])
def test_in_a_sweep_no_fault_gives_zero_and_a_fault_does_not(on_gpu, precision):
    harm = ["fault.bit_pool=mantissa", "fault.elements=50%", "fault.rate=0.4"]
    none, struck = on_gpu("-m", f"train.precision={precision}", "fault=none,bitflip", *harm).rows
    assert none["d_max"] == none["weight_l2"] == 0 < struck["d_max"] and none["top1"] == 100


def test_the_losses_are_the_cpu_s(on_gpu, store):
    rows = [on_gpu("train.precision=fp32", NO_DROPOUT, "fault=none", f"train.device={d}").row for d in ("cpu", "cuda")]
    cpu, gpu = (load_steps(store, [row["run_id"]])["loss"].tolist() for row in rows)
    assert gpu == pytest.approx(cpu, rel=1e-3) and rows[1]["ppl"] == pytest.approx(rows[0]["ppl"], rel=1e-2)


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_a_fault_strikes_both_phases(on_gpu, store, fault):
    rows = on_gpu("-m", f"fault={fault}", "fault.module=v_proj", "fault.phase=forward,backward", "fault.rate=1").rows
    assert [row["events"] > 0 and row["weight_l2"] > 0 for row in rows] == [True, True]
    assert set(load_events(store)["dtype"]) == {"bfloat16"}


def test_the_control_drops_its_updates(on_gpu):
    row = on_gpu("fault=drop").row
    assert row["lost_updates"] == row["events"] > 0 and row["status"] == "ok"


@pytest.mark.parametrize("target", OF_PARAMETERS)
def test_a_fault_strikes_a_parameter_s_tensors(on_gpu, target):
    row = on_gpu(f"fault.module={target}", "fault.parameter=q_proj", "fault.bit_pool=mantissa", "fault.steps=[2]").row
    assert row["events"] == 1 and row["weight_l2"] > 0


@pytest.mark.parametrize("model", ["tiny_qwen3", "tiny_qwen3_moe", "tiny_gpt2", "tiny_pythia", "tiny_nanochat"])
def test_a_family_is_repaired_with_fused_attention_and_checkpointed_activations(run, model):
    settings = [setting for setting in ON_GPU if "dropout" not in setting]
    settings += ["model.attention=fused", "train.activation_checkpointing=true", "train.checkpoint_step=1"]
    fault = ["fault.module=q_proj", "fault.elements=10%", "fault.steps=[1]", "protection=qk_recompute"]
    row = run(f"model={model}", *settings, "train.steps=3", *fault).row
    assert (row["detected"], row["weight_l2"]) == (1, 0)


def test_a_stopped_run_with_every_protection_resumes_to_the_same_bits(on_gpu, store, tmp_path, monkeypatch):
    settings = [f"protection=[{','.join(PROTECTIONS_HERE)}]", "train.lead_in=0", "fault.rate=0.5"]
    calm = shutil.copytree(store, tmp_path / "calm")
    assert on_gpu(*settings, f"store={calm}").row["detected"] > 0
    end_step = RunState.end_step

    def stopping_once(run_state, last=False):
        if run_state.rows["events"] and len(run_state.steps) == 5:
            stopping.request()
        end_step(run_state, last)

    monkeypatch.setattr(RunState, "end_step", stopping_once)
    assert on_gpu(*settings).code == exits.STOPPED
    assert "resumes after 5 steps" in on_gpu(*settings).err and all_numbers(store) == all_numbers(calm)


@pytest.mark.parametrize("fault", ["noise", *OUTAGES])
def test_a_bad_device_is_evicted_and_the_run_ends_with_the_clean_weights(on_gpu, store, monkeypatch, fault):
    lasting = ["fault.module=down_proj", "fault.lasting=permanent", "fault.device=2", "fault.onset=3", "train.steps=12"]
    recovery = ["recovery=evict", "recovery.cross_check=0.5", "recovery.ram_every=2", "recovery.disk_every=3"]
    monkeypatch.setattr(FAULTS["hang"], "happen", with_the_time_nearly_up(FAULTS["hang"].happen))
    row = on_gpu(f"fault={fault}", *lasting, *recovery).row
    assert (row["evictions"], row["weight_l2"]) == (1, 0) and set(load_incidents(store)["device"]) == {2}


def with_the_time_nearly_up(happen):
    """A short timeout would also bite a healthy pass on a busy machine."""

    def hang(fault):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        happen(fault)

    return hang


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_trace_is_the_cpu_s(cli, small, store, phase):
    settings = [*small, *ON_GPU, NO_DROPOUT, "train.precision=fp32", f"store={store}", f"fault.phase={phase}"]
    fault = ["fault.module=v_proj", "fault.elements=10%", "fault.bits=1", "fault.bit_pool=sign"]
    traces = [cli("trace", "--format=json", *settings, *fault, f"train.device={d}").rows for d in ("cpu", "cuda")]
    cpu, gpu = ([row["r"] for row in rows] for rows in traces)
    assert gpu == pytest.approx(cpu, rel=0.02, abs=1e-5) and max(gpu) > 0.1
