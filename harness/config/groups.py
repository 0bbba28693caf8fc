"""Hydra's config groups: the YAML files in conf/, and an option for everything registered."""

from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from trainsdc.config.protections import CHOSEN
from trainsdc.config.schema import DataConfig, LoggerConfig, ModelConfig, TrainConfig
from trainsdc.errors import ConfigError
from trainsdc.injectors.faults import FAULTS
from trainsdc.injectors.schedule import Placement
from trainsdc.protections import BUNDLES, PROTECTIONS

GROUPS = ("model", "data", "fault", "protection", "logger", "experiment")
PACKAGED = Path(str(files("trainsdc.conf")))


def register_options() -> None:
    store = ConfigStore.instance()
    sections: dict[str, Any] = {
        "model": ModelConfig(),
        "data": DataConfig(),
        "train": TrainConfig(),
        "fault": Placement(),
        "logger": LoggerConfig(),
    }
    store.store("schema_defaults", {name: asdict(section) for name, section in sections.items()})
    store.store("none", {"name": "none"}, group="fault")
    for name, parts in ({name: (name,) for name in PROTECTIONS.all()} | BUNDLES).items():
        store.store(name, {part: {CHOSEN: True, **asdict(PROTECTIONS[part]())} for part in parts}, group="protection")
    for name, fault in FAULTS.all().items():
        store.store(name, {"name": name, **asdict(fault())}, group="fault")


def options(group: str, user_folder: Path | None = None) -> list[str]:
    folders = [PACKAGED] if user_folder is None else [PACKAGED, user_folder]
    names = {path.stem for folder in folders for path in (folder / group).glob("*.yaml")}
    registered = ConfigStore.instance().repo.get(group, {})
    return sorted(names | {name.removesuffix(".yaml") for name in registered})


def check_user_folder(folder: Path) -> None:
    """Hydra would silently prefer a packaged config to the user's of the same name."""
    if not folder.is_dir():
        raise ConfigError(f"--config-dir {folder} is not a folder.")
    taken = [
        "trainsdc",
        "schema_defaults",
        *(f"{group}/{name}" for group in GROUPS for name in options(group)),
    ]
    for name in taken:
        if (folder / f"{name}.yaml").exists():
            raise ConfigError(f"{folder / name}.yaml has the name of a packaged config. Rename it.")
