"""Int8 experts on Ascend: vllm-ascend's own W8A8 scheme, which brings its communication between ranks."""

from typing import Any

import torch
import torch_npu
from vllm_ascend.quantization.method_adapters import AscendFusedMoEMethod

from ...kernels.base import Layer, set_tensors
from ...kernels.experts import ExpertsKernel
from ..layers.experts import Int8Experts
from ..layers.settings import MethodSettings

_FRACTAL_NZ = 29


class AscendExpertsMethod(Int8Experts, AscendFusedMoEMethod):
    """A subclass, since the vendor's layer looks into its method."""

    description = "vllm-ascend's W8A8_DYNAMIC scheme"

    def __init__(self, layer: Layer, settings: MethodSettings, is_310p: bool, **vendor_arguments: Any) -> None:
        if is_310p:
            from vllm_ascend._310p.quantization.methods.registry import get_scheme_class
        else:
            from vllm_ascend.quantization.methods import get_scheme_class

        super().__init__(get_scheme_class("W8A8_DYNAMIC", "moe")(), layer.moe_config, **vendor_arguments)
        self.settings = settings

    def create_weights(self, layer: Layer, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        self.track_loaded_rows(layer)

    def process_weights_after_loading(self, layer: Layer) -> None:
        if self.is_repacked(layer):
            return
        self.require_loaded_rows(layer)
        for offset in (layer.w13_weight_offset, layer.w2_weight_offset):  # nothing loads them
            offset.data.zero_()
        first_copy = getattr(layer, "w13_weight_scale_fp32", None)
        super().process_weights_after_loading(layer)
        if first_copy is not None:  # a reload keeps the addresses of parameters only, and graphs hold this one too
            layer.w13_weight_scale_fp32 = first_copy.copy_(layer.w13_weight_scale_fp32)


class GroupedMatmulExperts(ExpertsKernel):
    """The vendor's grouped matmuls on that scheme's layout, for `doctor`. The scheme itself runs only in an engine."""

    name = "ascend"

    def prepare(self, layer: Layer) -> None:
        for stem in ("w13", "w2"):
            weight, scale = getattr(layer, f"{stem}_weight").data, getattr(layer, f"{stem}_weight_scale").data
            cast = torch_npu.npu_format_cast(weight.transpose(1, 2).contiguous(), _FRACTAL_NZ)
            set_tensors(
                layer, **{f"{stem}_weight": cast, f"{stem}_weight_scale": scale.squeeze(-1).to(self.config.dtype)}
            )

    def experts(
        self, layer: Layer, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, expert_map: torch.Tensor | None
    ) -> torch.Tensor:
        order = ids.flatten().cpu().argsort(stable=True)
        counts = ids.flatten().cpu().bincount(minlength=len(layer.w13_weight)).to(x.device)
        by_expert = x[(order // ids.shape[1]).to(x.device)]
        hidden = torch_npu.npu_swiglu(self._multiply(by_expert, layer.w13_weight, layer.w13_weight_scale, counts))
        results = self._multiply(hidden, layer.w2_weight, layer.w2_weight_scale, counts)
        by_token = results[order.argsort().to(x.device)].unflatten(0, ids.shape)
        return (by_token * weights[..., None]).sum(1).to(x.dtype)

    def _multiply(
        self, x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        codes, token_scales = torch_npu.npu_dynamic_quant(x, dst_type=torch.int8)
        (out,) = torch_npu.npu_grouped_matmul(
            x=[codes],
            weight=[weight],
            scale=[scale],
            per_token_scale=[token_scales],
            split_item=2,
            group_list_type=1,
            group_type=0,
            group_list=counts,
            output_dtype=x.dtype,
        )
        return out
