"""Moves the range of large input columns into the weights, and finds static activation scales.

Dividing an input column by a factor and multiplying the weight's column by it changes nothing in float.
The division is folded into whatever makes the input: a norm's gain, or the rows of `v_proj` or `up_proj`.
The embedding, the final norm and the head are left alone, so a tied head and a draft head still fit.
"""

import torch

from ..checkpoint.architecture import ATTENTION_IN, ATTENTION_OUT, MLP_IN, MLP_OUT, Group
from ..numerics.activations import StaticScale
from .layerwise import InputStatistics, ObservedLayer

NORM_OF: dict[Group, str] = {ATTENTION_IN: "input_layernorm.weight", MLP_IN: "post_attention_layernorm.weight"}
PRODUCER_OF: dict[Group, str] = {ATTENTION_OUT: "self_attn.v_proj", MLP_OUT: "mlp.up_proj"}

_STRENGTHS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MAX_FACTOR = 64.0  # keeps the folded gains within float16
# Unseen text reaches a little further than the calibration text did.
_STATIC_HEADROOM = 1.1
_LEAST_STATIC_SCALE = 2e-12  # the format's limit, with room for rounding


def smooth_layer(layer: ObservedLayer, groups: list[Group], static: bool, head_dim: int, dtype: torch.dtype) -> None:
    """Smooth the input of each group in place. Norm gains stay exact in `dtype`."""
    for group in groups:
        weights = [layer.tensors[f"{name}.weight"] for name in group]
        seen = layer.inputs[group]
        if group in NORM_OF:
            gain = layer.tensors[NORM_OF[group]]
            factors = _best_factors(torch.cat(weights), seen, static, (-1, 1, 1))
            folded = (gain / factors).to(dtype).float()
            exact = folded.isfinite() & (folded != 0)
            factors = torch.where(exact, gain / folded, 1.0)
            gain.copy_(torch.where(exact, folded, gain))
        else:
            producer = layer.tensors[f"{PRODUCER_OF[group]}.weight"]
            # Query heads that share a value head must share its factors.
            sharing = (-1, weights[0].shape[1] // len(producer), head_dim if group is ATTENTION_OUT else 1)
            factors = _best_factors(weights[0], seen, False, sharing)
            row_factors = factors.view(sharing)[:, 0].flatten()
            producer /= row_factors[:, None]
            if (bias := layer.tensors.get(f"{PRODUCER_OF[group]}.bias")) is not None:
                bias /= row_factors
        for weight in weights:
            weight *= factors
        seen.divide(factors)


def _best_factors(
    weight: torch.Tensor, seen: InputStatistics, static: bool, sharing: tuple[int, int, int]
) -> torch.Tensor:
    """Of several strengths, the one with the least expected output error from rounding both sides."""
    magnitudes, examples = weight.abs(), seen.examples.abs()
    column_energy, input_energy = weight.square().sum(0), seen.squares / seen.tokens

    def shared(values: torch.Tensor) -> torch.Tensor:
        grouped = values.view(sharing)
        largest = grouped.amax(1, keepdim=True).expand_as(grouped).flatten()
        return (largest / largest.max().clamp_min(1e-30)).clamp_min(1e-9)

    def error(factors: torch.Tensor) -> float:
        if static:
            input_step = ((seen.high / factors).max() - (seen.low / factors).min()) / 2
        else:
            input_step = (examples / factors).amax(1).square().mean().sqrt()
        from_inputs = input_step**2 * (column_energy * factors**2).sum()
        from_weights = (magnitudes * factors).amax(1).square().sum() * (input_energy / factors**2).sum()
        return float(from_inputs + from_weights)

    candidates = [torch.ones_like(column_energy)]
    for input_size in (seen.peak, input_energy.sqrt()):
        for strength in _STRENGTHS:
            factors = shared(input_size) ** strength / shared(column_energy.sqrt()) ** (1 - strength)
            candidates.append((factors / factors.median()).clamp(1 / _MAX_FACTOR, _MAX_FACTOR))
    return min(candidates, key=error)


def static_scale(seen: InputStatistics) -> StaticScale:
    low, high = (_STATIC_HEADROOM * float(bound) for bound in (seen.low.min(), seen.high.max()))
    # Exact in bfloat16, which is how Ascend's fused operator takes it.
    scale = float(torch.tensor(max((high - low) / 255, _LEAST_STATIC_SCALE)).bfloat16())
    return StaticScale(scale, min(127, round(-128 - low / scale)))
