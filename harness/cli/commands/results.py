import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from trainsdc.analysis.claims import claims_of, with_verdicts
from trainsdc.analysis.claims.verdicts import NOT_RUN
from trainsdc.analysis.store.contents import StoreContents
from trainsdc.analysis.store.records import StoreError
from trainsdc.analysis.store.screens import fault_table, stored_cells
from trainsdc.analysis.tables.cells import format_cell, plain_rows
from trainsdc.analysis.tables.grouping import varying_settings
from trainsdc.analysis.tables.leaderboard import leaderboards
from trainsdc.analysis.tables.ranking import RANKING_CAPTION, SITE, rank_sites, rankable
from trainsdc.analysis.tables.recall import recall
from trainsdc.analysis.tables.summaries import summarize
from trainsdc.cli import exits
from trainsdc.cli.output.results import print_results, print_summary
from trainsdc.cli.output.screens import print_faults, save_map

_NO_RANKING = (
    "No sweep has two sites to rank. Try `trainsdc run -m experiment=vulnerability model.path=MODEL data.path=TEXT`."
)


def execute(args: Namespace) -> int:
    contents = StoreContents(args.store)
    if args.plot and args.view == "screen":
        save_map(stored_cells(contents), args.plot)
    elif args.plot:
        _plot(contents.results, args.view, args.plot)
    _VIEWS[args.view](contents, args.format)
    return exits.DONE


def _print_recall(contents: StoreContents, form: str) -> None:
    lack = "No protected run has met a fault. Start one with `trainsdc run protection=trainsdc`."
    print_summary(recall(contents.results, contents.protected_events), form, lack)


def _print_claims(contents: StoreContents, form: str) -> None:
    claims = claims_of(contents)
    if form != "table":
        return print_summary(claims, form)
    tested = with_verdicts(claims)
    for number, rows in claims.groupby("number"):
        print(textwrap.fill(f"{number}. {rows['claim'].iloc[0]}", 110))
        # A claim without faults is the same for both pools.
        for row in tested[tested["number"] == number].drop_duplicates(["model", "ours", "note"]).itertuples():
            print(f"   {format_cell(row.model)}, {row.bit_pool}: {row.verdict}. {row.ours}")
            details = {"training seeds": row.seeds, "by kl": row.kl, "controls": row.controls, "note": row.note}
            for name in filter(details.get, details):
                print(textwrap.fill(f"{name}: {details[name]}", 110, initial_indent=" " * 6, subsequent_indent=" " * 8))
        if number not in set(tested["number"]):
            print(f"   {NOT_RUN}: trainsdc {rows['command'].iloc[0]}")
        print()


def _print_ranking(contents: StoreContents, form: str) -> None:
    groups = rankable(contents.results)
    if form == "table" and groups:
        for group in groups:
            print(f"{format_cell(group.title)}\n")
            print_summary(rank_sites(group), form)
            print()
        return print(textwrap.fill(f"{RANKING_CAPTION}.", 110))
    firsts = contents.results.loc[[group.runs.index[0] for group in groups]]
    keys = [key for key in ("baseline_id", "model", *varying_settings(firsts)) if key not in (*SITE, "fault_seed")]
    settings = plain_rows(firsts[list(dict.fromkeys(keys))].rename(columns={"rank": "fault.rank"}))
    rows = [
        setting | row for group, setting in zip(groups, settings, strict=True) for row in plain_rows(rank_sites(group))
    ]
    print_summary(pd.DataFrame(rows, dtype=object), form, _NO_RANKING)


def _print_leaderboards(contents: StoreContents, form: str) -> None:
    """CSV and JSON have the cells alone. The report exports the standings."""
    boards = leaderboards(contents)
    if form != "table" or not boards:
        lack = "No defence has met a fault after a lead-in. Try `trainsdc run -m experiment=leaderboard`."
        return print_summary(pd.concat([board.cells for board in boards] or [pd.DataFrame()]), form, lack)
    for board in boards:
        print(f"{format_cell(board.title)}\n")
        print_summary(board.cells.drop(columns=["baseline_id", "fault_class"]), form)
        for standings in board.standings:
            over = f"the conditions at random sites that every defence met ({len(standings.conditions)})"
            print(f"\nStandings over {over}: {standings.against}\n")
            print_summary(standings.rows, form)
        print()


_VIEWS: dict[str, Callable[[StoreContents, str], None]] = {
    "runs": lambda contents, form: print_results(contents.results, form),
    "summary": lambda contents, form: print_summary(summarize(contents.results), form),
    "ranking": _print_ranking,
    "recall": _print_recall,
    "claims": _print_claims,
    "leaderboard": _print_leaderboards,
    "screen": lambda contents, form: print_faults(fault_table(stored_cells(contents), contents), form),
}


def _plot(results: pd.DataFrame, view: str, path: Path) -> None:
    from trainsdc.analysis.plots import check_picture_name, save_figure  # Only a picture needs matplotlib.
    from trainsdc.analysis.plots.modules import plot_modules, plot_ranking

    check_picture_name(path)
    if view != "ranking":
        figure, which = plot_modules(results), ""
    elif groups := rankable(results):
        figure = plot_ranking(groups[0])
        which = f", of the largest sweep: {format_cell(groups[0].title)}" if len(groups) > 1 else ""
    else:
        raise StoreError(_NO_RANKING)
    save_figure(figure, path)
    print(f"Saved {path}{which}", file=sys.stderr)
