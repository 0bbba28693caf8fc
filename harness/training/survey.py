"""Every site's shape and type, from one forward pass that has no weights and does no arithmetic."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trainsdc.config.schema import ModelConfig, TrainConfig
from trainsdc.errors import ConfigError, brief, under_key
from trainsdc.injectors.sites import Site
from trainsdc.injectors.taps import Taps
from trainsdc.training.models import random_model
from trainsdc.training.precision import LOW_TYPES, Emulation


@dataclass(frozen=True)
class Survey:
    model: torch.nn.Module
    taps: Taps
    tensors: dict[tuple[int, str], Tensor]

    def tensor(self, site: Site) -> Tensor:
        """Without values. A gradient has the shape and type of its tensor."""
        self.taps.check(site)
        return self.tensors[site.layer, site.module]


def survey_model(config: ModelConfig, train: TrainConfig) -> Survey:
    tensors: dict[tuple[int, str], Tensor] = {}
    low = LOW_TYPES.get(train.precision)
    try:
        with torch.device("meta"):
            model = random_model(config)
            tokens = torch.zeros(train.batch_size, train.seq_len, dtype=torch.int64)
            mask = torch.zeros(train.batch_size, 1, train.seq_len, train.seq_len)
        with under_key(""):
            taps = Taps(model)
        with ExitStack() as stack, torch.no_grad(), Emulation(low) if low else nullcontext():
            for layer in range(len(taps.blocks)):
                for module in taps.modules:
                    stack.enter_context(taps.read(Site(layer, module), partial(tensors.__setitem__, (layer, module))))
            model(input_ids=tokens, attention_mask=mask)
    except ConfigError:
        raise
    except Exception as error:  # A config can be inconsistent in ways that only a pass reveals.
        raise ConfigError(f"model={config.name} cannot run with this model.config: {brief(error)}.") from None
    if not taps.blocks:
        raise ConfigError(f"model={config.name} has no layers. Set model.config.num_hidden_layers to 1 or more.")
    return Survey(model, taps, tensors)
