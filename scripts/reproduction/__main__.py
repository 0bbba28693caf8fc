"""Trains a sample of the runs in docs/results again, and exits with 1 if they come out otherwise."""

import argparse
import os
from fnmatch import fnmatch
from pathlib import Path

from design import PARTS, ROOT


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", nargs="?", type=Path, help="for what it trains; default: results/reproduce")
    instead = parser.add_mutually_exclusive_group()
    summary = "train all parts, or those whose names match, such as '*pythia*'; repeat it to resume"
    instead.add_argument("--all", nargs="?", const="*", metavar="PATTERN", help=summary)
    instead.add_argument("--draw", action="store_true", help="draw the docs' figures and tables from docs/results")
    instead.add_argument("--power", action="store_true", help="simulate the tests, and save their error rates")
    args = parser.parse_args()
    if args.folder and (args.draw or args.power):
        parser.error("--draw and --power train nothing, and write into docs/. Leave the folder out.")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages, which torch looks for as it is imported.
    folder = args.folder or ROOT / "results/reproduce"
    if args.draw:
        import figures
        import tables

        figures.draw_all()
        tables.write_all()
    elif args.power:
        import power

        power.save()
    elif args.all:
        if not (names := [name for name in PARTS if fnmatch(name, args.all)]):
            parser.error(f"--all {args.all} matches no part. They are: {', '.join(PARTS)}.")
        from parts import run_part

        for name in names:
            run_part(name, folder)
    else:
        from sample import repeat

        return repeat(folder / "sample")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
