import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from trainsdc.analysis.stats.exponent_risk import CODES, LARGEST_K, LARGEST_SEARCHED, ExponentProfile
from trainsdc.errors import GuardError
from trainsdc.injectors.bits import raw_bits
from trainsdc.injectors.context import Context
from trainsdc.injectors.modules.sites import Site
from trainsdc.protections import Alarm, Protection, register_protection
from trainsdc.protections.evidence import Attempt, Gradient
from trainsdc.protections.reductions import peak

if TYPE_CHECKING:
    from trainsdc.injectors.modules.taps import Taps

log = logging.getLogger(__name__)

SAMPLE = 16_384
PROVING_STEPS = 100
_NOT_IN_FP16 = (
    "exponent_scaling cannot work in fp16, or beside a gradient scaler, which sets the scale itself. Use bf16 or "
    "fp32, or protection=[qk_recompute,residual_guard]."
)


@register_protection
@dataclass
class ExponentScaling(Protection):
    """Scales the backward pass by 2^k, so that a flipped exponent bit tends to shrink a gradient."""

    name = "exponent_scaling"
    needs_family, runs_eagerly = False, True
    k: int | Literal["auto"] = "auto"
    interval: int = 25
    # The bits that faults are assumed to flip. No k in the searched range helps against bit 7, the top one.
    exponent_bits: tuple[int, ...] = (0, 1, 2, 3, 4, 5, 6)

    def __post_init__(self) -> None:
        if self.k != "auto" and not 0 <= self.k <= LARGEST_K:
            raise GuardError(f"k={self.k} is out of range. Choose 0 to {LARGEST_K}, or auto.")
        if self.interval < 1:
            raise GuardError(f"interval={self.interval} is not valid. Give 1 or more steps.")
        if not self.exponent_bits or not set(self.exponent_bits) <= set(range(7)):
            raise GuardError(f"exponent_bits={list(self.exponent_bits)} is not valid. List numbers from 0 to 6.")

    def attach(self, taps: "Taps", loss_scaler: bool) -> None:
        if loss_scaler:
            raise GuardError(_NOT_IN_FP16)
        self._taps = taps
        linear = [name for name in taps.modules if name.endswith("_proj")]
        self._sites = [Site(layer, name, "backward") for layer in range(len(taps.blocks)) for name in linear]
        parts = [] if linear else [part for block in taps.blocks or [taps.model] for part in block.modules()]
        self._unnamed = [part for part in parts if _multiplies(part)]
        self._held: int | None = None
        self._profile: ExponentProfile | None = None
        self._age = 0

    def begin(self, microbatches: Mapping[int, int]) -> None:
        self._sampling = self._held is None or (self.k == "auto" and self._age + 1 >= self.interval)
        self._codes: list[Tensor] = []
        self._peaks: list[Tensor] = []

    @contextmanager
    def watch(self, context: Context) -> Iterator[None]:
        with ExitStack() as stack:
            for site in self._sites if self._sampling else ():
                stack.enter_context(self._taps.read(site, self._sample))
            for layer in self._unnamed if self._sampling else ():
                stack.enter_context(self._taps.follow(layer, "output", lambda _: self._sample))
            yield
        if self._sampling and not self._codes:
            raise GuardError(
                "exponent_scaling saw no gradient inside the guarded model's blocks, so it protects nothing. Train "
                "some of their parameters, or leave it out."
            )

    def measure(self, rank: int, gradient: Gradient) -> tuple[dict[int, int], float] | None:
        """How often each exponent code was sampled, and the largest magnitude."""
        if not self._sampling:
            return None
        codes, counts = torch.cat(self._codes).cpu().unique(return_counts=True)
        largest = float(torch.stack(self._peaks).max())
        self._codes, self._peaks = [], []
        return dict(zip(codes.tolist(), counts.tolist(), strict=True)), largest

    def alarms(self, attempt: Attempt) -> list[Alarm]:
        self._samples = list(attempt.measured.values())
        return []

    def accept(self, gradient: Gradient) -> None:
        gradients = list(gradient.tensors.values())
        self._age += 1
        if self._near_overflow and self._held and not torch.stack([peak(g) for g in gradients]).isfinite().all():
            if self._age <= PROVING_STEPS:
                raise GuardError(
                    f"exponent_scaling's k={self.k} overflows this model's clean gradients. Choose a lower k, or auto."
                )
            log.warning("A gradient is not finite under exponent_scaling's k=%s: a fault, or k itself.", self.k)
        if self._sampling and (profile := self._profile_of(gradients)):
            self._adopt(profile)
            self._age = 0

    @property
    def loss_exponent(self) -> int:
        return self._held or 0

    @property
    def inactive_because(self) -> str | None:
        return "measuring the gradients of a first step" if self._held is None else None

    def calibrator(self) -> Self:
        return replace(self, k=self.k if self._near_overflow else "auto", interval=ExponentScaling.interval)

    @property
    def calibration_length(self) -> int:
        return 1 + PROVING_STEPS * self._near_overflow

    @property
    def _near_overflow(self) -> bool:
        """The profile does not see every tensor of a backward pass, so such a k must be tried on real ones."""
        return self.k != "auto" and self.k > LARGEST_SEARCHED

    def state_dict(self) -> dict[str, Any]:
        return {"k": self._held, "age": self._age, "profile": self._profile and asdict(self._profile)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held, self._age, self._profile = state["k"], state["age"], None
        if state["profile"]:
            self._adopt(ExponentProfile(**state["profile"] | {"exponent_bits": list(self.exponent_bits)}))

    def _sample(self, gradient: Tensor) -> None:
        if gradient.dtype == torch.float16:
            raise GuardError(_NOT_IN_FP16)
        stride = max(1, gradient.numel() // SAMPLE)
        while math.gcd(stride, gradient.shape[-1]) > 1:  # Or the sample would keep to a few channels.
            stride += 1
        self._codes.append(_exponent_codes(gradient.flatten()[::stride]).to(torch.uint8))
        self._peaks.append(peak(gradient))

    def _profile_of(self, gradients: list[Tensor]) -> ExponentProfile | None:
        """With the scaling undone. A step that has no finite gradients to show is passed over."""
        scale = self.loss_exponent
        inner = float(np.max([largest for _, largest in self._samples]))
        final = float(torch.stack([peak(g) for g in gradients]).max())
        counts = [sum(found.get(code, 0) for found, _ in self._samples) for code in range(CODES)]
        histogram = [sum(counts[: scale + 1]), *counts[scale + 1 :], *[0] * scale]
        if not math.isfinite(inner + final) or not any(histogram[1:]):
            return None
        top_code = int(_exponent_codes(torch.tensor(max(inner / 2**scale, final))))
        return ExponentProfile(histogram, top_code, list(self.exponent_bits))

    def _adopt(self, profile: ExponentProfile) -> None:
        self._profile = profile
        if self.k == "auto":
            self._held = profile.next_k(self._held)
        elif self.k <= profile.largest_safe_k:
            self._held = self.k
        else:
            raise GuardError(
                f"exponent_scaling's k={self.k} overflows this model's clean gradients. Choose 0 to "
                f"{profile.largest_safe_k}, or auto."
            )


def _multiplies(module: nn.Module) -> bool:
    """Whether it is a linear layer or a convolution. GPT-2's linear layer is called Conv1D."""
    return isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or type(module).__name__ == "Conv1D"


def _exponent_codes(values: Tensor) -> Tensor:
    return raw_bits(values.float()) >> 23 & 0xFF
