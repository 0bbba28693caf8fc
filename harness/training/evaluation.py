"""Held-out evaluation, and how far apart the predictions of several sets of weights lie."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations, permutations

import torch
from torch import Tensor, nn

from trainsdc.analysis.stats.metrics import Comparison
from trainsdc.injectors.modules.layout import find_decoder
from trainsdc.models.weights import distance, set_weights, weights_of
from trainsdc.training.trainer import Trainer

Weights = Mapping[str, Tensor]

# A pass for KL has this many logits, or if that is more this many tokens, which repay reading a large model's weights.
PASS_LOGITS, PASS_TOKENS = 2**18, 128
# A twin with no more than this keeps them all, which spares each of its runs a pass over the held-out text.
KEPT_LOGITS = 2**21
# Those that are in float64 at once. A CPU is fastest on what fits its cache, and a GPU on few launches.
_CHUNK = {"cpu": 2**15, "cuda": 2**24}


@dataclass(frozen=True)
class Evaluation:
    """Some weights, their held-out perplexity, and the token that they predict at each held-out position."""

    weights: Weights
    ppl: float
    predictions: Tensor
    logits: Tensor | None = None  # Those that KL is computed from, if they were kept.


def evaluate(trainer: Trainer) -> Evaluation:
    """In the run's own precision. The weights are the trainer's, and no copy."""
    losses, predictions = [], []
    with trainer.evaluating():
        for tokens in trainer.batches.evaluation():
            logits = trainer.logits(tokens).flatten(0, 1)
            targets = tokens[:, 1:].flatten().to(logits.device)
            losses.append(nn.functional.cross_entropy(logits, targets, reduction="none").cpu())
            predictions.append(logits.argmax(dim=-1).cpu())
    return Evaluation(weights_of(trainer.model), float(torch.cat(losses).double().mean().exp()), torch.cat(predictions))


def compare(
    trainer: Trainer, runs: Sequence[Evaluation], twins: int | None = None
) -> dict[tuple[int, int], Comparison]:
    """By (i, j): run j, with run i as its twin, which any of the first `twins` may be.

    The model ends with the weights that it had.
    """
    names = [name for name, _ in trainer.model.named_parameters()]
    kl = _mean_kl(trainer, runs)
    return {
        (i, j): Comparison(
            ppl=run.ppl,
            delta_ppl=run.ppl - twin.ppl,
            top1=100 * float((run.predictions == twin.predictions).double().mean()),
            weight_l2=distance(run.weights, twin.weights, names),
            kl=kl[i, j],
            positions=len(run.predictions),
        )
        for (i, twin), (j, run) in permutations(enumerate(runs), 2)
        if i < (twins or len(runs))
    }


def logits_to_keep(trainer: Trainer, positions: int) -> Tensor | None:
    if positions * vocabulary(trainer) > KEPT_LOGITS:
        return None
    with trainer.evaluating():
        return torch.cat([_fp32_logits(trainer, inputs) for inputs in _inputs(trainer)])


def vocabulary(trainer: Trainer) -> int:
    return find_decoder(trainer.model).config.vocab_size


def pass_rows(trainer: Trainer) -> int:
    return max(1, max(PASS_TOKENS, PASS_LOGITS // vocabulary(trainer)) // trainer.config.seq_len)


def sum_kl(logits: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> Tensor:
    """For each pair (p, q): KL(p || q) and KL(q || p), summed over the rows.

    The usual terms, p log(p / q), are of the first order in the difference and cancel, which leaves rounding noise of
    either sign. Adding q - p, whose sum is 0, makes each term of the second order, and none negative.
    """
    sums = logits[0].new_zeros(len(pairs), 2, dtype=torch.float64)
    rows = max(1, _CHUNK[sums.device.type] // logits[0].shape[-1])
    for chunks in zip(*(one.split(rows) for one in logits), strict=True):
        # Some models rule a token out with a logit of minus infinity.
        logs = [chunk.double().log_softmax(-1).clamp_min_(torch.finfo(torch.float32).min) for chunk in chunks]
        shares = [log.exp() for log in logs]
        for total, (i, j) in zip(sums, pairs, strict=True):
            p, q, gap = shares[i], shares[j], logs[j] - logs[i]
            rise = gap.abs().neg_().expm1_().copysign_(gap).mul_(torch.maximum(p, q))  # q - p, with no cancellation.
            total += torch.stack([(rise - p * gap).clamp_min_(0).sum(), (q * gap - rise).clamp_min_(0).sum()])
    return sums


def _mean_kl(trainer: Trainer, runs: Sequence[Evaluation]) -> dict[tuple[int, int], float]:
    """The runs' weights take turns in the one model, batch by batch, so that no predictions pile up."""
    found = dict.fromkeys(permutations(range(len(runs)), 2), 0.0)
    pairs = [(i, j) for i, j in combinations(range(len(runs)), 2) if not _same(runs[i].weights, runs[j].weights)]
    if not pairs:
        return found
    sums, done = torch.zeros(len(pairs), 2, dtype=torch.float64, device=trainer.config.device), 0
    with trainer.evaluating(), _set_aside(trainer.model, [run.weights for run in runs]) as (own, held):
        for inputs in _inputs(trainer):
            logits = []
            for run, weights in zip(runs, held, strict=True):
                if run.logits is None:
                    set_weights(own, weights)
                    logits.append(_fp32_logits(trainer, inputs))
                else:
                    logits.append(run.logits[done : done + inputs.numel()].to(sums.device))
            sums += sum_kl(logits, pairs)
            done += inputs.numel()
    for (i, j), both in zip(pairs, (sums / done).tolist(), strict=True):
        found[i, j], found[j, i] = (kl if math.isfinite(kl) else math.inf for kl in both)
    return found


def _inputs(trainer: Trainer) -> Iterator[Tensor]:
    return (tokens[:, :-1].to(trainer.config.device) for tokens in trainer.batches.evaluation(pass_rows(trainer)))


def _fp32_logits(trainer: Trainer, inputs: Tensor) -> Tensor:
    """In bf16, a pass's own rounding would give nearly equal weights a KL of either 0 or about 1e-5."""
    return trainer.model(input_ids=inputs).logits.flatten(0, 1)


def _same(these: Weights, those: Weights) -> bool:
    return all(torch.equal(tensor.cpu(), those[name].cpu()) for name, tensor in these.items())


@contextmanager
def _set_aside(model: nn.Module, versions: Sequence[Weights]) -> Iterator[tuple[Weights, list[Weights]]]:
    """The model's weights, which are put back afterwards, and the versions on its device but apart from those."""
    model.zero_grad()  # The gradients make room.
    own = weights_of(model)
    aside = {name: tensor.clone() for name, tensor in own.items()}

    def held(name: str, tensor: Tensor) -> Tensor:
        return aside[name] if tensor.data_ptr() == own[name].data_ptr() else tensor.to(own[name].device)

    try:
        yield own, [{name: held(name, weights[name]) for name in own} for weights in versions]
    finally:
        set_weights(own, aside)
