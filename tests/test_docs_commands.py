"""Every shell command of the docs runs in bash, at the smallest size, and must exit with 0.

The shell has no programs but those of PROGRAMS, so a command that nothing here provides for fails.
Whatever is made smaller, or cannot run here, is still checked as it is written.
"""

import json
import os
import re
import shutil
import tomllib
from argparse import ArgumentParser
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
from matplotlib.figure import Figure
from packaging.requirements import Requirement
from torch.distributed.run import get_args_parser

import pages
import shell
from forks import command, exit_codes, fork_ranks
from pages import PAGES, ROOT
from support import loss_of, sample_documents, small_model, tokens
from trainsdc import Checker, inject
from trainsdc.config.compose import _Composer
from trainsdc.config.parse import parse_config
from trainsdc.probes import settings

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PLUG_IN_COMMAND = re.search(r"(?m)^trainsdc run .*", "\n".join(pages.snippets(ROOT / "docs/how-to/plugins.md")))[0]
# What cannot run here as it is written: a pattern, what runs in its place, and why.
# A pattern spells out all that it takes away, so that a misspelling is left for the real program to refuse.
STAND_INS = [
    (r"^(hf auth login|wandb sync)$", ":", "other projects' commands, which need an account"),
    (f"^{re.escape(PLUG_IN_COMMAND)}$", ":", "test_plugins.py installs the plug-in, and runs this line"),
    (r'^eval "\$\((.*)\)"$', r"\1", "eval hides a failure of the command inside it"),
    (r"^trainsdc run .*hydra/launcher=.*", r"\g<0> --dry-run", "test_slurm.py submits to a real Slurm"),
    (r"\btrainsdc run .*experiment=paper_.*", r"\g<0> --dry-run", "the paper's size"),
    (r"model\.path=HuggingFaceTB/SmolLM2-135M(?!\S)", "model.path=deep-model", "a large model from the hub"),
    (r"(experiment=k_series) train\.device=cuda$", r"\1 model.path=my-model model.revision=null", "the hub, and a GPU"),
    (r"experiment=modules_smollm2$", r"\g<0> model.path=deep-model train.seq_len=256 --dry-run", "the hub"),
    (r"^scripts/reproduce( --all| --draw| --power)?$", r"\g<0> --help", "test_shipped.py tests their parts"),
    (r"^trainsdc (results|report) docs/results/reproduction\b", r"trainsdc \1 results", "test_shipped.py reads them"),
    (r"experiment=map_smollm2\b", r"\g<0> model.path=my-model", "a large model from the hub"),
    (r"experiment=confirm_pythia\b", r"\g<0> model.path=my-model 'fault.steps=[0]'", "a large model from the hub"),
    (r"^python scripts/contrast\.py STORE optimizers$", r"\g<0> --help", "test_contrast.py runs it"),
    (r"--device cuda(:\d+)?(?!\S)", "--device cpu", "no GPU"),
    (r"--soak \d+[mh](?!\S)", "--soak 1s", "hours"),
    (r"(protection=(\w+,)*)(mine|ceiling)\b", r"\1zclip", "the reader's own plug-in"),
    (
        r"^(?!.*protection=).*experiment=leaderboard\b",
        r"\g<0> protection=none,abft",
        "a cut grid leaves settings unused",
    ),
    (r"experiment=leaderboard_wide$", r"\g<0> protection=sdcguard --dry-run", "a real width"),
    (r"harmful_faults\.py leaderboard_wide\b", r"\g<0> --help", "a real width"),
    (r"^(?!.*fault\.phase=).*experiment=vulnerability\b", r"\g<0> fault.phase=forward,backward", "two sites to rank"),
    (r"fetch_stack_edu\.py --megabytes \d+$", r"\g<0> --help", "test_stack_edu.py runs it with no network"),
    (r"benchmarks/calls\.py (grid|qwen3_0_6b)\b", r"\g<0> --help", "test_tuned.py runs its counting on a small model"),
    (r"^scripts/gpu-check( --pack 3\.12| sweep --out figures| checker)?$", ":", "test_gpu_check.py runs it"),
    (r"^\.venv/bin/mkdocs build --strict$", ":", "test_docs.py builds the site"),
    (r"^scripts/stand-in (?=pytest|trainsdc)", "", "test_gpu_check.py runs it"),
    (r"trainsdc run train\.device=cuda(?= train\.precision=bf16$)", "trainsdc run", "no GPU"),
    (r"^(python|torchrun --nproc-per-node 2) examples/.*", ":", "test_examples.py runs these very lines"),
    (r"(?s)\Asrun python train\.py\n.*scontrol requeue .*", ":", "test_slurm.py submits these very lines"),
    (r"^scripts/benchmark checker\.(speed|clean|recall|defects)\b", "scripts/benchmark --help", "test_benchmarks.py"),
    (r"^scripts/benchmark( .*)?$", r"\g<0> --quick", "minutes"),
    (r"\Atrainsdc (list|plan|plot|merge|false-alarms|screen|incidents)\Z", r"\g<0> --help", "a name in a sentence"),
    (r"\A(srun --wait|scripts/slurm/local|pip install --no-deps)\Z", ":", "a name in a sentence"),
]
# In a copy of each script, what makes it small or harmless. It reads its arguments as the real one does.
EDITS = {
    "scripts/benchmarks/harmful_faults.py": {
        "default=20, help": "default=2, help",
        'default=2, help="fu': 'default=0, help="fu',
    },
    "scripts/benchmarks/large_store.py": {"RUNS = 10_000": "RUNS = 4"},
    "scripts/benchmarks/plan.py": {"1_000_000, 50_000": "1_000, 50"},
    "scripts/benchmarks/probe_false_alarms.py": {"range(int(seeds))": "range(int(seeds))[:1]"},
    "scripts/benchmarks/overhead.py": {
        "SIZES[size].split()": "SIZES['tiny'].split()",
        "args.rounds or ROUNDS[size]": "2",
        'default=[*USUAL, "trainsdc"]': "default=['nonfinite']",
    },
    "scripts/tune_rivals.py": {"SEEDS = range(4)": "SEEDS = range(1)"},
    "scripts/slurm/local": {'\n"$1"\n': "\n"},  # So that it starts no daemon. test_slurm.py runs the real one.
}
SMALLEST = {
    "train.checkpoint_step": "1",
    "train.steps": "2",
    "train.total_steps": "null",
    "train.warmup_steps": "1",
    "train.lead_in": "0",
    "train.clean_runs": "2",
    "train.batch_size": "1",
    "train.seq_len": "16",
    "train.eval_sequences": "1",
    "train.precision": "fp32",
    "data.max_tokens": "2000",
    "workers": "1",
}
CALIBRATION = {f"protection.residual_guard.{key}": "2" for key in ("window", "calibration_steps", "validation_steps")}
# Where a command needs more. `learned` has no features to be fitted on until it has watched 16 steps.
SIZES = {
    "select-k": {"train.lead_in": "null"},
    "false-alarms": CALIBRATION | {"protection.residual_guard.calibration_steps": "4", "train.lead_in": "null"},
    "harmful_faults.py": {"train.precision": "bf16"},
    "tune_rivals.py": {"train.checkpoint_step": "17", "train.lead_in": "17", "model.config.num_hidden_layers": "1"},
}
STORES = ("results", "results-from-a", "results-from-b", "STORE", "scratch/paper")
SNIPPETS = pages.distinct_snippets()


