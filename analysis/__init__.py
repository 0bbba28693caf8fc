"""Reads a store into pandas. Nothing here imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainsdc.analysis.loading import load_alarms, load_events, load_results, load_steps
    from trainsdc.analysis.records import StoreError

# Imported on first use, so that the store's format can be read without pandas.
_HOMES = {
    "StoreError": "records",
    "load_alarms": "loading",
    "load_events": "loading",
    "load_results": "loading",
    "load_steps": "loading",
}
__all__ = ["StoreError", "load_alarms", "load_events", "load_results", "load_steps"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
