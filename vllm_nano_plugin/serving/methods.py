"""vLLM's linear, embedding and head methods for int8 rows."""

import re
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.utils import set_weight_attrs

from ..checkpoint.stored import StoredModule
from ..errors import OptionError
from ..kernels.base import Activations, Gated, Layer, LayerConfig, Quantized, set_tensors
from ..kernels.selection import choose_kernel
from ..numerics.activations import StaticScale
from .backends import Backend, current_backend

if TYPE_CHECKING:
    from .config import NanoConfig

READER_OF_NORM = {"input_layernorm": "self_attn.qkv_proj", "post_attention_layernorm": "mlp.gate_up_proj"}
# Not the model's `packed_modules_mapping`, which Qwen3-MoE completes only after building its layers.
FUSED_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


def method_for(config: "NanoConfig", layer: torch.nn.Module, prefix: str) -> Any:
    served, backend, wanted = config.served, current_backend(), config.options.kernel
    scheme = backend.scheme(config.options.activations, served.has_static_scales)
    # By type, because Llama gives its embedding no prefix.
    if isinstance(layer, ParallelLMHead):
        return NanoHeadMethod(backend, wanted, scheme.head) if served.head_is_quantized else None
    if isinstance(layer, VocabParallelEmbedding):
        quantized = served.architecture.embedding in served.modules
        return NanoEmbeddingMethod(backend, wanted, scheme.head) if quantized else None
    if not isinstance(layer, LinearBase):
        return backend.float_experts_method(layer) if hasattr(layer, "moe_config") else None
    parts = fused_parts(config, prefix)
    specs = [served.modules[part] for part in parts if part in served.modules]
    if config.fp8_modules.intersection(parts):
        return _fp8_method(config, parts)
    if not specs:
        return backend.float_linear_method()
    method = NanoLinearMethod if len(specs) == len(parts) else NanoMixedLinearMethod
    if scheme.uses_stored_scales and specs[0].static:
        return method(backend, wanted, "static", specs[0].static)
    follows_norm = any(prefix.endswith(reader.partition(".")[2]) for reader in READER_OF_NORM.values())
    return method(backend, wanted, scheme.after_norm if follows_norm else scheme.other)


def fused_parts(config: "NanoConfig", prefix: str) -> list[str]:
    """The checkpoint's modules that make up one of vLLM's layers."""
    prefix = re.sub(r"^language_model\.model\.", "model.language_model.", prefix)  # vLLM renames a wrapped model
    parent, dot, name = prefix.rpartition(".")
    parts = [parent + dot + part for part in FUSED_PARTS.get(name, ())]
    return parts if parts and parts[0] in config.served.architecture.matrices else [prefix]


def _fp8_method(config: "NanoConfig", parts: list[str]) -> Any:
    from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerTensorOnlineLinearMethod

    if not config.fp8_modules.issuperset(parts):
        raise OptionError(f"nano: under fp8, {', '.join(parts)} share one scale. Select all of them or none.")
    return Fp8PerTensorOnlineLinearMethod()


def parameters_of(module: StoredModule) -> dict[str, torch.Tensor]:
    """A stored module as the parameters that the methods below create."""
    q, scale = module.rows()
    # Scales widen to float32: bfloat16 would move them by up to 0.4%.
    parameters = {"weight": q, "weight_scale": scale.float()[:, None]}
    return parameters if module.bias is None else parameters | {"bias": module.bias}


class NanoLinearMethod(LinearMethodBase):
    is_table = False

    def __init__(
        self, backend: Backend, wanted_kernel: str, activations: Activations, static: StaticScale | None = None
    ) -> None:
        backend.check_settings()
        self._backend, self._wanted_kernel = backend, wanted_kernel
        self._activations, self._static = activations, static
        self.prepared = False

    def create_weights(
        self,
        layer: Layer,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        rows, columns, device = sum(output_partition_sizes), input_size_per_partition, self._backend.device_type
        self._choose(LayerConfig(rows, columns, params_dtype, device, self._activations, self.is_table, self._static))
        # With these attributes vLLM fuses and shards: a split of the columns leaves the scales whole.
        set_tensors(layer, weight=self.kernel.allocate(), weight_scale=torch.ones(rows, 1, dtype=torch.float32))
        set_weight_attrs(layer.weight, {"input_dim": 1, "output_dim": 0, **extra_weight_attrs})
        set_weight_attrs(layer.weight_scale, {"output_dim": 0, **extra_weight_attrs})

    def _choose(self, config: LayerConfig) -> None:
        self.kernel, self.why = choose_kernel(config, self._backend.kernels, self._wanted_kernel)

    def process_weights_after_loading(self, layer: Layer) -> None:
        if not self.prepared:
            self.kernel.prepare(layer)
            self.prepared = True

    def apply(
        self, layer: Layer, x: torch.Tensor | Quantized | Gated, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if isinstance(x, Gated):
            return self.kernel.gated_linear(layer, x, bias)
        if isinstance(x, Quantized):
            return self.kernel.multiply(layer, x, bias)
        if x.dim() == 2:
            return self.kernel.linear(layer, x, bias)
        return self.kernel.linear(layer, x.reshape(-1, x.shape[-1]), bias).unflatten(0, x.shape[:-1])


class NanoMixedLinearMethod(NanoLinearMethod):
    """A fused layer with a float part, which takes a second matmul.

    Both kinds load into tensors of the whole layer's size, so that vLLM shards them as usual.
    The rows that never got a scale are the float ones.
    """

    def create_weights(self, layer: Layer, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        layer.weight_scale.fill_(torch.nan)
        set_tensors(layer, float_weight=torch.empty(layer.weight.shape, dtype=self.kernel.config.dtype))
        set_weight_attrs(layer.float_weight, vars(layer.weight))

    def process_weights_after_loading(self, layer: Layer) -> None:
        if self.prepared:
            return
        is_float = layer.weight_scale.flatten().isnan()
        # Each run of rows, in output order: whether it is float, and where it lies in its own product.
        self.runs, used = [], [0, 0]
        for kind, run in groupby(is_float.tolist()):
            size = len(list(run))
            self.runs.append((int(kind), used[kind], used[kind] + size))
            used[kind] += size
        set_tensors(
            layer,
            weight=layer.weight[~is_float],
            weight_scale=layer.weight_scale[~is_float],
            float_weight=layer.float_weight[is_float],
        )
        self._choose(replace(self.kernel.config, rows=len(layer.weight)))
        super().process_weights_after_loading(layer)

    def apply(self, layer: Layer, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        products = super().apply(layer, x), torch.nn.functional.linear(x, layer.float_weight)
        out = torch.cat([products[kind][..., start:end] for kind, start, end in self.runs], dim=-1)
        return out if bias is None else out + bias


class NanoHeadMethod(NanoLinearMethod):
    def tie_weights(self, layer: Layer, embed_tokens: Layer) -> Layer:
        """The embedding itself: vLLM's default would share the weight but not the scales."""
        return embed_tokens


class NanoEmbeddingMethod(NanoLinearMethod):
    """Looks rows up, and multiplies by them when the embedding is also the head."""

    is_table = True

    def embedding(self, layer: Layer, input_: torch.Tensor) -> torch.Tensor:
        return self.kernel.lookup(layer, input_)
