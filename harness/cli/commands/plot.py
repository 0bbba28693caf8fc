import logging
from argparse import Namespace
from functools import reduce

import pandas as pd

from trainsdc.analysis.plots import check_picture_name, save_figure
from trainsdc.analysis.plots.axes import plot_along
from trainsdc.analysis.store.archives import beside
from trainsdc.analysis.store.loading import load_results
from trainsdc.analysis.store.records import StoreError
from trainsdc.analysis.tables.axes import (
    along,
    config_key,
    damage_metric,
    metric_values,
    points,
    select,
    setting_column,
    what_varied,
)
from trainsdc.cli import exits
from trainsdc.cli.output.messages import print_saved
from trainsdc.cli.output.results import print_summary

log = logging.getLogger(__name__)

_MOST_COMBINATIONS, _MOST_LINES, _MOST_PLACES = 8, 24, 200


def execute(args: Namespace) -> int:
    whole, path = load_results(args.store), args.output or beside(args.store, "plot.png")
    check_picture_name(path)
    results = reduce(select, args.where, whole)
    if not args.x:
        raise StoreError(f"trainsdc plot needs --x KEY, the setting to draw along. {what_varied(results)}")
    x = setting_column(results, args.x, "--x")
    by = args.by and setting_column(results, args.by, "--by")
    if by == x:
        raise StoreError(f"--by {args.by} is the same setting as --x. Give another, or leave it out.")
    _check_size(results, x, by)
    axis = along(results, x, by, _MOST_COMBINATIONS, among=whole)
    metric = args.y or damage_metric(axis.runs)
    if metric_values(axis.runs, metric).isna().all():
        raise StoreError(f"--y {metric} has no value in any of these runs. {_why_none(axis.runs, metric)}")
    if keys := [config_key(key) for key in axis.lines[0].settings if key != by]:
        log.info("The runs also differ in %s, so those are drawn apart. --where picks one.", ", ".join(keys))
    if len(axis.left_out):
        log.warning(
            "%d of %d runs are not drawn, since a picture holds %d combinations of the other settings. "
            "Choose with --where KEY=VALUE.",
            *(len(axis.left_out), len(results), _MOST_COMBINATIONS),
        )
    if all(line.places.nunique() == 1 for line in axis.lines):
        log.warning("No two of these runs differ in %s alone, so each line has one point.", args.x)
    if axis.tied:
        log.info(
            "%s changes too along this axis, so a difference may be due to that.", ", ".join(map(config_key, axis.tied))
        )
    save_figure(plot_along(axis, [metric]), path)
    print_summary(points(axis, metric), args.format)
    print_saved(path)
    return exits.DONE


def _check_size(results: pd.DataFrame, x: str, by: str | None) -> None:
    for flag, column, most in (("--x", x, _MOST_PLACES), ("--by", by, _MOST_LINES)):
        if column and (count := results[column].nunique(dropna=False)) > most:
            raise StoreError(
                f"{flag} {config_key(column)} has {count} values, and a picture holds {most}. Choose some with --where."
            )


def _why_none(runs: pd.DataFrame, metric: str) -> str:
    if runs["d_final"].isna().all():
        return "None of them has finished. See `trainsdc status`."
    if metric.endswith("_norm") and metric_values(runs, plain := metric.removesuffix("_norm")).notna().any():
        return f"Their envelope is too small to divide by, or was not stored. Try --y {plain}."
    return "It does not apply to them, or an earlier version stored them. Choose another."
