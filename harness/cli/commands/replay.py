"""Exit 1 means a faulty device, so nothing else that goes wrong here may end with it."""

import shlex
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from trainsdc.analysis.tables.cells import format_cell
from trainsdc.checker.evidence.loading import Evidence, load_evidence
from trainsdc.cli import exits
from trainsdc.cli.output.messages import print_error, print_remark
from trainsdc.cli.output.tables import print_rows
from trainsdc.errors import ConfigError
from trainsdc.injectors.operators.catalog import full_name
from trainsdc.probes.bounds.arithmetic import deterministic
from trainsdc.probes.cases import run_case
from trainsdc.probes.hardware.devices import chosen_devices, torch_device, why_absent
from trainsdc.probes.jobs import Job
from trainsdc.probes.reporting.rows import FAULT, Row
from trainsdc.probes.settings import Settings
from trainsdc.probes.suites.evidence import Replay

_COLUMNS = ("device", "verdict", "runs", "outside", "mismatches", "bound_used")


def execute(args: Namespace) -> int:
    settings = Settings(devices=args.device, runs=args.runs)
    for device in (devices := chosen_devices(settings)):
        if reason := why_absent(device):
            raise ConfigError(f"--device {device}: {reason}")
    rows = [row for file in args.files for row in _replay(file, devices, settings, args.format)]
    if tested := [row for row in rows if row.runs]:
        print_remark("", args.format)
        print_rows([asdict(row) for row in tested], (*["case"] * (len(args.files) > 1), *_COLUMNS), args.format)
        print_remark("\n" + "\n".join(map(format_cell, _closing(args.files, tested))), args.format)
    untested = len(tested) < len(rows)
    return exits.FAILED if any(row.status == FAULT for row in rows) else exits.UNABLE if untested else exits.DONE


def _replay(file: Path, devices: Sequence[str], settings: Settings, form: str) -> list[Row]:
    """A file that cannot be used must not hide a fault that another one shows."""
    try:
        evidence, recorded_wrong = load_evidence(file), list[bool]()
    except (ConfigError, OSError) as error:
        print_error(error)
        return [Row("", "")]

    def work(row: Row) -> Iterator[Row]:
        with deterministic(True):
            replay = Replay(evidence, torch_device(row.device))
            recorded_wrong.append(replay.recorded_was_wrong())
            yield run_case(row, replay.case, settings)

    jobs = [Job(row := Row(device, "", file.name), partial(work, row)) for device in devices]
    rows = [row for job in jobs for row in job.rows()]
    for row in rows:
        if not row.runs:
            print_error(format_cell(f"{file} cannot be replayed on {row.device}. {row.detail}"))
    if any(row.runs for row in rows):
        print_remark(format_cell(_origin(evidence, any(recorded_wrong))), form)
    return rows


def _origin(evidence: Evidence, wrong: bool) -> str:
    facts = evidence.facts
    judgement = "is wrong" if wrong else "is within the bound, so this file may not be able to show the fault"
    return (
        f"{full_name(evidence.operator)} of {facts['module'] or 'the step'} ({facts['phase']}), from step "
        f"{facts['step']} on {facts['device']} of {facts['host']}. The result in the file {judgement}."
    )


def _closing(files: Sequence[Path], rows: Sequence[Row]) -> Iterator[str]:
    if faulty := [row for row in rows if row.status == FAULT]:
        yield from (f"FAULT: {row.explanation}" for row in faulty)
        yield "Take the device out of service. The evidence reproduces its error."
    else:
        devices = ",".join(dict.fromkeys(row.device for row in rows))
        yield "PASS: Every run gave the right answer. A fault that comes and goes may need longer to show:"
        yield f"  trainsdc probe --device {devices} --evidence {shlex.join(map(str, files))} --soak 1h"
