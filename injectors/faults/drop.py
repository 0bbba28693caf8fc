import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from trainsdc.injectors.faults import Change, Fault, register_fault
from trainsdc.injectors.schedule import Strike


@register_fault
@dataclass(frozen=True)
class Drop(Fault):
    """A control that loses the step's update: it puts a NaN into the summed gradient, and the update is skipped."""

    name = "drop"
    # It stands beside any other fault, on that one's steps.
    reads: ClassVar = ("rate", "steps", "seed")
    place: ClassVar = {"module": "summed_gradient", "layer": 0, "elements": 1}

    def corrupt(self, tensor: Tensor, strike: Strike) -> Change:
        return Change(np.zeros(1, dtype=np.int64), tensor.new_full((1,), math.nan))
