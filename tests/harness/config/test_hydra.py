"""Hydra's own flags, keys and interpolation."""

import logging

import pytest
import yaml

from trainsdc.config.compose import compose_runs
from trainsdc.config.hydra_keys import check_settings
from trainsdc.errors import ConfigError


@pytest.fixture
def from_file(tmp_path):
    def compose(text, *arguments, multirun=True):
        (tmp_path / "mine.yaml").write_text(text)
        return compose_runs(arguments, multirun, tmp_path, "mine")

    return compose


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("hydra.sweep.dir=out", "hydra.sweep.dir=out is not supported. The store takes"),
        ("hydra.run.dir=out", "store=FOLDER"),
        ("hydra.job.chdir=true", "hydra.job.chdir=true"),
        ("hydra.verbose=true", "hydra.verbose=true"),
        ("hydra.mode=BOTH", "RUN or MULTIRUN"),
        ("+hydra.job.env_set.A=1", "hydra.job.env_set.A=1"),
        ("hydra.sweeper.max_batch_size=2", "workers="),
        ("hydra.searchpath=[a]", "--config-dir"),
        ("hydra.runtime.cwd=a", "hydra.runtime.cwd=a"),
        ("hydra.tpyo=1", "hydra.tpyo=1"),
        ("hydra.job.env_copy=3", "hydra.job.env_copy=3"),
        ("hydra.job=1", "holds settings"),
        ("hydra/sweeper=optuna", "basic sweeper"),
        ("hydra.job.name=a,b", "cannot be swept"),
        ("hydra/launcher=joblib", "only for `trainsdc run`"),
        ("model@other=tiny_qwen3", "model@other=tiny_qwen3 is not supported"),
        ("fault.seed=range(0,1,0)", "a step other than 0"),
        ("fault.rate=range(0.1,1,0.0)", "a step other than 0"),
        ("fault.rate=range(0,nan)", "is not a range"),
        ("fault.seed=shuffle(range(1000000000000))", "more than 20,000"),
        ("fault.seed=${hydra:job.num}", "fault.seed has no value"),
        ("logger.group=${hydra:nothing}", "logger.group has no value"),
    ],
)
def test_what_cannot_work_is_refused_by_name(argument, message):
    with pytest.raises(ConfigError) as caught:
        compose_runs([argument], multirun=True)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hydra: {sweep: {dir: out}}", "hydra.sweep.dir=out"),
        ("hydra: {sweeper: {_target_: my.Sweeper}}", "hydra.sweeper._target_=my.Sweeper"),
        ("hydra: {callbacks: {log: {_target_: my.Log}}}", "hydra.callbacks.log"),
        ("hydra: {job: {env_copy: [NOT_SET_ANYWHERE]}}", "env_copy names 'NOT_SET_ANYWHERE'"),
        ("sweep: [{hydra.launcher.nodes: '1,2'}]", "cannot be swept"),
        ("sweep: [{train.seed: '1,2', fault.seed: 'range(${train.seed})'}]", "cannot follow train.seed"),
        ("hydra: {sweeper: {params: {experiment: demo}}}", "a sweep of its own"),
    ],
)
def test_a_file_is_held_to_the_same_rule(from_file, text, message):
    with pytest.raises(ConfigError) as caught:
        from_file(text)
    assert message in str(caught.value)


def test_every_other_key_of_hydras_is_refused():
    stock = {"runtime": {"choices": {}}, "job": {"env_copy": []}, "help": {"footer": "a"}, "new": {"key": 1}}
    check_settings(stock, stock)
    with pytest.raises(ConfigError, match=r"hydra\.new\.key=2"):
        check_settings(stock | {"new": {"key": 2}}, stock)


