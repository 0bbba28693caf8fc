"""The fault-free cost of each protection, interleaved with the unprotected step on the same model.

.venv/bin/python scripts/benchmarks/overhead.py [tiny] [qwen3_0_6b] [llama3_2_1b]
"""

import argparse
import gc
import math
import random

import numpy as np
from scipy import stats

from trainsdc import Guard
from trainsdc.cli.output import print_rows
from trainsdc.config.compose import compose_runs
from trainsdc.data.batches import Batches
from trainsdc.protections import BUNDLES
from trainsdc.runs.cost import estimate
from trainsdc.training.environment import describe_environment, make_repeatable
from trainsdc.training.models import build_model
from trainsdc.training.survey import Survey
from trainsdc.training.trainer import Trainer

# Two real layers, in fp32: emulated bf16 would add a cost for each weight that no real run pays.
WIDE = "model.config.num_hidden_layers=2 model.config.vocab_size=256 train.precision=fp32 train.threads=2"
SHORT = "train.ranks=3 train.batch_size=1 train.seq_len=256 train.lr=5e-5"
SIZES = {
    "tiny": ("", 100),
    "qwen3_0_6b": (f"model=qwen3_0_6b {WIDE} {SHORT}", 12),
    "llama3_2_1b": (f"model=llama3_2_1b {WIDE} {SHORT}", 8),
}
ARMS = ("none", "control", *BUNDLES["trainsdc"], "trainsdc")


def make_guards(trainer: Trainer, rounds: int) -> dict[str, Guard]:
    """Past their calibration. Replays are no part of this cost, so alpha is too high for any."""
    settings = {
        "qk_recompute": {},
        "residual_guard": {"window": 2, "calibration_steps": 3, "alpha": 1e9},
        "exponent_scaling": {"interval": min(25, rounds)},
    }
    chosen = {"control": (), **BUNDLES}
    guards = {arm: Guard(trainer.model, {name: settings[name] for name in chosen.get(arm, [arm])}) for arm in ARMS}
    trainer.guard = guards["trainsdc"]
    while trainer.guard.inactive:
        trainer.step()
    for guard in guards.values():
        guard.load_state_dict(trainer.guard.state_dict())
    return guards


def measure(size: str, overrides: list[str], rounds: int) -> None:
    [config] = compose_runs([*SIZES[size][0].split(), *overrides])
    train = config.train
    make_repeatable(train)
    tokens = np.random.default_rng(0).integers(256, size=1_000_000)
    trainer = Trainer(build_model(config.model, train, pretrained=False), Batches(tokens, tokens, train), train)
    guards, order = make_guards(trainer, rounds), random.Random(0)
    seconds: dict[str, list[float]] = {arm: [] for arm in ARMS}
    gc.freeze()
    for _ in range(rounds):
        for arm in order.sample(ARMS, len(ARMS)):
            trainer.guard = guards[arm]
            report = trainer.step()
            assert not report.outcome.replays
            seconds[arm].append(report.seconds)

    plain = np.array(seconds["none"])
    overheads = {arm: 100 * (np.array(seconds[arm]) - plain) / plain.mean() for arm in ARMS[1:]}
    halves = {arm: stats.t.ppf(0.975, rounds - 1) * o.std(ddof=1) / math.sqrt(rounds) for arm, o in overheads.items()}
    noise = abs(overheads["control"].mean()) + halves["control"]
    qk = sum(p.numel() for name, p in trainer.model.named_parameters() if ".q_proj." in name or ".k_proj." in name)
    share = 100 * 2 * qk * train.tokens_per_step / estimate(Survey(config.model, train), train).step_flops
    print(f"\n{size}: {rounds} rounds of {plain.mean():.3f} s steps on {describe_environment(train.device)['device']}")
    print(f"Q/K share of the FLOPs {share:.2f}%; goal for all three {1.25 * share + 1:.2f}%; noise {noise:.1f}%")
    rows = [
        {
            "protection": arm,
            "overhead": f"{o.mean():+.1f}%",
            "95% interval": f"[{o.mean() - halves[arm]:+.1f}, {o.mean() + halves[arm]:+.1f}]",
            "": "unresolved" if abs(o.mean()) <= max(noise, halves[arm]) and arm != "control" else "",
        }
        for arm, o in overheads.items()
    ]
    print_rows(rows, list(rows[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="SIZE | KEY=VALUE")
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    for size in [word for word in args.words if word in SIZES] or SIZES:
        measure(size, [word for word in args.words if word not in SIZES], args.rounds or SIZES[size][1])
