"""Plain torch on any device: the reference for the other kernels, and the last resort."""

import torch

from ..numerics.activations import quantize_per_token
from ..numerics.rows import multiply_rows
from .base import Kernel, Layer, LayerConfig, set_tensors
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

    def linear(self, layer: Layer, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.config.activations == "dynamic":
            codes, scales = quantize_per_token(x)
            x = codes * scales[:, None]
        out = portable_multiply(x, layer.weight, layer.weight_scale)
        return (out if bias is None else out + bias).to(self.config.dtype)
