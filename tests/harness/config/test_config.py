import pytest
import yaml

from trainsdc.config.compose import compose_runs
from trainsdc.config.groups import options
from trainsdc.errors import ConfigError

BAD = [
    (["fault.module=qproj"], ["fault.module=qproj", "Did you mean q_proj?", "block_output"]),
    (["fault.module=q_norm"], ["fault.module=q_norm", "llama family", "k_rope"]),
    (["fault.module=attn_weights", "model.attention=fused"], ["fault.module=attn_weights", "model.attention=eager"]),
    (["fault.layer=2"], ["fault.layer=2", "0 to 1"]),
    (["fault.layer=last"], ["fault.layer=last", "random"]),
    (["fault.rank=4"], ["fault.rank=4", "0 to 3"]),
    (["fault.microbatch=1"], ["fault.microbatch=1", "0 to 0"]),
    (["fault.phase=both"], ["fault.phase=both", "forward, backward"]),
    (["fault.module=weights", "fault.phase=both"], ["fault.phase=both", "stored"]),
    (["fault.module=rank_gradient", "fault.microbatch=0"], ["fault.microbatch=0", "Leave it out"]),
    (["recovery.spares=1"], ["recovery.spares", "Add recovery="]),
    (["data.tokenizer_revision=main"], ["needs data.tokenizer="]),
    (["data=paper_mix", "data.path=null", "data.column=body"], ["data.mix.NAME.column"]),
    (["fault.bits=17"], ["fault.bits=17", "1 to 16"]),
    (["fault.bits=0"], ["fault.bits=0", "1 to 16"]),
    (["fault.bit_pool=sign"], ["fault.bits=4", "bit_pool=sign has 1"]),
    (["fault.bit_pool=[20]", "fault.bits=1", "fault.module=random"], ["fault.bit_pool=[20]", "0 to 15"]),
    (["fault.elements=1e5"], ["fault.elements=100000", "1 to 2048"]),
    (["-m", "fault.elements=100,000"], ["100,000", "fault.elements=100000"]),
    (["fault.indices=[1,2]", "fault.elements=1%"], ["fault.elements=1%", "indices=[1, 2]"]),
    (["data.path=2024_01"], ["data.path=2024_01 matches no file"]),
    (["fault.rate=0"], ["fault.rate=0", "(0, 1]"]),
    (["fault.rate=1.5"], ["fault.rate=1.5", "(0, 1]"]),
    (["fault.steps=[7]"], ["fault.steps=[7]", "0 to 6"]),
    (["fault.modul=q_proj"], ["fault.modul=q_proj", "Did you mean fault.module?"]),
    (["+fault.rat=0.5"], ["fault.rat=0.5", "Did you mean fault.rate?"]),
    (["+trian.steps=5"], ["trian.steps=5", "Did you mean train?"]),
    (["fault=none", "+fault.typo=1"], ["fault.typo=1"]),
    (["+model.config.hiden_size=8"], ["model.config.hiden_size=8", "model.config.hidden_size?"]),
    (["model.config.rope_parameters.rope_thta=5"], ["rope_thta=5", "rope_parameters.rope_theta?"]),
    (["model.config.num_key_value_heads=3"], ["model.config"]),
    (["model=tiny_lama"], ["model=tiny_lama", "Did you mean tiny_llama?"]),
    (["model=pretrained"], ["model.path="]),
    (["model=pretrained", "model.path=./nowhere"], ["model.path=./nowhere"]),
    (["model.config.vocab_size=100"], ["data.tokenizer=bytes", "256", "100"]),
    (["train.precision=fp4"], ["train.precision=fp4", "bf16_emulated"]),
    (["train.steps=1"], ["train.steps=1", "at least 2"]),
    (["train.steps=ten"], ["train.steps=ten", "whole number"]),
    (["train.lr=nan"], ["train.lr=nan"]),
    (["train.seq_len=5000"], ["train.seq_len=5000", "2048"]),
    (["train.seq_len=2000"], ["too small"]),
    (["train.seed=${nope}"], ["train.seed", "nope"]),
    (["data.path=missing.txt"], ["data.path=missing.txt", "matches no file"]),
    (["data=sotu"], ["needs data=files"]),
    (["fault.seed=0,1"], ["Add -m"]),
    (["-m", "fault.seed=range(1000000000)"], ["more than 20,000 runs"]),
    (["-m", "fault.rate=interval(0,1)"], ["not a list of values"]),
    (["fault.steps=[1,"], ["Hydra's syntax"]),
    (["q_proj"], ["KEY=VALUE"]),
]


@pytest.mark.parametrize(("arguments", "phrases"), BAD, ids=[" ".join(arguments) for arguments, _ in BAD])
def test_bad_input_is_named_before_any_training(run, store, arguments, phrases):
    outcome = run(*arguments)
    assert outcome.code == 2 and not outcome.out
    assert all(phrase in outcome.err for phrase in phrases), outcome.err
    assert not list(store.glob("checkpoints/*")) and not list(store.glob("runs/*"))


