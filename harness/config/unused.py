"""Names the settings that have no effect beside the others. They are not refused, so that files can share them."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from trainsdc.config.schema import DataConfig, FaultConfig, LoggerConfig, RecoveryConfig, RunConfig, TrainConfig
from trainsdc.injectors.faults.drop import Drop
from trainsdc.injectors.modules.sites import LOGITS, OF_PARAMETERS, OUTSIDE_BLOCKS
from trainsdc.injectors.schedule import Placement
from trainsdc.protections import PROTECTIONS

log = logging.getLogger(__name__)

_DEFAULTS = {
    "fault": Placement,
    "data": DataConfig,
    "train": TrainConfig,
    "recovery": RecoveryConfig,
    "logger": LoggerConfig,
}
_ONE_FOR_A_RUN = ("workers", "compile", "shortcuts", "save_every", "logger")

Reasons = Iterator[tuple[str, str]]


class UnusedSettings:
    """A setting counts as used if any run of the sweep uses it."""

    def __init__(self) -> None:
        self._unused: dict[str, str] = {}
        self._used: set[str] = set()

    def add(self, config: RunConfig, values: dict[str, Any], given: Collection[str]) -> None:
        """`values` are what the config was parsed from, and `given` the keys on its command line or in its grid."""
        reasons = dict(_reasons(config))
        for key, changed in _settings(values):
            # fault=none is the usual way to turn off the fault that a file describes.
            if key not in given and (not changed or (key.startswith("fault.") and "fault" in reasons)):
                continue
            if reason := reasons.get(key, reasons.get(key.partition(".")[0])):
                self._unused.setdefault(key, reason)
            else:
                self._used.add(key)

    def report(self, given: dict[str, list[str]]) -> None:
        for key, reason in self._unused.items():
            if key not in self._used:
                log.warning("%s has no effect, since %s.", key, reason)
        for key, values in given.items():
            if key.partition(".")[0] in _ONE_FOR_A_RUN and len(values) > 1:
                log.warning("A sweep over %s has no effect: it makes no other run, so %s is used.", key, values[0])


def note_ignored(arguments: Sequence[str], command: str, *keys: str) -> None:
    """For a command that reads only part of a config."""
    for argument in arguments:
        key = argument.lstrip("+").partition("=")[0]
        if key in keys or key.partition(".")[0] in keys:
            log.warning("%s has no effect on `trainsdc %s`.", key, command)


def _settings(values: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each key, and whether its value differs from the default."""
    sections = [(name, values.get(name, {}), _DEFAULTS.get(name)) for name in ("model", *_DEFAULTS)]
    for name, settings in values.get("protection", {}).items():
        sections.append((f"protection.{name}", settings, PROTECTIONS.all().get(name)))
    for name, settings, defaults in sections:
        for key, value in settings.items():
            if key != "name":
                yield f"{name}.{key}", value not in (None, getattr(defaults, key, MISSING))


def _reasons(config: RunConfig) -> Reasons:
    """Each key or section that this run does not read, and why. An empty reason exempts a key from its section's."""
    yield from _of_fault(config.fault) if config.fault else [("fault", "fault=none")]
    yield from _of_inputs(config)
    if config.logger.name == "none":
        yield "logger", "no run has logger=wandb"
    if not config.recovery:
        yield "recovery", "no run has recovery=rollback or recovery=evict"
        if not (config.fault and config.fault.placement.lasting):
            yield "train.devices", "no run has recovery or a fault that lasts"
    elif not config.recovery.ram_keep:
        yield "recovery.ram_every", "recovery.ram_keep=0 keeps nothing in memory"
    if not config.protection:
        yield "train.lead_in", "only a protection watches a lead-in"
    if any(part.name == "exponent_scaling" and getattr(part, "k", "auto") != "auto" for part in config.protection):
        yield "protection.exponent_scaling.interval", "k is fixed, and is never chosen again"
    if config.train.precision == "fp16" and config.train.on_nonfinite == "propagate":
        yield "train.on_nonfinite", "fp16's gradient scaler drops every update that overflows"
    if config.train.optimizer == "sgd":
        for key in ("train.beta2", "train.eps"):
            yield key, "train.optimizer=sgd keeps no second moment"
    if config.train.warmup_steps >= config.train.last_step:
        yield "train.final_lr_ratio", "the run ends within train.warmup_steps"


def _of_fault(fault: FaultConfig) -> Reasons:
    place = fault.placement
    if fault.drops_updates:
        yield "fault", "fault=drop only drops the updates of the struck steps"
        yield "train.on_nonfinite", "fault=drop always skips"
        yield from ((f"fault.{key}", "") for key in Drop.reads)
    if place.lasting:
        yield "fault.rate", "a fault that lasts strikes from fault.onset on, with fault.probability if intermittent"
    elif place.steps:
        yield "fault.rate", "fault.steps names the steps"
    if place.lasting == "permanent":
        yield "fault.probability", "a permanent fault strikes every time"
    if fault.is_outage:
        for key in ("fault.elements", "fault.indices"):
            yield key, f"fault={fault.kind.name} changes no value"
    if place.module in OUTSIDE_BLOCKS and not place.op:
        yield "fault.layer", f"the {place.module} {'are' if place.module == LOGITS else 'is'} in no layer"
    if place.module in OF_PARAMETERS:
        yield "fault.phase", f"fault.module={place.module} has only the phase {place.phase}"
        if place.module != "rank_gradient":
            yield "fault.rank", f"all ranks share fault.module={place.module}"


def _of_inputs(config: RunConfig) -> Reasons:
    data = config.data
    if data.source == "sotu":
        yield "data.split", "data=sotu has no splits"
        if not data.eval_path:
            yield "data.column", "data=sotu is plain text"
    if data.source != "hub":
        for key in ("data.subset", "data.revision"):
            yield key, "only data=hub reads it"
    elif not data.eval_path:
        for key in ("data.encoding", "data.document", "data.quoting"):
            yield key, "data=hub leaves its files to the datasets library"
    for key, name in (
        ("model.revision", config.model.path),
        ("data.revision", data.path),
        ("data.tokenizer_revision", data.tokenizer),
    ):
        if not name or name == "bytes" or Path(name).expanduser().is_dir():
            yield key, "only what comes from the hub has revisions"
