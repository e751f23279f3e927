"""Plain torch on any device: the reference for the other kernels, and the last resort."""

import torch

from ..numerics.activations import add_rms_norm, quantize_per_token, quantize_static
from ..numerics.rotation import rotate
from ..numerics.rows import multiply_rows
from .base import Kernel, Layer, LayerConfig, Quantized, add_rotation, set_tensors
from .ops import opaque


# Opaque, or the compiler would unroll the loop over row blocks and widen the whole weight at once.
@opaque(lambda x, q, scale: x.new_empty((x.shape[0], q.shape[0]), dtype=torch.float32))
def portable_multiply(x: torch.Tensor, q: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return multiply_rows(x, q, scale)


class PortableKernel(Kernel):
    name = "portable"

    @classmethod
    def why_not(cls, config: LayerConfig) -> str | None:
        return None

    def prepare(self, layer: Layer) -> None:
        set_tensors(layer, weight_scale=layer.weight_scale.flatten())
        add_rotation(layer, self.config)

    def linear(self, layer: Layer, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self._leaves_input_unrounded:
            return self._product(layer, self._rotated(x), bias)
        return self.multiply(layer, self._quantize(x), bias)

    def why_not_fused(self) -> str | None:
        return "the linear is weight-only" if self._leaves_input_unrounded else None

    @property
    def _leaves_input_unrounded(self) -> bool:
        return self.config.activations in ("weight_only", "outliers")

    def norm_quantize(
        self, layer: Layer, x: torch.Tensor, residual: torch.Tensor, norm_weight: torch.Tensor, epsilon: float
    ) -> tuple[Quantized, torch.Tensor]:
        normed, residual = add_rms_norm(x, residual, norm_weight, epsilon)
        return self._quantize(normed), residual

    def multiply(self, layer: Layer, x: Quantized, bias: torch.Tensor | None) -> torch.Tensor:
        if rule := self.config.static:
            return self._product(layer, (x.codes.float() - rule.offset) * rule.scale, bias)
        assert x.scales is not None
        return self._product(layer, x.codes * x.scales[:, None], bias)

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        return rotate(x) if self.config.rotated else x

    def _quantize(self, x: torch.Tensor) -> Quantized:
        rule, x = self.config.static, self._rotated(x)
        return Quantized(quantize_static(x, rule)) if rule else Quantized(*quantize_per_token(x))

    def _product(self, layer: Layer, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = portable_multiply(x, layer.qweight, layer.weight_scale)
        return (out if bias is None else out + bias).to(self.config.dtype)
