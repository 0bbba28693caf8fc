"""What a silent hardware error does to an LLM training run, and what stops it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainsdc.errors import GuardError
    from trainsdc.injectors.errors import InjectionError
    from trainsdc.injectors.injection import inject
    from trainsdc.training.guard import Guard

# Imported on first use, so that commands which do not train start without torch.
_HOMES = {
    "Guard": "trainsdc.training.guard",
    "GuardError": "trainsdc.errors",
    "InjectionError": "trainsdc.injectors.errors",
    "inject": "trainsdc.injectors.injection",
}
__all__ = ["Guard", "GuardError", "InjectionError", "inject"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("trainsdc")
    if name not in _HOMES:
        raise AttributeError(f"module 'trainsdc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
