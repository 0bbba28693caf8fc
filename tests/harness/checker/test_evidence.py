import json
from dataclasses import asdict

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trainsdc
from devices import ATTENTION, Device, aten, by_a_share_of_its_row, once, stuck_column
from support import one_pass, small_model
from trainsdc.checker.call import Call
from trainsdc.checker.evidence import loading, saving
from trainsdc.checker.evidence.reference import has_reference, references, worst_error
from trainsdc.injectors.operators.catalog import kind_of, name_of

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}


@pytest.fixture
def file(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(16, 24, bias=False)
    checker = trainsdc.Checker(model, evidence=tmp_path)
    with Device(stuck_column), checker.step():
        model(torch.randn(4, 16))
    return checker.incidents[0].evidence


def rewrite(file, change):
    with safe_open(file, "pt") as opened:
        content, tensors = json.loads(opened.metadata()[saving.KEY]), load_file(file)
    change(content, tensors)
    save_file({name: x.clone() for name, x in tensors.items()}, file, {saving.KEY: json.dumps(content)})


def test_the_exit_code_is_the_devices_own(cli, file):
    healthy = cli("replay", file)
    assert healthy.code == 0 and "The result in the file is wrong" in healthy.out and "PASS" in healthy.out
    with Device(stuck_column):
        broken = cli("replay", file, "--device", "cpu")
    assert broken.code == 1 and "20 of 20 runs are outside the bound" in broken.out and ", 5]" in broken.out
    with once(7, lambda result, *_: result.view(torch.int32)[0, 0].bitwise_xor_(1)):
        assert cli("replay", file).code == 1


def test_a_folder_of_evidence_is_replayed_whole_and_a_damaged_file_hides_no_fault(cli, file, tmp_path):
    (other := tmp_path / "other").write_bytes(file.read_bytes())
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-9])
    both = cli("replay", file, other, "--format=json")
    assert both.code == 0 and [row["case"] for row in json.loads(both.out)] == [file.name, "other"]
    assert cli("replay", cut, file).code == 2
    with Device(stuck_column):
        assert cli("replay", cut, file).code == 1


def test_the_recorded_result_decides_nothing(cli, file):
    rewrite(file, lambda _, tensors: tensors.update({"2": tensors["0"] @ tensors["1"]}))
    outcome = cli("replay", file)
    assert outcome.code == 0 and "is within the bound" in outcome.out
    with Device(stuck_column):
        assert cli("replay", file).code == 1


@pytest.mark.parametrize(
    "operator",
    [*ATTENTION, aten._grouped_mm, aten.silu, aten._log_softmax, aten.embedding_dense_backward, aten.addcdiv_],
    ids=str,
)
def test_each_kind_of_incident_replays(cli, tmp_path, operator):
    model = small_model("mixtral", "sdpa", num_hidden_layers=1, **EXPERTS)
    checker, spoil = trainsdc.Checker(model, evidence=tmp_path, sample=1), by_a_share_of_its_row(3)
    with once(0, spoil, operators=[operator]), checker.step():
        one_pass(model)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.AdamW(model.parameters()).step()
    [incident] = checker.incidents
    healthy = cli("replay", incident.evidence, "--runs=8")
    assert healthy.code == 0 and "file is wrong" in healthy.out, healthy
    with Device(spoil, operators=[operator]):
        assert cli("replay", incident.evidence, "--runs=8").code == 1


class Judge(TorchDispatchMode):
    """Keeps each operator's worst error."""

    def __init__(self):
        super().__init__()
        self.worst = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = Call(func, args, kwargs or {})
        if kind_of(func) and has_reference(call):
            errors = map(worst_error, call.results, references(call))
            self.worst[name_of(func)] = max(self.worst.get(name_of(func), 0), *errors)
        return call.returned


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_healthy_device_keeps_within_every_bound(dtype):
    torch.manual_seed(0)
    vision = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.GroupNorm(2, 4)).to(dtype)
    models = [small_model(*how, num_hidden_layers=1).to(dtype) for how in (("llama", "sdpa"), ("gpt2", "eager"))]
    with Judge() as judge:
        vision(torch.randn(3, 2, 9, 9).to(dtype)).square().mean().backward()
        torch.optim.AdamW(vision.parameters(), foreach=True).step()
        for model in models:
            one_pass(model)
    assert len(judge.worst) > 30 and 0 < max(judge.worst.values()) < 1, judge.worst