@contextmanager
def at_size(size):
    """Lays `size` over every run, and cuts a sweep to runs that try each value on its command line, seeds aside."""
    points = _Composer.points

    def fewer(composer, given):
        kept, tried = [], set()
        for point in points(composer, given):
            values = {(key, point[key]) for key in given}
            if not kept or not values <= tried:
                parse_config(composer.values(point))  # As written, since `size` would cover a wrong value.
            if not kept or any(key != "fault.seed" for key, _ in values - tried):
                kept.append(point | size | ({"fault.onset": "0"} if size and "fault.onset" in given else {}))
            tried |= values
        return kept

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_Composer, "points", fewer)
        yield


def trainsdc(name, *arguments):
    if name == "probe" and "--compare" not in arguments:
        arguments = ("--runs=8", "--types=fp32", *arguments)
    size = {} if "--dry-run" in arguments else SMALLEST | SIZES.get(name, {})
    if name == "screen":
        size |= {"screen.faults": "2"}
    overridden = {word.partition("=")[0] for word in arguments} & {*size, "fault.onset"}
    # Only a dry run tells whether these values fit one another and the model.
    if name == "run" and size and overridden and (code := trainsdc(name, *arguments, "--dry-run")):
        return code
    with at_size(size):
        return command(name, *arguments)


