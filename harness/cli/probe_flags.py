"""The flags of `trainsdc probe` and `trainsdc replay`. --help imports this file, so it stays light."""

import re
from collections.abc import Callable

from trainsdc.analysis.fleet.quantities import YEAR, count, duration, format_duration, within
from trainsdc.cli.flags import Parser, add_format, add_output, path, typed, unknown
from trainsdc.probes.settings import GIB, MIB, PROBES, TYPES, Settings

FEWEST_RUNS, MOST_RUNS = 8, 1_000_000  # The self-test needs six runs after the first.
REPLAYS = 20
_DEVICES = "cpu, cpu:N (one core), cuda (every GPU) or cuda:N; default: cuda, or else cpu"

PROBE_EXAMPLES = """examples:
  trainsdc probe                                   a quick screen of every GPU, or else the CPU
  trainsdc probe compute patterns --device cuda:3 --types bf16 --full
  trainsdc probe --soak 2h -o node17.json --ocp node17.jsonl
  trainsdc probe --compare probe-results/          name the node that differs from its peers

exit codes: 0 a pass, 1 a fault, 2 could not test
"""


def add_probe_flags(parser: Parser) -> None:
    add = parser.add_argument
    runs, seed = within(count, FEWEST_RUNS, MOST_RUNS), within(count, 0, 2**32)
    soak = within(duration, 1, YEAR, format_duration)
    types = f"{', '.join(TYPES)}; default: all that the device has"
    add("probes", nargs="*", type=typed(_among(PROBES)), metavar="PROBE", help=f"{', '.join(PROBES)}; default: all")
    add("--device", type=typed(_devices), default=(), metavar="DEVICE,...", help=_DEVICES)
    add("--each-core", action="store_true", help="pin to each CPU core in turn, at small sizes unless --full")
    add("--types", type=typed(_among(TYPES)), default=(), metavar="TYPE,...", help=types)
    add("--full", action="store_true", help="run the full sizes")
    add("--runs", type=typed(runs), metavar="N", help=f"of each case; default: {Settings.runs}")
    add("--seed", type=typed(seed), metavar="N", help=f"of inputs and planted faults; default: {Settings.seed}")
    add("--soak", type=typed(soak), metavar="TIME", help="repeat for this long: 90s, 2h")
    add("--memory", type=typed(_bytes), metavar="SIZE", help="how much the memory probe fills, such as 512M or 40G")
    add(
        "--evidence", nargs="+", type=path, metavar="FILE", help="also repeat these operations of a Checker's incidents"
    )
    add("--compare", nargs="+", type=path, metavar="PATH", help="probe nothing: summarize result files or folders")
    add("--ocp", type=path, metavar="FILE", help="also write the Open Compute Project's JSON Lines")
    add_output(parser, "also write the result as JSON, which --compare reads")
    add_format(parser)


def add_replay_flags(parser: Parser) -> None:
    add, runs = parser.add_argument, within(count, FEWEST_RUNS, MOST_RUNS)
    add("files", type=path, nargs="+", metavar="FILE", help="from the folder of Checker(evidence=...)")
    add("--device", type=typed(_devices), default=(), metavar="DEVICE,...", help=_DEVICES)
    add("--runs", type=typed(runs), default=REPLAYS, metavar="N", help=f"how often to run it; default: {REPLAYS}")
    add_format(parser)


def _words(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word.strip() for word in text.lower().split(",")))


def _among(choices: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    def read(text: str) -> tuple[str, ...]:
        words = _words(text)
        for word in words:
            if word not in choices:
                raise ValueError(f"{f'has {word!r}, which ' * (len(words) > 1)}is {unknown(word, choices)}")
        return words

    return read


def _devices(text: str) -> tuple[str, ...]:
    if not all(re.fullmatch(r"(cpu|cuda)(:(0|[1-9][0-9]{0,4}))?", word) for word in _words(text)):
        raise ValueError(
            "is not a device of this machine. Give cpu, cpu:N, cuda or cuda:N, such as cuda:0,cuda:1. To probe "
            "another host, run the command there"
        )
    return _words(text)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([mg])i?b?", text.lower())
    if not match or (size := float(match[1]) * {"m": MIB, "g": GIB}[match[2]]) < MIB:
        raise ValueError("is not a size. Give at least 1M, with a unit: 512M or 40G")
    return int(size)
