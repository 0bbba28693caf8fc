"""What a replay needs in order to be the same computation: the random state and the data."""

import copy
import random
from collections.abc import Iterable, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


class RandomState:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._host = torch.get_rng_state(), random.getstate(), np.random.get_state()
        self._gpus = {device: torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"}

    def restore(self) -> None:
        torch.set_rng_state(self._host[0])
        random.setstate(self._host[1])
        np.random.set_state(self._host[2])
        for device, state in self._gpus.items():
            torch.cuda.set_rng_state(state, device)


def spare_copy(data: Any) -> Any:
    """A copy of the tensors and their containers, for a loss_fn that pops a key or masks labels in place."""
    if isinstance(data, Tensor):
        return data if data.requires_grad else data.clone()
    if isinstance(data, MutableMapping):
        spare = copy.copy(data)
        spare.update({key: spare_copy(value) for key, value in data.items()})
        return spare
    if type(data) in (list, tuple):
        return type(data)(spare_copy(item) for item in data)
    if isinstance(data, tuple) and hasattr(data, "_make"):
        return data._make(spare_copy(item) for item in data)
    if is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in fields(data):
            object.__setattr__(record, field.name, spare_copy(getattr(data, field.name)))
        return record
    return data
