"""A trainer's state as safetensors files in a record."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trainsdc.analysis.records import WEIGHTS, Record
from trainsdc.store.store import Draft
from trainsdc.training.optimizer import MOMENTS
from trainsdc.training.trainer import Trainer

OPTIMIZER = "optimizer.safetensors"


def save_tensors(draft: Draft, name: str, tensors: dict[str, Tensor]) -> None:
    with draft.file(name) as path:
        path.touch()
        mode = path.stat().st_mode
        save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
        path.chmod(mode)  # safetensors makes its files private, which would lock colleagues out of a store.


def save_weights(draft: Draft, model: nn.Module) -> None:
    save_tensors(draft, WEIGHTS, dict(model.named_parameters()))


def save_state(draft: Draft, trainer: Trainer) -> dict[str, Any]:
    """Writes the tensors, and returns the rest for the record. The step fixes the schedule and the data."""
    save_weights(draft, trainer.model)
    moments = {
        f"{name}/{key}": tensor
        for name, parameter in trainer.model.named_parameters()
        for key, tensor in trainer.optimizer.state.get(parameter, {}).items()
    }
    save_tensors(draft, OPTIMIZER, moments)
    return {"global_step": trainer.global_step, "scaler": trainer.scaler.state_dict()}


def load_state(record: Record, trainer: Trainer) -> None:
    with _opened(record.file(WEIGHTS)) as weights, _opened(record.file(OPTIMIZER)) as moments:
        saved = set(moments.keys())
        for name, parameter in trainer.model.named_parameters():
            parameter.detach().copy_(weights.get_tensor(name))
            if f"{name}/step" in saved:
                set_moments(trainer, parameter, {key: moments.get_tensor(f"{name}/{key}") for key in MOMENTS})
    trainer.global_step = record.content["global_step"]
    trainer.scaler.load_state_dict(record.content["scaler"])


def set_moments(trainer: Trainer, parameter: nn.Parameter, moments: dict[str, Tensor]) -> None:
    trainer.optimizer.state[parameter] = {
        key: tensor.to(parameter.device, torch.float32, copy=True) for key, tensor in moments.items()
    }


def weight_distance(model: nn.Module, reference: Path) -> float:
    """The L2 distance of all weights from those in a file, as a percentage of the file's norm."""
    apart = size = 0.0
    with _opened(reference) as weights:
        for name, parameter in model.named_parameters():
            theirs = weights.get_tensor(name).double()
            apart += float((parameter.detach().cpu().double() - theirs).square().sum())
            size += float(theirs.square().sum())
    return 100 * (apart / size) ** 0.5


def _opened(path: Path) -> Any:
    return safe_open(path, framework="pt")