def test_a_gpus_attention_replays_on_a_cpu(cli, file):
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    right = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    def as_on_a_gpu(content, tensors):
        tensors.clear()
        args = saving._described([query, key, value, None, True, 0.0, True], tensors)
        results = saving._described([right, torch.zeros(1, 2, 32)], tensors)
        content["call"] |= {"operator": "aten::_scaled_dot_product_efficient_attention", "args": args}
        content["call"]["results"] = results

    rewrite(file, as_on_a_gpu)
    outcome = cli("replay", file, "--device", "cpu")
    assert outcome.code == 0 and "is within the bound" in outcome.out


def test_probe_adds_the_case_to_its_suite(cli, file):
    def only_for_these_operands(result, left, *_):
        if left.shape == (4, 16):
            stuck_column(result)

    command = ["probe", "kernels", "--types=fp16", "--each-core", "--device=cpu", "--runs=8", "--format=json"]
    for device, code in ((Device(lambda *_: None), 0), (Device(only_for_these_operands), 1)):
        with device:
            outcome = cli(*command, "--evidence", file)
        row = json.loads(outcome.out)["rows"][0]
        assert (outcome.code, row["case"], row["self_test"]) == (code, file.name, "injection-self-test-pass")
    assert cli(*command, "--evidence", file.parent / "none").code == 2


def call_with(**parts):
    return lambda content, _: content["call"].update(parts)


def outer_product(_, tensors):
    tensors.update({"0": torch.ones(10**5, 1), "1": torch.ones(1, 10**5)})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *(
            (call_with(operator=name), "Only PyTorch's own arithmetic")
            for name in ("aten::from_file", "aten::_print", "aten::empty", "aten::__class__", "c10d::allreduce_")
        ),
        (call_with(args=[1]), "does not describe an operation"),
        (call_with(kwargs={"dtype": {"constant": "load"}}), "load is not a type"),
        (call_with(results=[]), "does not describe an operation"),
        (lambda content, _: content["call"]["args"][0].update(strides=[10**12, 1]), "strides that reach over"),
        (lambda content, _: content["call"]["args"][0].update(strides=[-1, 1]), "a stride is not a count"),
        (lambda content, _: content["switches"].update(fp32_precision=7), "does not describe an operation"),
        (lambda content, _: content.update(format=2), "Upgrade"),
        (lambda _, tensors: tensors.pop("1"), "does not describe an operation"),
        (lambda _, tensors: tensors["0"].fill_(torch.nan), "No reference"),
        (outer_product, "over the limit"),
    ],
)
def test_a_wrong_description_is_refused(cli, file, change, words):
    rewrite(file, change)
    outcome = cli("replay", file)
    assert (outcome.code, outcome.out) == (2, "") and words in outcome.err


def test_a_damaged_or_foreign_file_is_refused(cli, file, tmp_path, monkeypatch):
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-9])
    (empty := tmp_path / "empty").touch()
    save_file({"weight": torch.ones(2)}, weights := tmp_path / "weights")
    torch.save({"weight": torch.ones(2)}, pickle := tmp_path / "pickle")
    cases = {cut: "damaged", empty: "damaged", pickle: "not a safetensors", weights: "not trainsdc's", tmp_path: "file"}
    for path, words in cases.items():
        outcome = cli("replay", path)
        assert outcome.code == 2 and words in outcome.err and str(path) in outcome.err
    assert cli("replay", file, "--device", "cuda:99").code == 2
    monkeypatch.setattr(loading, "MOST_BYTES", 0)
    monkeypatch.setattr(loading, "MOST_HEADER", 99)
    assert "over the limit" in cli("replay", file).err


def test_evidence_keeps_to_its_limits(tmp_path, monkeypatch, caplog):
    model = nn.Linear(8, 8, bias=False)
    monkeypatch.setattr(saving, "MOST_BYTES", 4000)
    checker = trainsdc.Checker(model, evidence=tmp_path)
    for rows in [99, *[2] * 10]:
        with Device(stuck_column), checker.step():
            model(torch.ones(rows, 8))
    assert [bool(asdict(one)["evidence"]) for one in checker.incidents] == [False, *[True] * 8, False, False]
    assert len(list(tmp_path.iterdir())) == 8 and "would pass the limit" in caplog.text
