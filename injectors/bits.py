"""Floating-point tensors as raw bits."""

import math

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw_bits(tensor: Tensor) -> Tensor:
    """A view of the same memory as signed integers."""
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])


def width(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits


def mantissa_width(dtype: torch.dtype) -> int:
    return round(-math.log2(torch.finfo(dtype).eps))


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
