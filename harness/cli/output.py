"""Tables on stdout."""

import csv
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from trainsdc.analysis.records import to_json

Rows = Sequence[Mapping[str, Any]]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def print_rows(rows: Rows, columns: Sequence[str], form: str = "table") -> None:
    """CSV and JSON keep full precision."""
    if form == "json":
        print(to_json([{column: row.get(column) for column in columns} for row in rows], indent=1))
    elif form == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([inert_cell(row.get(column)) for column in columns] for row in rows)
    else:
        _print_table(rows, columns)


def plain_rows(table: Any) -> list[dict[str, Any]]:
    """A pandas table as Python values, with None for all that is missing."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def inert_cell(value: Any) -> Any:
    """Keeps a spreadsheet from running a user's text as a formula."""
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _print_table(rows: Rows, columns: Sequence[str]) -> None:
    """Never cut to the terminal's width: a shortened number is a wrong one."""
    lines = [list(columns), *([_shown(row.get(column)) for column in columns] for row in rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(columns))]
    numeric = [all(not isinstance(row.get(column), str) for row in rows) for column in columns]
    for line in lines:
        cells = (c.rjust(w) if right else c.ljust(w) for c, w, right in zip(line, widths, numeric, strict=True))
        print("  ".join(cells).rstrip())


def _shown(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"
    return "".join(character if character.isprintable() else " " for character in str(value))