def python(script, *arguments):
    with nullcontext() if "--quick" in arguments else at_size(SMALLEST | SIZES.get(Path(script).name, {})):
        return shell.python(script, *arguments)


def torchrun(*arguments):
    launch = get_args_parser().parse_args(arguments)
    assert launch.module and launch.training_script == "trainsdc"
    codes = exit_codes(fork_ranks(int(launch.nproc_per_node), trainsdc, *launch.training_script_args))
    return int(set(codes) != {0})


def python3(*arguments):
    if arguments[:2] != ("-m", "venv"):
        return python(*arguments)
    [folder] = arguments[2:]
    Path(folder, "bin").mkdir(parents=True, exist_ok=True)
    Path(folder, "bin/activate").touch()
    return 0


def parser_of(*switches, **flags):
    """For a program that cannot run here. To document another of its flags, look it up in its manual and add it."""
    parser = ArgumentParser(allow_abbrev=False)
    for switch in switches:
        parser.add_argument(switch, action="store_true")
    for name, kind in flags.items():
        parser.add_argument(f"{'--' if name[1:] else '-'}{name.replace('_', '-')}", type=kind)
    return parser


def pip(*arguments):
    """Installs nothing: test_packaging.py and test_plugins.py do. A target is this project, or one that it names."""
    parser = parser_of("-e", "--no-deps", c=lambda name: (ROOT / name).read_text())
    parser.add_argument("command", choices=["install"])
    parser.add_argument("targets", nargs="+")
    extras = PROJECT["project"]["optional-dependencies"]
    known = {
        Requirement(line).name for lines in (PROJECT["project"]["dependencies"], *extras.values()) for line in lines
    }
    wanted = [Requirement(re.sub(r"^\.", "trainsdc", word)) for word in parser.parse_intermixed_args(arguments).targets]
    return int(not all(one.extras <= set(extras) if one.name == "trainsdc" else one.name in known for one in wanted))


def run_tests(*arguments):
    """Runs none, since this is one of them. The markers and the files must exist."""
    parser = parser_of("-q", "-x", m=str, k=str, n=str)
    parser.add_argument("paths", nargs="*")
    given = parser.parse_intermixed_args(arguments)
    markers = {line.partition(":")[0] for line in PROJECT["tool"]["pytest"]["ini_options"]["markers"]}
    marked = set((given.m or "").split()) <= {*markers, "not", "and", "or"}
    return int(not (marked and all((ROOT / path.partition("::")[0]).exists() for path in given.paths)))


def submitted(arguments):
    """The command that follows Slurm's flags. test_slurm.py and test_fleet.py run under a real Slurm."""
    parser = parser_of("--exclusive", nodes=int, ntasks=int, gpus_per_node=int, wait=int, nodelist=str)
    parser.add_argument("command", nargs="...")
    return parser.parse_args(arguments).command


def srun(*arguments):
    program, *arguments = submitted(arguments)
    return PROGRAMS[program](*arguments) if program in PROGRAMS else 127


def sbatch(*arguments):
    """Leaves what scripts/slurm/probe would on two nodes."""
    script, *arguments = submitted(arguments)
    if script != "scripts/slurm/probe":
        return 1
    if code := trainsdc("probe", *arguments, "-o", "probe-JOBID/a.json"):
        return code
    result = json.loads(Path("probe-JOBID/a.json").read_text())
    Path("probe-JOBID/b.json").write_text(json.dumps(result | {"host": "b"}))
    return 0


PROGRAMS = {program.__name__: program for program in (trainsdc, python, python3, torchrun, pip, srun, sbatch)}
PROGRAMS["pytest"] = run_tests


