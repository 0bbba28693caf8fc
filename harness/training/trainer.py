"""The training step that the checkpoint, the clean runs and the faulted runs all take."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainsdc.compiler.replay import Compiled, require_same_bits
from trainsdc.config.schema import TrainConfig
from trainsdc.data.batches import Batches
from trainsdc.distributed.communicator import Communicator
from trainsdc.distributed.rank_map import RankMap
from trainsdc.guard.passes import PassWrapper
from trainsdc.guard.step import GuardedStep, Outcome, StepCost
from trainsdc.injectors.context import UPDATE, Context
from trainsdc.injectors.modules.hooks import is_tapped
from trainsdc.injectors.seeds import derive_seed, generator
from trainsdc.models.optimizer import build_optimizer, learning_rate
from trainsdc.models.precision import arithmetic
from trainsdc.protections import Protection
from trainsdc.protections.evidence import mean
from trainsdc.protections.reductions import peak
from trainsdc.training.tuned import TunedPath


@dataclass(frozen=True)
class StepReport:
    global_step: int
    outcome: Outcome
    cost: StepCost
    grad_norm: float
    lr: float
    k: int
    skipped: bool
    seconds: float
    compiled: bool


def summation_order(replica: int, step: int, ranks: int) -> list[int]:
    """The only difference between clean runs, and the variation that a real all-reduce brings."""
    return generator("all_reduce", replica, step).permutation(ranks).tolist()


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        config: TrainConfig,
        replica: int = 0,
        communicator: Communicator | None = None,
    ) -> None:
        self.model = model
        self.batches = batches
        self.config = config
        self.replica = replica
        self.communicator = communicator or Communicator()
        self.rank_map = RankMap.round_robin(
            config.ranks, config.ranks if self.communicator.size == 1 else min(config.ranks, self.communicator.size)
        )
        self.parameters = list(model.parameters())
        self.optimizer = build_optimizer(model, config)
        self.scaler = torch.amp.GradScaler(config.device, enabled=config.precision == "fp16")
        self.scaler.scale(torch.zeros((), device=config.device))  # It sets itself up so, and a spare runs no pass.
        self.global_step = 0
        self._modules = list(model.modules())
        self._compiled: Compiled | None = None
        self.protect([])
        self._tuned = TunedPath(model, config) if config.mode == "tuned" else None
        if self._tuned:
            with self._tuned.compiling():
                self._warm_up()

    @property
    def writer(self) -> int:
        """The process that writes to the store: the first that computes a rank."""
        return min(self.rank_map.device_of) if self.communicator.size > 1 else 0

    @property
    def writes(self) -> bool:
        return self.communicator.index == self.writer

    def protect(self, protections: Iterable[Protection], cross_check: float | None = None) -> None:
        chosen = {part.name: asdict(part) for part in protections}
        merged = self.config.merges_microbatches
        self.guard = GuardedStep(self.model, chosen, self.optimizer, self.scaler, cross_check, merged)

    def compile(self) -> None:
        """From now on, a pass without taps is a replay. Raises UncompilableError if this model's cannot be."""
        example = self._example()[:, :-1]
        compiled = Compiled(self._stock_logits, self.parameters, example)
        with self.evaluating():  # It serves for that too.
            require_same_bits([compiled(example)], [self._stock_logits(example)])
        self._compiled = compiled

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()

    def weights_are_finite(self) -> bool:
        return bool(torch.stack([peak(parameter.detach()) for parameter in self.parameters]).isfinite().all())

    def logits(self, tokens: Tensor) -> Tensor:
        forward = self._compiled if self._compiled and not is_tapped(self._modules) else self._stock_logits
        return forward(tokens[:, :-1].to(self.config.device, non_blocking=True))

    def loss(self, tokens: Tensor) -> Tensor:
        targets = tokens[:, 1:].to(self.config.device, non_blocking=True)
        return nn.functional.cross_entropy(self.logits(tokens).flatten(0, 1), targets.flatten())

    def pass_tokens(self, context: Context) -> Tensor:
        """The rows of that pass of the next step."""
        indices = range(self.config.microbatches) if context.microbatch is None else [context.microbatch]
        return torch.cat([self.batches.microbatch(self.global_step, context.rank, index) for index in indices])

    def place_in_pass(self, rank: int, microbatch: int) -> tuple[int, int]:
        """In the next step: the rank whose pass holds that microbatch, and how many lie before it there."""
        if not self.config.packs_ranks:
            return rank, microbatch if self.config.merges_microbatches else 0
        turn = summation_order(self.replica, self.global_step, self.config.ranks).index(rank)
        return 0, turn * self.config.microbatches + microbatch

    def seed_dropout(self, context: Context) -> None:
        seed = derive_seed("dropout", self.config.seed, self.global_step, context.rank, context.microbatch or 0)
        (torch.cuda if self.config.device == "cuda" else torch.default_generator).manual_seed(seed)

    def step(self, wrap_pass: PassWrapper = lambda context: nullcontext()) -> StepReport:
        """`wrap_pass` is entered around each microbatch's forward and backward pass, the sum and the update."""
        started = time.perf_counter()
        step = self.global_step
        lr, k = learning_rate(self.config, step), self.guard.loss_exponent
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        ranks, seeded = self._ranks(step), self._seeded(wrap_pass)
        if self.config.packs_ranks:
            outcome, cost = self._run_packed(ranks, seeded)
        else:
            outcome, cost = self.guard.run(self._pass_loss, ranks, self.communicator, self.rank_map, seeded)
        grad_norm, skipped = self._update(wrap_pass, outcome) if outcome.accepted else (math.nan, True)
        self.global_step += 1
        seconds = time.perf_counter() - started
        return StepReport(step, outcome, cost, grad_norm, lr, k, skipped, seconds, compiled=bool(self._compiled))

    def recompute(self, work: Sequence[tuple[int, int]], wrap_pass: PassWrapper) -> list[str]:
        """The digest of the next step's gradient, for each (rank, device) pair. It changes nothing."""
        with self.guard.executing(
            self._pass_loss, self._ranks(self.global_step), self.communicator, self._seeded(wrap_pass)
        ) as executor:
            return executor.recompute(work)

    def loss_at(self, step: int) -> float:
        """What the present weights make of that step's batch."""
        batches = self._ranks(step).values() if self.writes else ()
        with self.evaluating():
            losses = [float(self.loss(tokens)) for batch in batches for tokens in batch]
        return self.communicator.all_gather(mean(losses) if self.writes else math.nan)[self.writer]

    def _run_packed(self, ranks: dict[int, list[Tensor]], wrap_pass: PassWrapper) -> tuple[Outcome, StepCost]:
        """As one rank. Its rows are in the order of summation, which is then that of the terms of every gradient."""
        losses: list[Tensor] = []

        def pass_loss(microbatches: list[Tensor]) -> Tensor:
            losses.append(self._pass_loss(microbatches))
            return losses[0]

        pack = {0: [tokens for microbatches in ranks.values() for tokens in microbatches]}
        outcome, cost = self.guard.run(pass_loss, pack, self.communicator, RankMap.round_robin(1, 1), wrap_pass)
        by_rank = dict(zip(ranks, losses[0].view(len(ranks), -1).tolist(), strict=True))
        rank_losses = [mean(by_rank[rank]) for rank in sorted(ranks)]
        return replace(outcome, loss=mean(rank_losses), rank_losses=rank_losses), cost

    def _example(self) -> Tensor:
        """Rows of the shape that a pass takes."""
        return self.batches.microbatch(0, 0, 0).repeat(self.config.microbatches_per_pass, 1)

    def _warm_up(self) -> None:
        """One pass compiles everything, so that no step's time or timeout includes that."""
        microbatches = [self.batches.microbatch(0, 0, 0)] * self.config.microbatches
        self._pass_loss(microbatches if self.config.merges_microbatches else microbatches[0]).sum().backward()
        self.model.zero_grad()

    def _pass_loss(self, batch: Any) -> Tensor:
        """Of one microbatch, or of each of a list of them that are merged."""
        if not self.config.mode:
            return self.loss(batch)
        tokens = torch.cat(batch) if self.config.merges_microbatches else batch
        tokens = tokens.to(self.config.device, non_blocking=True)
        if self._tuned:
            losses = self._tuned.token_losses(self._head_output(tokens[:, :-1]), tokens[:, 1:])
        else:
            losses = nn.functional.cross_entropy(
                self.logits(tokens).flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
            )
        return losses.view(self.config.microbatches_per_pass, -1).mean(1)

    def _stock_logits(self, inputs: Tensor) -> Tensor:
        return self._head_output(inputs).float()

    def _head_output(self, inputs: Tensor) -> Tensor:
        with arithmetic(self.config.precision, self.config.device):
            return self.model(input_ids=inputs).logits

    def _ranks(self, step: int) -> dict[int, list[Tensor]]:
        return {
            rank: [self.batches.microbatch(step, rank, index) for index in range(self.config.microbatches)]
            for rank in summation_order(self.replica, step, self.config.ranks)
        }

    def _seeded(self, wrap_pass: PassWrapper) -> PassWrapper:
        @contextmanager
        def seeded(context: Context) -> Iterator[None]:
            with wrap_pass(context):
                self.seed_dropout(context)
                yield

        return seeded

    def _update(self, wrap_pass: PassWrapper, outcome: Outcome) -> tuple[float, bool]:
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        skipped = not math.isfinite(norm) and self.config.on_nonfinite == "skip"
        if not skipped:
            if self.config.clip is not None:
                nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip, norm, foreach=True)
            with wrap_pass(Context(UPDATE, 0, device=self.communicator.index)), self.guard.watching_update(outcome):
                self.scaler.step(self.optimizer)
        # fp16's scaler drops an overflowed update by itself, and lowers its scale when it does.
        scale = self.scaler.get_scale()
        self.scaler.update()
        return float(norm), skipped or self.scaler.get_scale() < scale
