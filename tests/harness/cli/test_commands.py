"""The conventions that docs/reference/configuration.md gives for all commands."""

import csv
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pages import ROOT
from trainsdc.cli import exits
from trainsdc.cli.parsers import build_parsers

COMMANDS = {name: parser for name, parser in build_parsers()[1].items() if parser.description}
SHORT = {"-h": "--help", "-m": "--multirun", "-o": "--output", "-cd": "--config-dir", "-cn": "--config-name"}
SHORT |= {"-c": "--cfg", "-p": "--package", "-i": "--info", "-r": "--run", "-cp": "--config-path"}  # Hydra's.


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_spells_its_flags_as_the_others_do(name):
    parser = COMMANDS[name]
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    assert parser.format_help()
    for action in parser._actions:
        assert action.help and not action.help.endswith(".")
        assert (
            not isinstance(action.default, str) or action.dest == "help" or f"default: {action.default}" in action.help
        )
        assert action.nargs == 0 or action.choices or action.metavar.isupper()
    for flag, action in flags.items():
        assert SHORT[flag] in action.option_strings if flag in SHORT else re.fullmatch(r"-(-[a-z]+)+", flag)
        assert action.nargs not in ("+", "*") or action.metavar in ("PATH", "FILE")
    if name not in ("report", "archive"):
        assert (flags["--format"].choices, flags["--format"].default) == (("table", "csv", "json"), "table")
    if "store" in (arguments := [action.dest for action in parser._actions if not action.option_strings]):
        assert (parser.read([]).store, parser.read(["~/a"]).store) == (Path("results"), Path.home() / "a")
    assert ("overrides" in arguments) == ("--config-dir" in flags) == ("--config-name" in flags)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("mistake", [["--hel"], ["--format", "xml"], ["--format"]])
def test_a_mistake_is_one_error_line(cli, name, mistake):
    needed = {"merge": ["a", "--into", "b"], "list": ["models"], "incidents": ["a"], "replay": ["a"]}.get(name, [])
    outcome = cli(name, *needed, *mistake)
    assert (outcome.code, outcome.out) == (2, "") and re.fullmatch(rf"error: .*{mistake[0]}\b.*\.\n", outcome.err)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("result", "trainsdc result is unknown. Did you mean results?"),
        ("list model", "Did you mean models?"),
        ("list", "trainsdc list needs WHAT"),
        ("run --dryrun", "Did you mean --dry-run?"),
        ("run --store a", "Write store=FOLDER"),
        ("status --store a", "Write the folder alone"),
        ("plan --gpus 8 --sizes 2 4", "A list of values takes commas"),
        ("report -o=", "--output is empty"),
    ],
)
def test_a_mistake_names_its_fix(cli, words, message):
    outcome = cli(*words.split())
    assert outcome.code == 2 and outcome.err.startswith("error: ") and message in outcome.err


def test_arguments_stand_on_both_sides_of_a_flag():
    assert COMMANDS["run"].read(["a=1", "-m", "b=2", "--format", "csv", "c=3"]).overrides == ["a=1", "b=2", "c=3"]


def test_a_list_is_data_too(cli):
    rows = cli("list", "models", "--format", "json").rows
    assert rows == list(csv.DictReader(io.StringIO(cli("list", "models", "--format", "csv").out))) != []


def test_a_reader_may_leave():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "trainsdc", "plan", "--gpus", "8"], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_docs_have_every_exit_code():
    table = (ROOT / "docs/reference/configuration.md").read_text()
    codes = [code for name, code in vars(exits).items() if name.isupper()]
    assert list(map(int, re.findall(r"^\| (\d+) \|", table, re.MULTILINE))) == codes
