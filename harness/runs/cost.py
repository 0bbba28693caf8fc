"""Estimates of what a run takes, from the shapes of its model's tensors."""

from dataclasses import dataclass

from trainsdc.config.schema import RecoveryConfig, TrainConfig
from trainsdc.host import available_cores, available_memory
from trainsdc.injectors.modules.sites import INSIDE_ATTENTION
from trainsdc.models.shapes import ModelShapes

PROCESS_BYTES = 400e6


@dataclass(frozen=True)
class Cost:
    """The memory is that of one worker: in all, and the part that is on the host."""

    parameters: int
    step_flops: float
    memory_bytes: float
    host_bytes: float


def estimate(
    shapes: ModelShapes, train: TrainConfig, recovery: RecoveryConfig | None = None, screened: bool = False
) -> Cost:
    shape = shapes.taps.decoder.config
    parameters = sum(p.numel() for p in shapes.model.parameters())
    # A multiply costs 2 FLOPs for each weight and token forward, and 4 backward. Attention has two more.
    matrices = [p for block in shapes.taps.blocks for p in block.parameters() if p.ndim >= 2]
    weights = sum(
        p.numel() if p.ndim == 2 else p[0].numel() * getattr(shape, "num_experts_per_tok", len(p)) for p in matrices
    )
    contexts = sum(t.shape[-1] for (_, module), t in shapes.tensors.items() if module == "attn_context")
    per_token = 6 * (weights + shape.vocab_size * shape.hidden_size + 2 * contexts * train.seq_len)
    # In fp32: weights, their rounded copy, two gradients and two moments.
    training = 4 * 6 * parameters + _pass_bytes(shapes, train)
    # A screen keeps the clean update's weights and second moment, and a gradient for each rank and microbatch.
    training += 4 * (train.ranks + train.microbatches) * parameters * screened
    # Room to load a checkpoint, and the weights and moments of each one that recovery keeps in memory.
    kept = min(recovery.ram_keep, 1 + train.steps // recovery.ram_every) if recovery else 0
    host = PROCESS_BYTES + 4 * (2 + 3 * kept) * parameters
    return Cost(
        parameters, per_token * train.tokens_per_step, host + training, host + training * (train.device == "cpu")
    )


def _pass_bytes(shapes: ModelShapes, train: TrainConfig) -> float:
    """The tuned mode's factors are fitted to the counts of scripts/benchmarks/calls.py."""
    layers = len(shapes.taps.blocks)
    logits = shapes.taps.decoder.config.vocab_size * train.batch_size * train.seq_len
    compiled = train.compiled_layers(layers)
    eager = sum(tensor.numel() for (layer, _), tensor in shapes.tensors.items() if layer not in compiled)
    if train.activation_checkpointing:
        eager = 2 * eager // layers
    if train.mode != "tuned":
        return 4 * train.microbatches_per_pass * (1.5 * eager + 4 * logits)
    fused = sum(
        tensor.numel()
        for (layer, module), tensor in shapes.tensors.items()
        if layer in compiled and module not in INSIDE_ATTENTION
    )
    width = 2 if train.precision in ("bf16", "fp16") else 4
    return train.microbatches_per_pass * width * (1.4 * eager + 0.7 * fused + 2 * logits)


def affordable_workers(threads: int, memory_bytes: float) -> int:
    """As many as the cores and the memory that this process may use have room for."""
    return max(1, min(available_cores() // threads, int(available_memory() // memory_bytes)))
