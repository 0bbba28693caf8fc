import gc
import sys
from argparse import Namespace
from pathlib import Path

from trainsdc.analysis.report import write_report


def execute(args: Namespace) -> int:
    page = args.output or Path(args.store).expanduser() / "report.html"
    gc.disable()  # It would scan a large store's records again and again, and they all stay in use.
    try:
        findings = write_report(args.store, page, args.export)
    finally:
        gc.enable()
    print("\n".join(findings))
    print(f"Saved {page}" + (f", and its figures and tables in {args.export}" if args.export else ""), file=sys.stderr)
    return 0
