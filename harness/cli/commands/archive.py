import sys
from argparse import Namespace
from pathlib import Path

from trainsdc.analysis.store.archives import SUFFIX, opened, write_archive
from trainsdc.cli import exits


def execute(args: Namespace) -> int:
    path = args.output or Path(args.store.resolve().name + SUFFIX)
    write_archive(opened(args.store), path)
    print(f"Saved {path}", file=sys.stderr)
    return exits.DONE
