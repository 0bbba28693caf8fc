import sys
from argparse import Namespace

from trainsdc.analysis.plots import check_picture_name, save_figure
from trainsdc.analysis.plots.propagation import MAX_TRACES, error_grid, plot_traces
from trainsdc.analysis.store.loading import load_traces
from trainsdc.analysis.tables.cells import plain_rows
from trainsdc.analysis.tables.grouping import varying_settings
from trainsdc.cli import exits
from trainsdc.cli.commands.run import build_only
from trainsdc.cli.output.tables import print_rows
from trainsdc.config.compose import compose_runs
from trainsdc.config.unused import note_ignored
from trainsdc.errors import ConfigError
from trainsdc.scheduling.tasks import trace_tasks


def execute(args: Namespace) -> int:
    configs = compose_runs(args.overrides, args.multirun, args.config_dir, args.config_name)
    note_ignored(args.overrides, "trace", "recovery", "logger")
    # A sweep's control has nothing to follow.
    configs = [config for config in configs if not (config.fault and config.fault.drops_updates)] or configs
    if any(config.fault is None or config.protection for config in configs):
        raise ConfigError("A trace follows one fault through an unprotected model. Drop fault=none and protection=.")
    if any(config.fault and config.fault.placement.op for config in configs):
        raise ConfigError("A trace follows a fault from a named module. Drop fault.op, and give fault.module.")
    faults = [config.fault for config in configs if config.fault]
    if outages := [fault.kind.name for fault in faults if fault.is_outage or fault.drops_updates]:
        raise ConfigError(f"fault={outages[0]} changes no value, so there is nothing to trace. Try fault=bitflip.")
    if args.plot:
        check_picture_name(args.plot)
    runs = build_only(configs, trace_tasks)
    if runs is None:
        return exits.FAILED
    ids = list(dict.fromkeys(run.trace.id for run in runs))
    traces = load_traces(runs[0].store.root, ids)
    if args.format == "table" and len(ids) == 1:
        print("Relative error R = |faulted - clean| / |clean|, by module and layer:")
        grid = error_grid(traces).rename(columns=lambda layer: f"layer {layer}" if layer != "end" else layer)
        table = grid.rename_axis("module").reset_index()
    else:
        table = traces[["trace_id", *varying_settings(traces), "at_layer", "at_module", "r"]]
    print_rows(plain_rows(table), list(table.columns), args.format)
    picture = args.plot or runs[0].store.root / f"trace-{ids[0]}.png"
    save_figure(plot_traces(traces[traces["trace_id"].isin(ids[:MAX_TRACES])]), picture)
    print(f"Saved {picture}" + (f", with the first {MAX_TRACES} traces" if ids[MAX_TRACES:] else ""), file=sys.stderr)
    return exits.DONE
