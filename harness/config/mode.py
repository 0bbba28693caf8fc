"""What `train.mode` means for the rest of a config: which layers stay eager, and what cannot work."""

from dataclasses import replace
from typing import Literal

from trainsdc.config.schema import RunConfig
from trainsdc.errors import ConfigError
from trainsdc.injectors.modules.sites import OTHER_TARGETS
from trainsdc.protections import PROTECTIONS, Protection
from trainsdc.protections.exponent_scaling import ExponentScaling
from trainsdc.protections.residual_guard import LEAST_PEERS, ResidualGuard


def settle_mode(config: RunConfig) -> RunConfig:
    """With `train.eager_layers` completed, so that the baseline's id carries it. Only `tuned` compiles any."""
    if config.train.packs_ranks:
        _check_packing(config)
    elif config.train.merges_microbatches:
        _check_merging(config)
    layers = _eager_layers(config) if config.train.mode == "tuned" else None
    return replace(config, train=replace(config.train, eager_layers=layers))


def _eager_layers(config: RunConfig) -> tuple[int, ...] | Literal["all"]:
    """Those asked for, and any that a tap could reach on any step."""
    asked, fault = config.train.eager_layers or (), config.fault
    struck = fault.placement.layer if fault and fault.placement.module not in OTHER_TARGETS else None
    # A plug-in's passes carry decoys, whatever it watches.
    watched = any(
        type(part).watch is not Protection.watch or PROTECTIONS.source_digest(part.name) for part in config.protection
    )
    # Checkpointing is in no id, and inside a compiled block it could change bits.
    if isinstance(asked, str) or isinstance(struck, str) or watched or config.train.activation_checkpointing:
        return "all"
    return tuple(sorted({*asked} if struck is None else {*asked, struck}))


def _check_merging(config: RunConfig) -> None:
    train = config.train
    why = f"train.mode=tuned runs a rank's train.microbatches={train.microbatches} as one batch"
    if config.fault and config.fault.placement.lasting:
        raise ConfigError(
            f"fault.lasting strikes each microbatch's pass, and {why}. Set train.microbatches=1 with a larger "
            "train.batch_size, or train.mode=null."
        )
    if train.ranks < LEAST_PEERS and any(isinstance(part, ResidualGuard) for part in config.protection):
        raise ConfigError(
            f"With train.ranks={train.ranks}, residual_guard compares microbatches, and {why}. Use {LEAST_PEERS} or "
            "more ranks, or train.mode=null."
        )


def _check_packing(config: RunConfig) -> None:
    fault = config.fault
    needs_ranks = {
        "a protection": [part for part in config.protection if not isinstance(part, ExponentScaling)],
        "recovery": config.recovery,
        "train.devices": config.train.devices,
        "fault.lasting": fault and fault.placement.lasting,
        "fault.module=rank_gradient": fault and fault.placement.module == "rank_gradient",
        f"fault={fault and fault.kind.name}": fault and fault.is_outage,
    }
    for name in filter(needs_ranks.get, needs_ranks):
        raise ConfigError(
            f"train.mode=packed runs all ranks as one batch, and {name} needs them apart. Set train.mode=null."
        )