def test_settings_that_ask_for_what_is_done_anyway_are_accepted(from_file):
    text = """
    defaults: [{override /hydra/job_logging: disabled}, {override /hydra/hydra_logging: none}]
    hydra:
      mode: MULTIRUN
      output_subdir: null
      run: {dir: .}
      job: {chdir: false, env_copy: [PATH]}
    """
    assert len(from_file(text, "fault.seed=0,1", "hydra/sweeper=basic", "hydra.verbose=false", multirun=False)) == 2


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("", ["train.seed=3,4", "fault.seed=${train.seed}"]),
        ("", ["train.seed=${recovery.ram_keep},4", "fault.seed=${train.seed}"]),
        ("sweep: [{train.seed: '${oc.env:SEEDS}', fault.seed: '${train.seed}'}]", []),
        ("hydra: {sweeper: {params: {fault.seed: '${train.seed}'}}}", ["train.seed=3,4"]),
        ("hydra: {sweeper: {params: {train.seed: '3,4', fault.seed: '\\${train.seed}'}}}", []),
        ("{train: {ranks: 5}, fault: {seed: '${train.seed}'}, sweep: [{train.seed: 'range(3,${train.ranks})'}]}", []),
    ],
)
def test_an_interpolation_follows_each_run(from_file, monkeypatch, text, arguments):
    monkeypatch.setenv("SEEDS", "3,4")
    assert [(run.train.seed, run.fault.placement.seed) for run in from_file(text, *arguments)] == [(3, 3), (4, 4)]


def test_hydras_resolvers(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMBER", "2024_01")
    first, second = compose_runs(
        [
            "store=${hydra:runtime.cwd}/${now:%f}",
            "logger.group=${hydra.job.name}-${hydra:runtime.choices.model}-${hydra:job.override_dirname}",
            "logger.entity=${oc.env:NUMBER}",
            "train.seed=${oc.env:NUMBER}",
            "train.lr=${oc.env:NOT_SET_ANYWHERE,1e-3}",
            "fault.seed=0,1",
        ],
        multirun=True,
        config_dir=tmp_path,
    )
    assert first.store == second.store and first.store.startswith(f"{tmp_path}/")
    assert (second.logger.group, second.logger.entity) == ("trainsdc-tiny_llama-fault.seed=1", "2024_01")
    assert (first.train.seed, first.train.lr) == (202401, 0.001)


def test_the_advice_on_train_works(from_file, tmp_path):
    with pytest.raises(ConfigError, match="`- /train: long`"):
        compose_runs(["train=long"])
    (tmp_path / "train").mkdir()
    for name, steps in (("long", 500), ("short", 5)):
        (tmp_path / f"train/{name}.yaml").write_text(f"steps: {steps}")
    assert [run.train.steps for run in from_file("", "train=long")] == [500]
    assert [run.train.steps for run in from_file("defaults: [{/train: long}]")] == [500]
    assert [run.train.steps for run in from_file("defaults: [{/train: long}]", "train=short")] == [5]


def test_cfg(cli):
    def shown(*arguments):
        outcome = cli("run", *arguments, "train.seed=7", "fault.seed=${train.seed}")
        assert outcome.code == 0, outcome.err
        return yaml.safe_load(outcome.out)

    job = shown("--cfg", "job")
    assert job["fault"]["seed"] == "${train.seed}" and "hydra" not in job
    assert shown("--cfg", "job", "--resolve")["fault"]["seed"] == shown("--cfg")["fault"]["seed"] == 7
    assert shown("-c", "job", "-p", "train")["seed"] == shown("--cfg=job", "--package", "train.seed") == 7
    assert len(shown("--cfg", "job", "experiment=demo")["sweep"]) == 3
    assert list(shown("--cfg", "hydra")) == ["hydra"]
    assert shown("--cfg", "all", "--resolve", "store=mine")["hydra"]["sweep"]["dir"] == "mine"
    assert shown("--cfg", "job", "store=${oc.env:NOT_SET_ANYWHERE}")["store"] == "${oc.env:NOT_SET_ANYWHERE}"


def test_info(cli):
    handlers = list(logging.getLogger().handlers)
    outcome = cli("run", "--info", "model=tiny_qwen3", "train.steps=77")
    assert outcome.code == 0 and all(text in outcome.out for text in ("Plugins", "model/tiny_qwen3", "steps: 77"))
    assert logging.getLogger().handlers == handlers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--resolve", "--resolve needs --cfg"),
        ("-p train", "--package needs --cfg"),
        ("--cfg job -p trian", "Did you mean train?"),
        ("--cfg job trian.steps=1", "Did you mean train?"),
        ("--cfg jbo", "Did you mean job?"),
        ("--cfg job --info", "one of --cfg and --info"),
        ("--run -m", "one of --run and --multirun"),
        ("-cp conf", "Use --config-dir"),
        *((flag, f"does not take {flag}") for flag in ("--hydra-help", "-sc", "--experimental-rerun")),
    ],
)
def test_a_flag_that_cannot_work_is_refused(cli, arguments, message):
    outcome = cli("run", *arguments.split())
    assert outcome.code == 2 and message in outcome.err and not outcome.out
