"""A family says where each module name lives in one transformers architecture."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainsdc.injectors.registry import Registry


@dataclass(frozen=True)
class Output:
    """The output of the submodule at `path` in a block. The empty path is the block itself."""

    path: str


@dataclass(frozen=True)
class Input:
    """The first argument of the submodule at `path`, which is its only reader."""

    path: str


@dataclass(frozen=True)
class Stream:
    """The first argument of the submodule at `path`, which the residual connection reads too."""

    path: str


@dataclass(frozen=True)
class Attention:
    """A tensor of the attention function: query, key, value, logits or weights."""

    role: str


Location = Output | Input | Stream | Attention


@dataclass(frozen=True)
class Family:
    modules: Mapping[str, Location]
    blocks: str = "layers"
    attention: str = "self_attn"


FAMILIES: Registry[Family] = Registry("model.family", __name__)