def furnish(home):
    """With the scripts, an environment, and every file that a command names."""
    for folder in ("scripts", "examples", ".ci", "docs/results/leaderboard_operators"):
        shutil.copytree(ROOT / folder, home / folder)
    for script, edits in EDITS.items():
        text = (home / script).read_text()
        for old, new in edits.items():
            assert text.count(old) == 1, f"{script} should hold {old!r} once. Bring EDITS up to date."
            text = text.replace(old, new)
        (home / script).write_text(text)
    for script in ("scripts/install", ".ci/run"):
        (home / script).write_text('#!/bin/sh\n[ "${1:---no-extras}" = --no-extras ]\n')
    shell.install(home / "scripts/test", "pytest")
    python3("-m", "venv", home / ".venv")
    for name in PROGRAMS:
        shell.install(home / ".venv/bin" / name, name)
    for name in ("bash", "cp", "dirname", "mkdir", "realpath", "rm"):
        (home / ".venv/bin" / name).symlink_to(shutil.which(name))
    for folder in ("conf/tuned", "harness/protections/rivals/learned", "probe-JOBID"):
        (home / folder).mkdir(parents=True)

    written = {name.removeprefix("~/"): text for page in PAGES for name, text in pages.files(page).items()}
    written["faults.csv"] = pages.blocks(ROOT / "docs/how-to/failure-logs.md", "csv")[0]
    written["notes.txt"] = "\n\n".join(sample_documents())
    for name, text in written.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (model := small_model()).save_pretrained(home / "my-model")
    checker = Checker(model, log=home / "sdc.jsonl", evidence=home / "sdc-evidence")
    with inject(model, op="matmul"), checker.step():
        loss_of(model, tokens()).backward()
    small_model(num_hidden_layers=30).save_pretrained(home / "deep-model")  # As deep as SmolLM2-135M.
    assert trainsdc("run", "-m", "protection=none,qk_recompute", f"store={home / 'first'}") == 0
    for store in STORES:
        shutil.copytree(home / "first", home / store, copy_function=os.link)


def one_to_a_line(snippet):
    """The shell would go on after a failure to the left of &&."""
    return snippet.replace(" && ", "\n")


@pytest.fixture
def run_snippet(built_once, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    # Figures are built, and saved blank: painting is most of a report's time, and test_report.py does it.
    monkeypatch.setattr(Figure, "savefig", staticmethod(Figure((1, 1)).savefig))
    tiny = replace(settings.SMALL, multiplies=((32, 64, 48),), cpu_memory_cap=settings.MIB)
    for size in ("SMALL", "QUICK", "FULL"):
        monkeypatch.setattr(settings, size, tiny)
    home = shutil.copytree(built_once("docs", furnish), tmp_path / "home", symlinks=True)

    def run(snippet):
        snippet = one_to_a_line(snippet)
        for pattern, stand_in, _ in STAND_INS:
            snippet = re.sub(pattern, stand_in, snippet, flags=re.MULTILINE)
        return shell.run(snippet, PROGRAMS, home, PATH=f"{home}/.venv/bin", HOME=str(home), SCRATCH=f"{home}/scratch")

    yield run
    shutil.rmtree(home)


@pytest.mark.parametrize(
    "snippet",
    [pytest.param(snippet, marks=[pytest.mark.slow] * ("scripts/benchmark" in snippet)) for snippet in SNIPPETS],
    ids=lambda snippet: f"{SNIPPETS[snippet].name} {snippet[:70]}",
)
def test_the_command_runs(run_snippet, snippet):
    assert run_snippet(snippet) == 0


@pytest.mark.parametrize("pattern", [pattern for pattern, _, _ in STAND_INS])
def test_the_stand_in_is_needed(pattern):
    assert any(re.search(pattern, one_to_a_line(snippet), re.MULTILINE) for snippet in SNIPPETS)


def test_a_wrong_command_would_fail(run_snippet):
    wrong = [
        "unknown-program",
        "scripts/missing && trainsdc --help\ntrainsdc --help",
        "scripts/benchmark plan",
        "scripts/test -m slwo",
        'eval "$(scripts/slurm/local strat /tmp/slurm)"',
        "python scripts/benchmarks/overhead.py tiny --ruonds 30",
        "python3 -m venv env && source evn/bin/activate",
        "pip isntall .",
        "pip install '.[dve]'",
        "pytest tests/missing.py",
        "srun --ntask 6 trainsdc --help",
        "sbatch --nodes=64 scripts/slurm/prboe",
        "trainsdc results --veiw summary",
        "trainsdc probe --device cudaa",
        "trainsdc probe --soak 2x",
        "trainsdc run -m fault.module=q_proj,no_proj,v_proj",
        "trainsdc run -m fault.seed=0,one",
        "trainsdc trace train.precision=bf61",
        "trainsdc run fault.lasting=permanent fault.onset=4000",
        "trainsdc run -m experiment=leaderboard protection=mien",
        "trainsdc run -m fault=gain fault.fcator=1e9",
        "trainsdc run model=pretrained model.path=HuggingFaceTB/SmolLM2-153M --dry-run",
        "trainsdc run model=pretrained model.path=HuggingFaceTB/SmolLM2-135M fault.layer=30 --dry-run",
    ]
    assert [snippet for snippet in wrong if run_snippet(snippet) == 0] == []
