import importlib
import pkgutil
from typing import Generic, TypeVar

from trainsdc.injectors.errors import InjectionError, unknown

T = TypeVar("T")


class Registry(Generic[T]):
    """Things chosen by name. Every file of `package` is imported on first use, and adds its own."""

    def __init__(self, kind: str, package: str) -> None:
        self._kind = kind
        self._package = package
        self._entries: dict[str, T] = {}
        self._discovered = False

    def add(self, name: str, entry: T) -> T:
        if name in self._entries:
            raise InjectionError(f"The {self._kind} name {name!r} is registered twice. Rename one of them.")
        self._entries[name] = entry
        return entry

    def all(self) -> dict[str, T]:
        if not self._discovered:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._discovered = True
        return dict(sorted(self._entries.items()))

    def __getitem__(self, name: str) -> T:
        entries = self.all()
        if name not in entries:
            raise InjectionError(unknown(self._kind, name, entries))
        return entries[name]
