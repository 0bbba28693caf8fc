"""Tables for people: short headings, and each interval beside its value."""

import pandas as pd

from trainsdc.analysis.stats.intervals import Estimate

HEADINGS = {
    "d_max": "Dmax",
    "d_final": "Dfinal",
    "d_max_norm": "Dmax/Emax",
    "d_final_norm": "Dfinal/Efinal",
    "abs_d_final": "|Dfinal|",
    "abs_d_final_norm": "|Dfinal|/Efinal",
    "worst_d_max_norm": "worst Dmax/Emax",
    "worst_abs_d_final_norm": "worst |Dfinal|/Efinal",
    "weight_l2": "weight_l2 %",
    "harmful_share": "harmful %",
    "recall": "recall %",
    "of_misses": "of misses %",
    "harmful_recall": "on harmful %",
    "false_alarm_rate": "false alarms %",
    "replay_time": "replay time %",
    "overhead": "overhead %",
    "overhead_noisy": "noisy",
}
_DROPPED_IF_ZERO = (
    *("diverged", "halted", "saturated", "with_nonfinite", "unfinished", "no_value"),
    *("detected", "masked", "replays", "false_alarms"),
)


def for_reading(table: pd.DataFrame) -> pd.DataFrame:
    """Each value and its two bounds become one column, and counts that are all 0 are dropped."""
    counts = [column for column in table if column in _DROPPED_IF_ZERO and f"{column}_low" not in table]
    table = table.drop(columns=[column for column in counts if not table[column].any()])
    # A dotted column is a setting, and a plug-in's may end in _low too.
    for name in [column.removesuffix("_low") for column in table if column.endswith("_low") and "." not in column]:
        bounds = [f"{name}_low", f"{name}_high"]
        texts = [f"{Estimate(*numbers)}" for numbers in table[[name, *bounds]].astype(float).to_numpy()]
        table = table.assign(**{name: texts}).drop(columns=bounds)
    return table.rename(columns=HEADINGS)
