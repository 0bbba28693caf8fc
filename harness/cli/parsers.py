"""The commands and their flags. Each one's code is in commands/, under its name."""

from trainsdc.cli.flags import Parser, add_config, add_format, add_hydra_flags, add_output, add_plot, add_store, path
from trainsdc.cli.plan_flags import PLAN_EXAMPLES, add_plan_flags
from trainsdc.cli.probe_flags import PROBE_EXAMPLES, add_probe_flags, add_replay_flags

_EXIT_CODES = """exit codes:
  0  done
  1  a run failed or is not done, or a device is faulty
  2  bad input, or a device could not be tested
"""
_RUN_EXAMPLES = """examples:
  trainsdc run fault.module=k_proj fault.elements=1% fault.bits=4
  trainsdc run -m fault.module=q_proj,v_proj fault.phase=forward,backward 'fault.seed=range(8)'
  trainsdc run model=pretrained model.path=HuggingFaceTB/SmolLM2-135M data=files data.path=notes/ --dry-run
  trainsdc run -m experiment=demo hydra/launcher=slurm hydra.launcher.partition=cpu --detach
"""
_PLOT_EXAMPLES = """examples:
  trainsdc plot results --x train.lr --y kl --by fault.module -o lr.pdf
  trainsdc plot results --x protection --where fault.elements=1%
"""
_SCREEN_EXAMPLES = """examples:
  trainsdc screen fault.module=k_proj fault.layer=random screen.faults=1000
  trainsdc screen -m fault.module=q_proj,v_proj screen.margin=0.05 screen.confirm=20
  trainsdc screen -m experiment=map --plot map.png

The table has a row for each cell, and CSV and JSON have one for each fault.
"""


def build_parsers() -> tuple[Parser, dict[str, Parser]]:
    """The program's own, and each command's by name."""
    summary = "What a silent hardware error does to an LLM training run, and what stops it."
    program = Parser(prog="trainsdc", description=summary, epilog=_EXIT_CODES)
    program.add_argument("--version", action="store_true", help="print the version")
    commands = program.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> Parser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog)

    run = command("run", "train with faults, and compare with the clean runs", _RUN_EXAMPLES)
    add_config(run, "run a sweep, on all local cores or on Slurm")
    run.add_argument("--dry-run", action="store_true", help="check the runs, and list their cost and batch scripts")
    run.add_argument("--detach", action="store_true", help="with Slurm: add a report job, and do not wait")
    add_hydra_flags(run)
    add_format(run)

    screen = command("screen", "strike one step for each fault, and measure the update's error", _SCREEN_EXAMPLES)
    add_config(screen, "screen each cell of a sweep, on all local cores or on Slurm")
    screen.add_argument("--dry-run", action="store_true", help="check the cells, and list their cost")
    screen.add_argument("--detach", action="store_true", help="with Slurm: do not wait")
    add_plot(screen, "also draw the vulnerability map, as PNG, PDF or SVG")
    add_format(screen)

    results = command("results", "print a row for each run in a store")
    add_store(results)
    results.add_argument(
        "--view",
        choices=("runs", "summary", "ranking", "recall", "claims", "leaderboard", "screen"),
        default="runs",
        help="each run, medians over seeds, modules by harm, recall, the paper's claims, defences, or each "
        "screened fault; default: runs",
    )
    add_plot(
        results,
        "also draw D/E by module, as PNG, PDF or SVG; with --view ranking, at a column's width; "
        "with --view screen, the vulnerability map",
    )
    add_format(results)

    plot = command("plot", "draw a metric along a setting that varied, with intervals over seeds", _PLOT_EXAMPLES)
    add_store(plot)
    plot.add_argument("--x", metavar="KEY", help="the setting along the axis, such as train.lr")
    summary = "a column of the results, or abs_ and a signed one; default: abs_d_final_norm, if the runs have it"
    plot.add_argument("--y", metavar="METRIC", help=summary)
    plot.add_argument("--by", metavar="KEY", help="a setting with a line for each value")
    summary = "draw only these runs; takes VALUE,VALUE too, and may be repeated"
    plot.add_argument("--where", action="append", default=[], metavar="KEY=VALUE", help=summary)
    add_output(plot, "the picture, as PNG, PDF or SVG; default: plot.png in the store")
    add_format(plot)

    status = command("status", "say what has become of each run; exit 1 unless all are done")
    add_store(status)
    add_format(status)

    report = command("report", "write a store's findings, figures and tables as one HTML page")
    add_store(report)
    add_output(report, "the page; default: report.html in the store")
    report.add_argument("--export", type=path, metavar="DIR", help="also save PDF, PNG, CSV and LaTeX files here")

    merge = command("merge", "copy other stores' records into one store")
    merge.add_argument("sources", nargs="+", type=path, metavar="STORE", help="the stores to copy from")
    merge.add_argument("--into", required=True, type=path, metavar="STORE", help="the store to copy to, or a new one")
    add_format(merge)

    archive = command("archive", "save a store's results without its weights, as one small file to share")
    add_store(archive)
    add_output(archive, "the archive, whose name ends with .runs.tar.xz; default: the store's name, in this folder")

    listing = command("list", "list what can be named in a config")
    kinds = ("modules", "models", "faults", "protections", "experiments")
    listing.add_argument("what", choices=kinds, metavar="WHAT", help=", ".join(kinds))
    add_format(listing)

    trace = command("trace", "follow one fault's relative error through every later module")
    add_config(trace, "trace each fault of a sweep")
    add_plot(trace, "the heat map, as PNG, PDF or SVG; default: a PNG in the store")
    add_format(trace)

    select_k = command("select-k", "choose exponent scaling's k from the clean gradients at the checkpoint")
    add_config(select_k, "follow k along a series of checkpoints, in the order of the sweep")
    add_format(select_k)

    trial = command("false-alarms", "count a protection's alarms on clean steps after its calibration")
    add_config(trial, "count for each config of a sweep")
    add_format(trial)

    incidents = command("incidents", "read a Checker's logs: which device is wrong, since when, and what to do")
    incidents.add_argument("logs", nargs="+", type=path, metavar="LOG", help="the logs of all ranks, or their folder")
    summary = "for a script, print only the hosts to drain, or the checkpoint to resume from; nothing if there is none"
    incidents.add_argument("--print", choices=("hosts", "checkpoint"), help=summary)
    add_format(incidents)

    add_replay_flags(command("replay", "run an incident's operation again; exit 1 if this device gets it wrong"))
    add_probe_flags(command("probe", "test whether this device computes wrong answers", PROBE_EXAMPLES))
    add_plan_flags(command("plan", "price a run's failures, and say whether protection pays", PLAN_EXAMPLES))

    task = commands.add_parser("slurm-task")  # For our batch scripts, and so not listed.
    task.add_argument("plan", type=path)
    return program, commands.choices
