"""The only code that touches hooks. At a site, writers run before readers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainsdc.injectors.attention import Visit, tap_attention
from trainsdc.injectors.errors import InjectionError, unknown
from trainsdc.injectors.families import FAMILIES, Attention, Location, Output, Stream
from trainsdc.injectors.sites import INSIDE_ATTENTION, MODULES, PHASES, Site

Reader = Callable[[Tensor], object]
Writer = Callable[[Tensor], Tensor | None]
Tap = AbstractContextManager[Any]


def recomputing() -> bool:
    """Whether this forward code is activation checkpointing's repeat, inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


class Taps:
    """The sites of one transformers model. A tap is a context manager, and leaves nothing behind."""

    def __init__(self, model: nn.Module) -> None:
        self.decoder = _find_decoder(model)
        self.family_name: str = self.decoder.config.model_type
        if self.family_name not in FAMILIES.all():
            raise InjectionError(unknown("model.family", self.family_name, FAMILIES.all(), "is not supported"))
        self.family = FAMILIES[self.family_name]
        self.blocks = list(self.decoder.get_submodule(self.family.blocks))
        self._fused = self.decoder.config._attn_implementation != "eager"

    @property
    def modules(self) -> list[str]:
        """The module names that can be tapped in this model, in the order of a forward pass."""
        hidden = INSIDE_ATTENTION if self._fused else ()
        return [name for name in MODULES if name in self.family.modules and name not in hidden]

    @property
    def checkpointing(self) -> bool:
        """Whether transformers' own activation checkpointing is on."""
        return any(getattr(block, "gradient_checkpointing", False) for block in self.blocks)

    def check(self, site: Site) -> None:
        if site.module not in MODULES:
            raise InjectionError(unknown("module", site.module, self.modules))
        if site.module not in self.family.modules:
            raise InjectionError(
                f"module={site.module} does not exist in the {self.family_name} family. "
                f"Choose from: {', '.join(self.modules)}."
            )
        if site.module not in self.modules:
            raise InjectionError(
                f"module={site.module} is inside fused attention, which never forms that tensor. Use "
                "model.attention=eager, or attn_implementation='eager' when loading a model yourself."
            )
        if site.layer not in range(len(self.blocks)):
            raise InjectionError(f"layer={site.layer} is out of range. Choose 0 to {len(self.blocks) - 1}.")
        if site.phase not in PHASES:
            raise InjectionError(unknown("phase", site.phase, PHASES))

    def read(self, site: Site, reader: Reader) -> Tap:
        """Shows `reader` the site's tensor once for each pass, after any writer."""

        def look(tensor: Tensor) -> None:
            if site.phase == "backward" or not recomputing():
                reader(tensor.detach())

        return self._attach(site, look, first=False)

    def write(self, site: Site, writer: Writer) -> Tap:
        """Replaces the site's values with what `writer` returns, unless that is None.

        `writer` must not change its argument. It also sees activation checkpointing's repeats, in which
        it has to do what it did the first time.
        """
        return self._attach(site, lambda tensor: writer(tensor.detach()), first=True)

    def read_attention_inputs(self, layer: int, reader: Callable[[dict[str, Any]], object]) -> Tap:
        """Shows `reader` the keyword arguments of a block's attention module, hidden_states among them."""
        return _read_arguments(self.attention(layer), reader)

    def read_block_input(self, layer: int, reader: Reader) -> Tap:
        return _read_arguments(self.blocks[layer], lambda inputs: reader(inputs["hidden_states"].detach()))

    def read_query_key(self, layer: int, reader: Callable[[dict[str, Any], Tensor, Tensor], object]) -> Tap:
        """Shows `reader` the attention module's inputs, and the Q and K that really enter attention."""
        seen: list[Any] = []

        def keep(tensor: Tensor) -> Tensor:
            if not recomputing():
                seen.append(tensor.detach())
                if len(seen) == 3:
                    reader(*seen)
                    seen.clear()
            return tensor

        stack = ExitStack()
        stack.enter_context(self.read_attention_inputs(layer, seen.append))
        for role in ("query", "key"):
            stack.enter_context(tap_attention(self.attention(layer), role, keep, first=False))
        return stack

    def around_forward(self, before: Callable[[], object], after: Callable[[Tensor], object]) -> Tap:
        """Calls `before` as a forward pass begins, and `after` with its last hidden state."""

        def on_enter(module: nn.Module, args: Any) -> None:
            before()

        def on_exit(module: nn.Module, args: Any, output: Any) -> None:
            after(output[0])

        stack = ExitStack()
        stack.enter_context(self.decoder.register_forward_pre_hook(on_enter))
        stack.enter_context(self.decoder.register_forward_hook(on_exit))
        return stack

    def attention(self, layer: int) -> nn.Module:
        return self.blocks[layer].get_submodule(self.family.attention)

    def _attach(self, site: Site, writer: Writer, first: bool) -> Tap:
        self.check(site)
        location = self.family.modules[site.module]

        def on_gradient(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                tensor.register_hook(writer)
            return tensor

        def on_value(tensor: Tensor) -> Tensor:
            values = writer(tensor)
            if values is None:
                return tensor
            # The stream is changed in place to reach both of its readers. Gradients pass straight through.
            target = tensor if isinstance(location, Stream) else tensor.clone()
            target.detach().copy_(values)
            return target

        return self._hook(site.layer, location, on_value if site.phase == "forward" else on_gradient, first)

    def _hook(self, layer: int, location: Location, visit: Visit, first: bool) -> Tap:
        if isinstance(location, Attention):
            return tap_attention(self.attention(layer), location.role, visit, first)
        module = self.blocks[layer].get_submodule(location.path)
        if isinstance(location, Output):
            return module.register_forward_hook(lambda _, args, output: visit(output), prepend=first)
        return module.register_forward_pre_hook(lambda _, args: (visit(args[0]), *args[1:]), prepend=first)


def _read_arguments(module: nn.Module, reader: Callable[[dict[str, Any]], object]) -> Tap:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not recomputing():
            reader({"hidden_states": args[0], **kwargs} if args else kwargs)

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def _find_decoder(model: nn.Module) -> Any:
    """The stack of blocks, beneath any head and any wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module.base_model
    raise InjectionError(
        f"{type(model).__name__} is not a transformers model, and contains none. "
        f"Supported families: {', '.join(FAMILIES.all())}."
    )
