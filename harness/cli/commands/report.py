import gc
import sys
from argparse import Namespace

from trainsdc.analysis.report import write_report
from trainsdc.analysis.store.archives import beside
from trainsdc.cli import exits


def execute(args: Namespace) -> int:
    page = args.output or beside(args.store, "report.html")
    gc.disable()  # It would scan a large store's records again and again, and they all stay in use.
    try:
        findings = write_report(args.store, page, args.export)
    finally:
        gc.enable()
    print("\n".join(findings))
    print(f"Saved {page}" + (f", and its figures and tables in {args.export}" if args.export else ""), file=sys.stderr)
    return exits.DONE
