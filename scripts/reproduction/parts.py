"""Runs a part's commands, and keeps only its archive, since the weights of all parts would not fit on a disk."""

import shlex
import shutil
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from design import PARTS

from trainsdc.analysis.store.archives import SUFFIX, write_archive
from trainsdc.cli.main import main


def run_commands(commands: Iterable[str], store: Path) -> None:
    for command in commands:
        words = [*command.split(), f"store={store}"]
        print(f"$ trainsdc {shlex.join(words)}", file=sys.stderr)
        with redirect_stdout(StringIO()):
            if code := main(words):
                raise SystemExit(code)


def run_part(name: str, folder: Path) -> None:
    archive, store = folder / f"{name}{SUFFIX}", folder / "unfinished" / Path(name).name
    if not archive.exists():
        run_commands(PARTS[name], store)
        write_archive(store, archive)
        shutil.rmtree(store)
