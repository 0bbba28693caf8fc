"""How large an error in a product must be to be caught. It saves the curves as checker_recall.png and .csv."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import trainsdc
from checker import subjects
from checker.curves import plot_curves
from trainsdc.analysis.plots import save_figure
from trainsdc.checker.checks import same_bits
from trainsdc.data.tokenizer import BYTES

PRODUCTS = ("forward", "input_gradient", "weight_gradient")
TOKENS, BURST, LARGE = 40, 8, 0.1  # No weight has a side of 40, so the shape tells a weight's gradient.
SIZES = {"bf16": (0.002, 0.004, 0.006, 0.008, 0.011, 0.016, 0.022, 0.04), "fp32": tuple(np.geomspace(1e-6, 1.28e-4, 8))}
# Each model with its tokenizer, and the steps for each curve and for each shape of large error.
MODELS: dict[str, tuple[Callable[[], nn.Module], str, int, int]] = {
    "OLMo 2, width 96": (partial(subjects.small, "olmo2"), BYTES, 24, 40),
    "SmolLM2-135M, width 576": (partial(subjects.pretrained, subjects.SMOLLM2), subjects.SMOLLM2, 1, 1),
    "Qwen3, width 1024": (partial(subjects.slice_of, "qwen3_0_6b", 2), BYTES, 8, 7),
    "Llama, width 2048": (partial(subjects.slice_of, "llama3_2_1b", 1), BYTES, 8, 7),
}


@dataclass(frozen=True)
class Row:
    """`clean_bits` counts the steps whose gradient had them, of those in which every error was caught."""

    model: str
    errors: str
    forward: str
    input_gradient: str
    weight_gradient: str
    clean_bits: str = ""


class Device(TorchDispatchMode):
    """Spoils each product of the model's layers once, by a share of one row's length. It shares no code with `inject`.

    In a burst, the value's neighbours get errors too, of any size up to its own and of either sign.
    """

    def __init__(self, sizes: tuple[float, ...], burst: int, rng: np.random.Generator, incidents: list[Any]) -> None:
        super().__init__()
        self._sizes, self._burst, self._rng, self._incidents = sizes, burst, rng, incidents
        self._last: tuple[Any, ...] = (None, None)
        self._strikes: list[tuple[str, float, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.mm.default and any(a is not b for a, b in zip(args, self._last, strict=True)):
            self._last, size = args, self._rng.choice(self._sizes)
            forward = torch._C._current_autograd_node() is None
            product = PRODUCTS[0 if forward else 1 if len(result) == TOKENS else 2]
            self._strikes.append((product, size, len(self._incidents)))
            self._spoil(result, size)
        return result

    def outcomes(self) -> list[tuple[str, float, bool]]:
        """An error was caught if an incident came before the next product."""
        later = [count for *_, count in self._strikes[1:]] + [len(self._incidents)]
        return [(*strike, after > before) for (*strike, before), after in zip(self._strikes, later, strict=True)]

    def _spoil(self, result: Tensor, size: float) -> None:
        row = next(result[i] for i in self._rng.permutation(len(result)) if result[i].any())
        errors = np.append(self._rng.choice([-1, 1]), self._rng.uniform(-1, 1, self._burst - 1))
        values = row[self._rng.integers(len(row) - self._burst + 1) :][: self._burst]
        values.copy_(values + size * row.double().norm() * torch.from_numpy(errors))


def strike(
    model: nn.Module, tokenizer: str, dtype: str, sizes: tuple[float, ...], burst: int, steps: int
) -> tuple[list[tuple[str, float, bool]], list[bool]]:
    rng, outcomes, kept = np.random.default_rng([subjects.SEED, burst, steps, model.config.hidden_size]), [], []
    for _, batch in zip(range(steps), subjects.batches(1, TOKENS, tokenizer), strict=False):
        checker = trainsdc.Checker(model, sample=0)
        with Device(sizes, burst, rng, checker.incidents) as device, checker.step():
            gradients = subjects.passes(model, batch, dtype)
        outcomes += (new := device.outcomes())
        if all(caught for *_, caught in new):
            kept.append(same_bits(gradients, subjects.passes(model, batch, dtype)))
    return outcomes, kept


def injected(faults: int) -> Row:
    """One fault in a step, from `trainsdc.inject` with its defaults: 4 flipped bits in each of 10 values."""
    model, batch = subjects.small("olmo2"), next(subjects.batches(1, TOKENS))
    expected, outcomes, kept = subjects.passes(model, batch, "bf16"), [], []
    for seed in range(faults * len(PRODUCTS)):
        checker, product = trainsdc.Checker(model, sample=0), PRODUCTS[seed % len(PRODUCTS)]
        with trainsdc.inject(model, op="matmul", phase=product, seed=subjects.SEED + seed), checker.step():
            gradients = subjects.passes(model, batch, "bf16")
        outcomes.append((product, 0.0, bool(checker.incidents)))
        kept += [same_bits(gradients, expected)] * bool(checker.incidents)
    return row_of("OLMo 2, width 96", "trainsdc.inject", outcomes, kept)


def row_of(model: str, errors: str, outcomes: list[tuple[str, float, bool]], kept: list[bool]) -> Row:
    by_product = [[caught for kind, _, caught in outcomes if kind == product] for product in PRODUCTS]
    return Row(model, errors, *(f"{sum(hits)} of {len(hits)}" for hits in [*by_product, kept]))


def save(curves: dict[str, dict[str, list[tuple[str, float, bool]]]]) -> None:
    rows = [(dtype, name, *one[1:]) for dtype, models in curves.items() for name in models for one in models[name]]
    errors = pd.DataFrame(rows, columns=["dtype", "model", "size", "caught"])
    errors["model"] = pd.Categorical(errors["model"], MODELS)
    counts = errors.groupby(["dtype", "model", "size"], observed=True)["caught"].agg(errors="size", caught="sum")
    counts.to_csv("checker_recall.csv")
    save_figure(plot_curves(counts.reset_index()), Path("checker_recall.png"))


def run(quick: bool) -> Iterator[Row]:
    curves: dict[str, dict[str, list[tuple[str, float, bool]]]] = {dtype: {} for dtype in SIZES}
    for name, (build, tokenizer, curve_steps, steps) in list(MODELS.items())[: 1 if quick else None]:
        model = build()
        for errors, burst in (("one value, 10%", 1), ("burst, 10%", BURST)):
            yield row_of(name, errors, *strike(model, tokenizer, "bf16", (LARGE,), burst, 1 if quick else steps))
        for dtype, sizes in SIZES.items():
            curves[dtype][name] = strike(model, tokenizer, dtype, sizes, 1, 1 if quick else curve_steps)[0]
            missed = [
                max((x for p, x, hit in curves[dtype][name] if p == one and not hit), default=0) for one in PRODUCTS
            ]
            yield Row(name, f"largest missed, {dtype}", *(f"{size:.2g}" for size in missed))
    yield injected(1 if quick else 30)
    save(curves)
