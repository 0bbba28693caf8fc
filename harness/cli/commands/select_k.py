from argparse import Namespace
from dataclasses import replace
from itertools import groupby

from trainsdc.analysis.stats.exponent_risk import LARGEST_SEARCHED, ExponentProfile
from trainsdc.analysis.store.records import to_json
from trainsdc.analysis.store.rows import settings_row, typed
from trainsdc.analysis.tables.cells import plain_rows
from trainsdc.analysis.tables.grouping import varying_settings
from trainsdc.cli import exits
from trainsdc.cli.commands.run import build_only
from trainsdc.cli.output.tables import print_rows
from trainsdc.config.compose import compose_runs
from trainsdc.config.schema import RunConfig
from trainsdc.config.unused import note_ignored
from trainsdc.runs.identity import Run
from trainsdc.runs.inputs import InputResolver
from trainsdc.scheduling.tasks import calibration_tasks, checkpoint_task

_BAR = 50


def execute(args: Namespace) -> int:
    note_ignored(args.overrides, "select-k", "fault", "recovery", "logger", "train.lead_in")
    overrides = [*args.overrides, "protection=exponent_scaling", "train.lead_in=null"]
    configs = compose_runs(overrides, args.multirun, args.config_dir, args.config_name)
    configs = [replace(config, fault=None) for config in configs]
    if not (runs := build_only(configs, lambda run: [checkpoint_task(run), *calibration_tasks(run)])):
        return exits.FAILED
    if len(runs) == 1:
        _print_choice(_profile(runs[0]), args.format)
    else:
        _print_series(configs, args.format)
    return exits.DONE


def _profile(run: Run) -> ExponentProfile:
    return ExponentProfile(**run.calibrations["exponent_scaling"].open().content["state"]["profile"])


def _print_series(configs: list[RunConfig], form: str) -> None:
    """Named as they were asked for, since a run knows a revision only as a commit."""
    resolver, rows, held = InputResolver(), [], None
    settings = typed([settings_row({"config": config.as_dict(), "protection": ""}) for config in configs])
    for config, row in zip(configs, plain_rows(settings[varying_settings(settings)]), strict=True):
        profile = _profile(Run(*resolver.resolve(config)))
        held, admitted = profile.next_k(held), [k for k in range(LARGEST_SEARCHED + 1) if profile.admits(k)]
        rows.append(row | {"best_k": profile.best_k(), "admissible": " ".join(map(str, admitted)), "held_k": held})
    print_rows(rows, list(rows[0]), form)
    if form == "table":
        length, k = max((len(list(stretch)), k) for k, stretch in groupby(row["held_k"] for row in rows))
        print(f"\nThe longest stretch is k = {k}, for {length} of these {len(rows)} checkpoints.")


def _print_choice(profile: ExponentProfile, form: str) -> None:
    best = profile.best_k()
    rows = [
        {
            "k": k,
            "risk": profile.risk(k),
            "times_least": profile.risk(k) / (profile.risk(best) or float("nan")),
            "verdict": "chosen" if k == best else "admissible" if profile.admits(k) else "",
        }
        for k in range(min(LARGEST_SEARCHED, profile.largest_safe_k) + 1)
    ]
    if form == "json":
        summary = {"k": best, "largest_safe_k": profile.largest_safe_k, "histogram": profile.histogram, "risks": rows}
        return print(to_json(summary, indent=1))
    if form == "table":
        _print_histogram(profile)
    print_rows(rows, list(rows[0]), form)
    if form == "table":
        print(f"\nSafe range: k from 0 to {profile.largest_safe_k} keeps this step's gradients finite.")
        print(f"A k above {LARGEST_SEARCHED} is also tried on clean steps, and refused if anything overflows.")
        print(f"Choice: k = {best}")


def _print_histogram(profile: ExponentProfile) -> None:
    counts, total = profile.histogram, sum(profile.histogram)
    print(f"Exponent codes of {total:,} clean gradient values ({counts[0] / total:.2%} are zero, and left out):")
    bins = {low: sum(counts[max(low, 1) : low + 4]) for low in range(0, len(counts), 4)}
    rows = [
        {
            "codes": f"{low}-{low + 3}",
            "from": f"2^{low - 127}",
            "count": count,
            "": "#" * -(-_BAR * count // max(bins.values())),
        }
        for low, count in bins.items()
        if count
    ]
    print_rows(rows, list(rows[0]))
    print()
