"""Turns the plain values of one config into a RunConfig."""

import codecs
import os
from dataclasses import asdict, replace
from typing import Any

from trainsdc.config.fields import build, check_keys, convert, field_names, hints
from trainsdc.config.mode import settle_mode
from trainsdc.config.protections import CHOSEN, build_protections, parts_of
from trainsdc.config.schema import (
    DataConfig,
    FaultConfig,
    LoggerConfig,
    ModelConfig,
    RecoveryConfig,
    RunConfig,
    ScreenConfig,
    TrainConfig,
)
from trainsdc.errors import ConfigError, under_key
from trainsdc.injectors.faults import FAULTS
from trainsdc.injectors.faults.drop import Drop
from trainsdc.injectors.schedule import Placement
from trainsdc.protections import BUNDLES, PROTECTIONS, Protection

_LAUNCH_KEYS = ("store", "workers", "check_memory", "compile", "shortcuts", "save_every", "timeout")
_MIX_PART_KEYS = ("subset", "split", "revision", "column")


def parse_config(values: dict[str, Any]) -> RunConfig:
    check_keys(values, field_names(RunConfig), "")

    def section(name: str) -> dict[str, Any]:
        found = values.get(name, {})
        if not isinstance(found, dict):
            advice = f"In a YAML file, choose an option with `- override /{name}: {found}` under `defaults:`."
            if name == "train":  # It has no packaged options, so there is nothing to override.
                advice = (
                    f"Set its keys, as in train.steps=200. With a file train/{found}.yaml in --config-dir, "
                    f"train={found} chooses that, and so does `- /train: {found}` under a YAML file's `defaults:`."
                )
            if name == "screen":
                advice = "Set its keys, as in screen.faults=200."
            raise ConfigError(f"{name}={found} is not valid: {name} holds settings. {advice}")
        return found

    recovery = build(RecoveryConfig, section("recovery"), "recovery.")
    screen = build(ScreenConfig, section("screen"), "screen.")
    config = RunConfig(
        model=build(ModelConfig, section("model"), "model."),
        data=build(DataConfig, section("data"), "data."),
        train=build(TrainConfig, section("train"), "train."),
        fault=_parse_fault(section("fault")),
        protection=_parse_protections(section("protection")),
        recovery=None if recovery.name == "none" else recovery,
        logger=_parse_logger(section("logger")),
        screen=None if screen == ScreenConfig() else screen,
        **{key: convert(values[key], hints(RunConfig)[key], key) for key in _LAUNCH_KEYS if key in values},
    )
    _check_model(config.model)
    _check_data(config.data)
    _check_train(config.train)
    if not config.store.strip():
        raise ConfigError("store= is empty. Name a folder for the results.")
    if config.fault and config.fault.drops_updates:
        config = replace(config, train=replace(config.train, on_nonfinite="skip"))
    return settle_mode(_settle_optimizer(config))


def plain_values(config: RunConfig) -> dict[str, Any]:
    """The inverse of `parse_config`."""
    fault = config.fault and {
        "name": config.fault.kind.name,
        **asdict(config.fault.placement),
        **asdict(config.fault.kind),
    }
    protection = {part.name: {CHOSEN: True, **asdict(part)} for part in config.protection}
    return asdict(config) | {
        "fault": fault or {"name": "none"},
        "protection": protection,
        "recovery": config.as_dict()["recovery"],
        "screen": asdict(config.screen or ScreenConfig()),
    }


def _settle_optimizer(config: RunConfig) -> RunConfig:
    """AdamW is spelled null, so that both spellings have one id. Only it can start from a checkpoint's moments."""
    if config.train.optimizer in (None, "adamw"):
        return replace(config, train=replace(config.train, optimizer=None))
    if config.model.optimizer_state not in ("auto", "none"):
        raise ConfigError(
            f"model.optimizer_state={config.model.optimizer_state} holds AdamW's moments, which "
            f"train.optimizer={config.train.optimizer} cannot use. Leave one of them out."
        )
    return replace(config, model=replace(config.model, optimizer_state="none"))


def _parse_logger(values: dict[str, Any]) -> LoggerConfig:
    """What the config leaves open, wandb's usual variables decide."""
    logger = build(LoggerConfig, values, "logger.")
    variables = os.environ if logger.name == "wandb" else {}
    return replace(
        logger,
        project=logger.project or variables.get("WANDB_PROJECT") or "trainsdc",
        entity=logger.entity or variables.get("WANDB_ENTITY") or None,
        group=logger.group or variables.get("WANDB_RUN_GROUP") or None,
    )


