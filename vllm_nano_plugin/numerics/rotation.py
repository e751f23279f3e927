"""Spreads a few large values over their neighbours, so that one scale suits them all.

A linear's input and its weight's rows are rotated alike, which leaves their product unchanged.
"""

from functools import reduce

import torch

BLOCK = 64  # columns that are rotated together. The matrix's entries, 1/8 and -1/8, are exact in every float type


def can_rotate(*widths: int) -> bool:
    return all(width % BLOCK == 0 for width in widths)


def hadamard(dtype: torch.dtype = torch.float32, device: torch.device | None = None, size: int = BLOCK) -> torch.Tensor:
    """Sylvester's matrix, orthonormal. It is symmetric, and so its own inverse."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
    signs = reduce(torch.kron, [pair] * (size.bit_length() - 1))
    return (signs / size**0.5).to(device, dtype)


_HADAMARD = hadamard()


def rotate(x: torch.Tensor, matrix: torch.Tensor | None = None) -> torch.Tensor:
    """Along the last dimension, in float32 unless `matrix` is given. Rotating twice gives `x` back."""
    matrix = _HADAMARD.to(x.device) if matrix is None else matrix
    return (x.reshape(-1, BLOCK).to(matrix.dtype) @ matrix).view(x.shape)
