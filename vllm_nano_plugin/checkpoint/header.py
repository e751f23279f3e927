"""A tensor that is described before it is read, be it in a file or already in memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

Index = int | slice | None  # into the first dimension, or None for all of a tensor


class Header(NamedTuple):
    stored_name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[Index], torch.Tensor]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Header":
        return cls(name, tensor.dtype, tuple(tensor.shape), lambda index: tensor if index is None else tensor[index])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize
