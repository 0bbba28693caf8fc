"""The training step that the checkpoint, the clean runs and the faulted runs all take."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from trainsdc.config.schema import TrainConfig
from trainsdc.data.batches import Batches
from trainsdc.injectors.seeds import derive_seed, generator
from trainsdc.training.optimizer import build_optimizer, learning_rate
from trainsdc.training.passes import Context, Surround, run_passes
from trainsdc.training.precision import arithmetic


@dataclass(frozen=True)
class StepReport:
    global_step: int
    loss: float
    rank_losses: list[float]
    grad_norm: float
    lr: float
    skipped: bool
    seconds: float


def summation_order(replica: int, step: int, ranks: int) -> list[int]:
    """The only difference between clean runs, and the variation that a real all-reduce brings."""
    return generator("all_reduce", replica, step).permutation(ranks).tolist()


class Trainer:
    def __init__(self, model: nn.Module, batches: Batches, config: TrainConfig, replica: int = 0) -> None:
        self.model = model
        self.batches = batches
        self.config = config
        self.replica = replica
        self.parameters = list(model.parameters())
        self.optimizer = build_optimizer(model, config)
        self.scaler = torch.amp.GradScaler(config.device, enabled=config.precision == "fp16")
        self.global_step = 0

    def logits(self, tokens: Tensor) -> Tensor:
        with arithmetic(self.config.precision, self.config.device):
            return self.model(input_ids=tokens[:, :-1].to(self.config.device)).logits.float()

    def loss(self, tokens: Tensor) -> Tensor:
        targets = tokens[:, 1:].to(self.config.device)
        return nn.functional.cross_entropy(self.logits(tokens).flatten(0, 1), targets.flatten())

    def seed_dropout(self, context: Context) -> None:
        seed = derive_seed("dropout", self.config.seed, self.global_step, context.rank, context.microbatch)
        (torch.cuda if self.config.device == "cuda" else torch.default_generator).manual_seed(seed)

    def step(self, surround: Surround = lambda context: nullcontext()) -> StepReport:
        """One update. `surround` is entered around each microbatch's forward and backward pass."""
        started = time.perf_counter()
        config, step = self.config, self.global_step

        @contextmanager
        def seeded(context: Context) -> Iterator[None]:
            with surround(context):
                self.seed_dropout(context)
                yield

        ranks = {
            rank: [self.batches.microbatch(step, rank, index) for index in range(config.microbatches)]
            for rank in summation_order(self.replica, step, config.ranks)
        }
        losses = run_passes(self.parameters, self.loss, ranks, seeded, self.scaler.scale)
        lr = learning_rate(config, step)
        grad_norm, skipped = self._update(lr)
        self.global_step += 1
        with np.errstate(invalid="ignore"):
            rank_losses = np.array(list(losses.values()), dtype=np.float64).mean(axis=1)
            loss = float(rank_losses.mean())
        return StepReport(step, loss, rank_losses.tolist(), grad_norm, lr, skipped, time.perf_counter() - started)

    def _update(self, lr: float) -> tuple[float, bool]:
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        skipped = not math.isfinite(norm) and self.config.on_nonfinite == "skip"
        if not skipped:
            if self.config.clip is not None:
                nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip, norm, foreach=True)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.scaler.step(self.optimizer)
        # fp16's scaler drops an overflowed update by itself, and lowers its scale when it does.
        scale = self.scaler.get_scale()
        self.scaler.update()
        return float(norm), skipped or self.scaler.get_scale() < scale
