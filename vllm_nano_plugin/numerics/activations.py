"""How activations are rounded to integers, and the fused steps before that. Kernels must match these."""

from typing import NamedTuple

import torch


class StaticScale(NamedTuple):
    """A calibrated rule for a whole tensor: `x` is about `(code - offset) * scale`."""

    scale: float
    offset: int


def quantize_per_token(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Int8 codes and a float32 scale for each row."""
    x = x.float()
    scales = (x.abs().amax(dim=-1) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return (x / scales[..., None]).round().to(torch.int8), scales


def quantize_static(x: torch.Tensor, rule: StaticScale) -> torch.Tensor:
    return (x.float() / rule.scale + rule.offset).round().clamp(-128, 127).to(torch.int8)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 norm of `x + residual`, and that sum in the dtype of `x`."""
    total = x.float() + residual.float()
    normed = total * torch.rsqrt(total.square().mean(dim=-1, keepdim=True) + epsilon) * weight.float()
    return normed, total.to(x.dtype)
