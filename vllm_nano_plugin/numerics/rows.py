"""Symmetric quantization with one scale a row: the only rounding rule for weights."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

# Work on this many values at a time, so that no float32 copy of a whole matrix exists.
BLOCK_VALUES = 1 << 20


class Rows(NamedTuple):
    """The matrix `q * scale[:, None]`."""

    q: torch.Tensor  # int8 [N, K]
    scale: torch.Tensor  # float16 [N]

    def dequantize(self) -> torch.Tensor:
        return self.q.float() * self.scale.float()[:, None]

    def equals(self, other: "Rows") -> bool:
        return torch.equal(self.q, other.q) and torch.equal(self.scale, other.scale)


def row_blocks(rows: int, columns: int, values: int = BLOCK_VALUES) -> Iterator[slice]:
    step = max(1, values // max(1, columns))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def largest_code(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def row_steps(weight: torch.Tensor, bits: int = 8) -> torch.Tensor:
    """Float32 [N]: the step that gives each row's largest value the largest code."""
    return weight.abs().amax(dim=1).float().clamp_min(1e-8) / largest_code(bits)


def quantize_rows(weight: torch.Tensor, bits: int = 8) -> Rows:
    """Round to nearest. A row that is not finite, or too large for float16, gets a non-finite scale."""
    q = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    scale = torch.empty(len(weight), dtype=torch.float16, device=weight.device)
    limit = largest_code(bits)
    for block in row_blocks(*weight.shape):
        values = weight[block].to(torch.float32, copy=True)
        steps = row_steps(values, bits)
        q[block] = values.div_(steps[:, None]).round_().clamp_(-limit, limit)
        scale[block] = steps
    return Rows(q, scale)


def multiply_rows(
    x: torch.Tensor, q: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`x @ W.T + bias` in float32, where unscaled sums cannot overflow as they do in float16."""
    x = x.float()
    out = torch.cat([x @ q[block].float().T for block in row_blocks(*q.shape)] or [x[..., :0]], dim=-1)
    out = out * scale.float()
    return out if bias is None else out + bias.float()