@pytest.mark.parametrize(("content", "phrase"), [("", "is empty"), ("\n \n", "is empty"), ("one line", "one document")])
def test_a_corpus_with_too_little_in_it(run, tmp_path, content, phrase):
    (tmp_path / "a.txt").write_text(content)
    outcome = run(f"data.path={tmp_path / 'a.txt'}")
    assert outcome.code == 2 and phrase in outcome.err


def test_a_corpus_is_not_held_out_behind_a_short_first_file(run, tmp_path):
    (tmp_path / "about.txt").write_text("About this corpus. " * 50)
    (tmp_path / "corpus.txt").write_text("Some text.\n\n" * 2000)
    outcome = run(f"data.path={tmp_path}")
    assert outcome.code == 2 and "96% of its tokens held out" in outcome.err


@pytest.mark.parametrize(
    "settings",
    [
        ["fault.module=logits", "fault.layer=0,1"],
        ["fault.bit_pool=[0,1],[1,0]", "fault.bits=1"],
        ["fault.steps=[1,2],[2,1]"],
        ["model=tiny_gpt2", "fault.module=weights", "fault.parameter=lm_head", "fault.phase=forward,stored"],
    ],
)
def test_two_spellings_are_one_run(run, settings):
    assert len(run("-m", *settings, "--dry-run").rows) == 1


def test_a_store_that_cannot_be_written(run, tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        outcome = run(f"store={path}")
        assert outcome.code == 2 and f"store={path} cannot be written" in outcome.err
    assert (tmp_path / "file").read_text() == "mine"


def test_all_of_a_sweeps_problems_are_listed_and_none_of_it_runs(run, store):
    outcome = run("-m", "fault.module=q_proj,q_norm,nope", "fault.rate=0.5,2")
    assert outcome.code == 2 and not store.exists()
    assert all(phrase in outcome.err for phrase in ("3 problems", "q_norm", "nope", "rate=2"))


def test_hydras_sweep_syntax():
    sweep = ["model=glob(tiny_*)", "fault.rate=range(0.1,0.35,0.1)", "fault.steps=null,[1,2]"]
    configs = compose_runs(sweep, multirun=True)
    assert len(configs) == 6 * sum(name.startswith("tiny_") for name in options("model"))
    assert {config.fault.placement.rate for config in configs} == {0.1, 0.2, 0.3}


def test_the_command_line_overrules_an_experiments_sweep():
    configs = compose_runs(["experiment=demo", "fault.module=v_proj", "fault.seed=3,4"], multirun=True)
    modules = [config.fault.placement.module for config in configs]
    assert modules == ["v_proj"] * 6 + ["summed_gradient"] * 2  # The control that drops updates has no module to set.


def test_a_users_own_configs(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "# @package _global_\nhydra:\n  sweeper:\n    params:\n      fault.layer: 0,2\n"
    )
    (tmp_path / "config.yaml").write_bytes(
        "defaults:\r\n  - override /model: tiny_qwen3\r\nfault:\r\n  elements: 1e3\r\n".encode("utf-8-sig")
    )
    configs = compose_runs(["experiment=mine"], True, tmp_path, "config")
    found = [(c.model.name, c.fault.placement.elements, c.fault.placement.layer) for c in configs]
    assert found == [("tiny_qwen3", 1000, 0), ("tiny_qwen3", 1000, 2)]
    assert compose_runs([], config_name=str(tmp_path / "config.yaml"))[0].model.name == "tiny_qwen3"

    (tmp_path / "experiment" / "demo.yaml").write_text("")
    with pytest.raises(ConfigError, match="name of a packaged config"):
        compose_runs(["experiment=demo"], True, tmp_path)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("llama3_2_1b", 1_235_814_400),
        ("qwen3_0_6b", 596_049_920),
        ("smollm2_135m", 134_515_008),
        ("nanochat_124m", 123_568_128),
    ],
)
def test_a_dry_run_of_a_preset_has_its_published_size_and_writes_nothing(cli, store, model, parameters):
    row = cli("run", "--dry-run", "--format", "json", f"store={store}", f"model={model}").row
    assert (row["parameters"], row["state"]) == (parameters, "to run") and not store.exists()


def test_cfg_prints_every_key(run):
    assert yaml.safe_load(run("--cfg", "train.lr=1e-3").out)["train"]["lr"] == 0.001


@pytest.mark.parametrize(
    ("what", "name"),
    [
        ("modules", "attn_logits"),
        ("models", "tiny_qwen3"),
        ("faults", "bitflip"),
        ("protections", "none"),
        ("experiments", "demo"),
    ],
)
def test_list(cli, what, name):
    assert any(line.startswith(f"{name} ") for line in cli("list", what).out.splitlines())
