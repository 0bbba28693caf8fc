from argparse import Namespace

from trainsdc.analysis.store.archives import archives_at
from trainsdc.analysis.store.catalog import require_store
from trainsdc.cli import exits
from trainsdc.cli.output.tables import print_rows
from trainsdc.errors import ConfigError
from trainsdc.store.merge import merge
from trainsdc.store.store import Store

COUNTS = ("copied", "present", "unfinished")


def execute(args: Namespace) -> int:
    for source in args.sources:
        if archives_at(source):
            raise ConfigError(f"{source} holds archives, which have no weights. To join them, use one folder.")
        require_store(source)
        if source.resolve() == args.into.resolve():
            raise ConfigError(f"{source} is the store to merge into. Name only the others.")
    rows = []
    try:
        for source in args.sources:
            counts = merge(Store(source), Store(args.into))
            rows.append({"store": str(source), **{name: counts[name] for name in COUNTS}})
    finally:
        if rows:  # Those before a refused source stay merged.
            print_rows(rows, list(rows[0]), args.format)
    return exits.DONE
