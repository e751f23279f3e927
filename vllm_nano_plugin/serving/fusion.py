"""The fused add + RMSNorm + quantize, and where a decoder layer can use it."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.config import VllmConfig, get_current_vllm_config

from ..kernels.base import Gated, Layer, Quantized
from . import compat
from .methods import READER_OF_NORM, NanoLinearMethod, NanoMixedLinearMethod

if TYPE_CHECKING:
    from vllm.model_executor.models.llama import LlamaDecoderLayer as _StockLayer
else:
    _StockLayer = object


class AddRMSNormW8A8Quant(nn.Module):
    """Stands in for an RMSNorm whose only reader is a W8A8 linear, and hands that linear int8.

    The residual stays float. The linear's kernel does the work, with a static or a per-token scale.
    """

    reader: Layer

    def __init__(self, norm: Any, reader: Layer) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = norm.weight, norm.variance_epsilon
        self.__dict__["reader"] = reader  # as a submodule, its parameters would be listed twice

    def forward(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> Quantized | tuple[Quantized, torch.Tensor]:
        # The first layer has no residual, and no back end has a fused per-token operator without one.
        addend = torch.zeros_like(x) if residual is None else residual
        kernel = self.reader.quant_method.kernel
        result = kernel.norm_quantize(self.reader, x, addend, self.weight, self.variance_epsilon)
        return result[0] if residual is None else result


class DeferredSiluAndMul(nn.Module):
    """Leaves SiLU-multiply to the kernel of `down_proj`, which does it in the pass that rounds its input."""

    def forward(self, gate_up: torch.Tensor) -> Gated:
        return Gated(gate_up)


class FusedLayerMixin(_StockLayer):
    """Goes before one of vLLM's decoder layers. Each of its two norms is fused, or not, on its own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, down = get_current_vllm_config(), self.mlp.down_proj.quant_method
        if isinstance(down, NanoLinearMethod) and down.kernel.takes_gated and not config.lora_config:
            self.mlp.act_fn = DeferredSiluAndMul()
        self.reasons_not_fused: list[str] = []
        for norm, name in READER_OF_NORM.items():
            reader = self.get_submodule(name)
            if reason := _why_not_fused(reader, config):
                self.reasons_not_fused.append(reason)
            else:
                setattr(self, norm, AddRMSNormW8A8Quant(getattr(self, norm), reader))


def describe_fusion(model: nn.Module) -> str:
    layers = [module for module in model.modules() if isinstance(module, FusedLayerMixin)]
    if not layers:
        return "this family has no fused layer"
    reasons = Counter(reason for layer in layers for reason in layer.reasons_not_fused)
    total = len(layers) * len(READER_OF_NORM)
    summary = f"{total - reasons.total()} of {total} norms are fused with add and quantize"
    return summary + "".join(f"; {count} are not, since {reason}" for reason, count in reasons.items())


def _why_not_fused(linear: Layer, config: VllmConfig) -> str | None:
    method = linear.quant_method
    if not isinstance(method, NanoLinearMethod) or isinstance(method, NanoMixedLinearMethod):
        return "a float linear reads them"
    if reason := method.kernel.why_not_fused():
        return reason
    if not linear.quant_config.options.fuse_norms:
        return "fuse_norms is off"
    if config.lora_config:
        return "LoRA adapters read the float norm output"
    if getattr(linear, "custom_op", None) is not None:
        return f"vllm-ascend's {type(linear.custom_op).__name__} gathers the float norm output"
    if compat.splits_residual(config):
        return "sequence parallelism splits the residual at vLLM's own norms"
    return None
