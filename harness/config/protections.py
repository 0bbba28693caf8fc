"""Protections by name, with their settings."""

from collections.abc import Iterable, Mapping
from typing import Any

from trainsdc.config.fields import build
from trainsdc.errors import ConfigError
from trainsdc.injectors.errors import unknown
from trainsdc.protections import BUNDLES, PROTECTIONS, Protection

# Marks the protections that `protection=` chose, among those that only have settings.
CHOSEN = "_chosen"

Choice = str | Iterable[str] | Mapping[str, Mapping[str, Any]]


def build_protections(choice: Choice) -> tuple[Protection, ...]:
    """From one name, several, or a mapping of names to settings. They come back in name order."""
    if not isinstance(choice, Iterable):
        raise ConfigError(
            f"protection must be a name such as trainsdc or none, or a list, not {type(choice).__name__}."
        )
    names = [choice] if isinstance(choice, str) else list(choice)
    chosen = {}
    for name in names:
        if name not in (*BUNDLES, *PROTECTIONS.all()):
            raise ConfigError(unknown("protection", name, [*BUNDLES, *PROTECTIONS.all()]))
        settings = choice[name] if isinstance(choice, Mapping) else {}
        if not isinstance(settings, Mapping) or (settings and name in BUNDLES):
            raise ConfigError(f"protection.{name}={settings} is not valid. Settings go under one protection's name.")
        for part in BUNDLES.get(name, (name,)):
            if settings or part not in chosen:
                chosen[part] = build(PROTECTIONS[part], settings, f"protection.{part}.")
    return tuple(chosen[name] for name in sorted(chosen))