def _parse_fault(values: dict[str, Any]) -> FaultConfig | None:
    if values and "name" not in values:
        raise ConfigError("fault.name is missing. A fault's file must name its kind, as in `name: bitflip`.")
    options = dict(values)
    name = options.pop("name", "none")
    shared = field_names(Placement)
    if name in ("none", Drop.name):
        # Every fault's keys are allowed, so that `fault=none,drop,bitflip` sweeps with them.
        check_keys(options, [*shared, *(key for f in FAULTS.all().values() for key in field_names(f))], "fault.")
        timing = {key: options[key] for key in Drop.reads if key in options}
        return None if name == "none" else FaultConfig(Drop(), build(Placement, timing | Drop.place, "fault."))
    with under_key(""):
        kind = FAULTS[name]
    if FAULTS.problem(name):  # Its own keys are unknown, and its runs will fail with the reason.
        options = {key: value for key, value in options.items() if key in shared}
    check_keys(options, [*shared, *field_names(kind)], "fault.")
    if isinstance(pool := options.get("bit_pool"), list) and all(isinstance(bit, int) for bit in pool):
        options["bit_pool"] = sorted(pool)  # The order of the bits must not change the run id.
    placement = {key: options.pop(key) for key in shared if key in options}
    return FaultConfig(build(kind, options, "fault."), build(Placement, placement, "fault."))


def _parse_protections(values: dict[str, Any]) -> tuple[Protection, ...]:
    """Settings for a protection that this run does not use are checked and dropped: a sweep may share them."""
    check_keys(values, PROTECTIONS.all(), "protection.")
    settings = {name: dict(found) if isinstance(found, dict) else found for name, found in values.items()}
    chosen = {name for name, found in settings.items() if isinstance(found, dict) and found.pop(CHOSEN, False)}
    for bundle, parts in BUNDLES.items():
        if parts_of(bundle) != parts and chosen.issuperset(parts):  # A plug-in has its name, so the run must fail.
            settings[bundle] = {}
            chosen.add(bundle)
    return tuple(part for part in build_protections(settings) if part.name in chosen)


def _check_model(model: ModelConfig) -> None:
    if model.path and model.family:
        raise ConfigError(f"model.path={model.path} needs model=pretrained; {model.name} has random weights.")
    if not model.path and not model.family:
        raise ConfigError(f"model={model.name} needs model.path=, a hub id or a folder.")


def _check_data(data: DataConfig) -> None:
    if data.tokenizer == "auto" and data.tokenizer_revision:
        raise ConfigError("data.tokenizer_revision needs data.tokenizer=. A model's own follows model.revision.")
    if data.eval_path is not None and not data.eval_path.strip():
        raise ConfigError("data.eval_path= is empty. Give a file, a folder or a glob, or null.")
    if data.mix:
        if data.source != "hub" or data.path:
            raise ConfigError("data.mix needs data=hub, and takes the place of data.path. Give each part a path.")
        for key in (key for key in _MIX_PART_KEYS if getattr(data, key) != getattr(DataConfig, key)):
            raise ConfigError(f"data.{key} does not reach a mix's parts. Give data.mix.NAME.{key} for each.")
        for part, _ in data.parts().values():
            _check_data(part)
        return
    if data.source == "sotu" and data.path:
        raise ConfigError(f"data.path={data.path} needs data=files or data=hub.")
    if data.source != "sotu" and not data.path:
        wanted = "a file, a folder or a glob" if data.source == "files" else "a data set's id or folder"
        raise ConfigError(f"data={data.source} needs data.path=, {wanted}.")
    try:
        "".encode(codecs.lookup(data.encoding).name)
    except LookupError:
        raise ConfigError(f"data.encoding={data.encoding} is unknown. Try utf-8, cp1252 or latin-1.") from None


def _check_train(train: TrainConfig) -> None:
    if train.ranks % train.device_count:
        raise ConfigError(f"train.ranks={train.ranks} does not divide among train.devices={train.devices}. Change one.")
    if (train.lead_in or 0) > train.checkpoint_step:
        raise ConfigError(
            f"train.lead_in={train.lead_in} starts before training does. Choose 0 to {train.checkpoint_step}, which "
            "is train.checkpoint_step."
        )
    if train.schedule_steps < train.last_step:
        raise ConfigError(
            f"train.total_steps={train.total_steps} ends the schedule before the run. Give at least "
            f"{train.last_step}, which is train.checkpoint_step plus train.steps."
        )
