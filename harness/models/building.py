"""Stock transformers models, from a config or from pretrained weights."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import RopeParameters

from trainsdc.config.fields import check_keys
from trainsdc.config.schema import ModelConfig, TrainConfig
from trainsdc.errors import ConfigError
from trainsdc.injectors.errors import one_line, unknown_choice
from trainsdc.injectors.modules.families import FAMILIES
from trainsdc.injectors.seeds import derive_seed
from trainsdc.models.fp8 import convert_to_fp8
from trainsdc.models.precision import arithmetic

_ATTENTION = {"eager": "eager", "fused": "sdpa"}


def architecture(model: ModelConfig) -> Any:
    """The transformers config, with `model.config` applied."""
    FAMILIES.all()  # A plug-in may add its architecture to transformers as it is imported.
    if model.family in FAMILIES.plugins() and (problem := FAMILIES.problem(model.family)):
        raise ConfigError(problem)
    if model.family and model.family not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            unknown_choice("model.family", model.family, FAMILIES.names(), "is not an architecture of transformers")
        )
    try:
        if model.path:
            base = AutoConfig.from_pretrained(model.path, revision=model.revision, trust_remote_code=False)
        else:
            base = AutoConfig.for_model(model.family)
        own = base.to_dict()
        check_keys(model.config, sorted({*own, *base.attribute_map}), "model.config.")
        if isinstance(rope := model.config.get("rope_parameters"), dict):
            _check_rope(rope, own.get("rope_parameters") or {}, "model.config.rope_parameters.")
        # A family's other defaults are left out, since some follow from the keys that change.
        kept = {key: value for key, value in own.items() if model.path or key in model.config}
        settings = _overlaid(kept, copy.deepcopy(model.config))
        return type(base).from_dict(settings | {"use_cache": False})
    except ConfigError:
        raise
    except Exception as error:  # transformers and its validators raise many types.
        source = f"model.path={model.path}" if model.path else f"model.config of {model.name}"
        raise ConfigError(f"{source} is not a valid model: {one_line(error)}.") from None


def _check_rope(given: dict[str, Any], own: dict[str, Any], prefix: str) -> None:
    """Some models have a set for each type of layer, and ignore a key that stands beside those."""
    by_layer = [key for key, value in own.items() if isinstance(value, dict)]
    check_keys(given, by_layer or sorted({*RopeParameters.__annotations__, *own}), prefix)
    for key in given.keys() & by_layer:
        _check_rope(given[key], own[key], f"{prefix}{key}.")


def _overlaid(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A change to one nested key keeps the others."""
    nested = (key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict))
    return base | changes | {key: _overlaid(base[key], changes[key]) for key in nested}


class WithoutRandomWeights(TorchFunctionMode):
    """Leaves out the draws for parameters, which take most of the time of building a model. Buffers are as usual."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = (kwargs or {}).get("tensor")
        if func.__name__ in ("normal_", "kaiming_uniform_") and isinstance(target, nn.Parameter):
            return target
        return func(*args, **kwargs or {})


def random_model(model: ModelConfig, experts: str = "eager") -> Any:
    config = architecture(model)
    return AutoModelForCausalLM.from_config(
        config,
        attn_implementation=_ATTENTION[model.attention],
        experts_implementation=experts if hasattr(config, "num_experts_per_tok") else None,
        dtype=torch.float32,
        trust_remote_code=False,
    )


def pretrained_model(model: ModelConfig) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        loaded, report = AutoModelForCausalLM.from_pretrained(
            model.path,
            revision=model.revision,
            config=architecture(model),
            attn_implementation=_ATTENTION[model.attention],
            experts_implementation="eager",
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        raise ConfigError(f"model.path={model.path} cannot be loaded from safetensors: {one_line(error)}.") from None
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(
            f"model.path={model.path} lacks {len(missing)} of the model's tensors, such as {missing[0]}, which "
            "would start random. Give the whole checkpoint of a causal language model."
        )
    head, embedding = loaded.get_output_embeddings(), loaded.get_input_embeddings()
    if getattr(loaded.config, "tie_word_embeddings", False) and head and head.weight is not embedding.weight:
        raise ConfigError(
            f"model.path={model.path} says that its head is tied to its embedding, but holds two different matrices. "
            "Set model.config.tie_word_embeddings=false."
        )
    for parameter in loaded.parameters():
        parameter.data = parameter.data.clone()  # Out of the mapped file, whose alignment can change bits.
    return loaded


def build_model(model: ModelConfig, train: TrainConfig, pretrained: bool) -> Any:
    """In training mode, on the run's device. Random weights are drawn on the CPU, the same everywhere."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed("weights", train.seed))
        built = pretrained_model(model) if pretrained else random_model(model)
    if train.precision == "fp8":
        convert_to_fp8(built, train.device)
    if train.activation_checkpointing:
        # The second name is the only one in older versions of transformers.
        enable = getattr(built, "activation_checkpointing_enable", None) or built.gradient_checkpointing_enable
        enable(
            {
                "use_reentrant": False,
                "context_fn": lambda: (nullcontext(), arithmetic(train.precision, train.device)),
            }
        )
    return built.to(train.device).train()
