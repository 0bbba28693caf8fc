"""Hydra's config groups: the YAML files in conf/, and an option for each plug-in."""

from collections.abc import Collection
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf

from trainsdc.config.fields import build, field_names
from trainsdc.config.launcher_plugins import PLUGIN_DEFAULTS
from trainsdc.config.protections import CHOSEN
from trainsdc.config.schema import DataConfig, LoggerConfig, ModelConfig, RecoveryConfig, ScreenConfig, TrainConfig
from trainsdc.errors import ConfigError
from trainsdc.injectors.errors import describe_error
from trainsdc.injectors.faults import FAULTS
from trainsdc.injectors.faults.drop import Drop
from trainsdc.injectors.faults.outages import Outage
from trainsdc.injectors.registry import Registry
from trainsdc.injectors.schedule import RANDOM, Placement
from trainsdc.protections import PROTECTIONS, Protection

GROUPS = ("model", "data", "fault", "protection", "recovery", "logger", "experiment")
SITE_KEYS, _NOT_GIVEN = ("module", "layer", "phase"), "<not given>"
LAUNCHERS = "hydra/launcher"
PACKAGED = Path(str(files("trainsdc.conf")))


def register_options() -> None:
    store = ConfigStore.instance()
    sections: dict[str, Any] = {
        "model": ModelConfig(),
        "data": DataConfig(),
        "train": TrainConfig(),
        "fault": Placement(),
        "recovery": RecoveryConfig(),
        "logger": LoggerConfig(),
        "screen": ScreenConfig(),
    }
    defaults = {name: asdict(section) for name, section in sections.items()}
    store.store("schema_defaults", defaults | {"fault": defaults["fault"] | dict.fromkeys(SITE_KEYS, _NOT_GIVEN)})
    for name, defaults in _plugin_defaults("protection", PROTECTIONS, taken=[CHOSEN]).items():
        store.store(name, {name: {CHOSEN: True, **defaults}}, group="protection")
    for name, defaults in _plugin_defaults("fault", FAULTS, taken=field_names(Placement)).items():
        store.store(name, {"name": name, **defaults}, group="fault")
    Plugins.instance()  # An installed plug-in registers its launcher now, so that ours replaces it.
    for name, defaults in PLUGIN_DEFAULTS.items():
        store.store(name, defaults, group=LAUNCHERS)


def with_site_defaults(whole: dict[str, Any], op: object) -> dict[str, Any]:
    """Under fault.op, these keys narrow the choice only where the user gave them."""
    if not isinstance(fault := whole.get("fault"), dict):
        return whole
    open_choice = fault.get("op") if op is ... else op
    unset = [key for key in SITE_KEYS if fault.get(key) == _NOT_GIVEN]
    return whole | {"fault": fault | {key: RANDOM if open_choice else getattr(Placement, key) for key in unset}}


def _plugin_defaults(group: str, registry: Registry[Any], taken: Collection[str]) -> dict[str, dict[str, Any]]:
    """The default settings of each entry without a file. A plug-in whose fields cannot be settings is refused."""
    for name, kind in registry.all().items():
        if registry.origin(name) and (flaw := _unfit_for_config(kind, taken)):
            registry.refuse(name, flaw)
    packaged = {path.stem for path in (PACKAGED / group).glob("*.yaml")}
    return {name: asdict(kind()) for name, kind in registry.all().items() if name not in packaged}


def _unfit_for_config(kind: type, taken: Collection[str]) -> str | None:
    if shared := [name for name in field_names(kind) if name in taken]:
        return f"has a field `{shared[0]}`, which is one of trainsdc's own keys"
    try:
        build(kind, OmegaConf.to_object(OmegaConf.create(asdict(kind()))), "")  # type: ignore[arg-type]
    except Exception as error:
        return f"has a field that is not a bool, int, float, str or tuple with such a default ({describe_error(error)})"
    return None


def options(group: str, user_folder: Path | None = None) -> list[str]:
    folders = [PACKAGED] if user_folder is None else [PACKAGED, user_folder]
    names = {path.stem for folder in folders for path in (folder / group).glob("*.yaml")}
    registered = ConfigStore.instance().repo
    for name in group.split("/"):
        registered = registered.get(name, {})
    return sorted(names | {name.removesuffix(".yaml") for name in registered})


def is_globbed(group: str, name: str) -> bool:
    """A glob() leaves out outages, which would stall a sweep, the control `drop`, and sdcguard, which suits few."""
    if group == "protection":
        return not PROTECTIONS.all().get(name, Protection).needs_16_bits
    return group != "fault" or not issubclass(FAULTS.all().get(name, object), Outage | Drop)


def check_user_folder(folder: Path) -> None:
    """Hydra would silently prefer a packaged config to the user's of the same name."""
    if not folder.is_dir():
        raise ConfigError(f"--config-dir {folder} is not a folder.")
    taken = [
        "trainsdc",
        "schema_defaults",
        *(
            f"{group}/{name}"
            for group in (*GROUPS, LAUNCHERS)
            for name in options(group)
            if name not in PLUGIN_DEFAULTS
        ),
    ]
    for name in taken:
        if (folder / f"{name}.yaml").exists():
            raise ConfigError(f"{folder / name}.yaml has the name of a packaged config. Rename it.")


def check_protection_files(folder: Path, choice: Any, settings: Any) -> None:
    """A user's option that turns no protection on would give an unprotected run under a protection's name."""
    for name in choice if isinstance(choice, list) else [choice]:
        if (file := folder / "protection" / f"{name}.yaml").is_file() and isinstance(settings, dict):
            content = OmegaConf.load(file)
            parts = [part for part in settings if part in content and "defaults" not in content]
            if parts and not any(isinstance(settings[part], dict) and CHOSEN in settings[part] for part in parts):
                raise ConfigError(f"{file} turns no protection on. Put `{CHOSEN}: true` under `{parts[0]}:`.")
