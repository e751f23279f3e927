"""Qwen3's classes under nano_int8. They add nothing to what every family gets, but programs build on their names."""

from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer, Qwen3ForCausalLM, Qwen3Model

from ..build import build_model, is_being_built
from ..fusion import fuse_layer


class CustomQwen3DecoderLayer(Qwen3DecoderLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fuse_layer(self, get_current_vllm_config())


class CustomQwen3Model(Qwen3Model):
    decoder_layer_type = CustomQwen3DecoderLayer

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        _adopt_layers(self, vllm_config)


class CustomQwen3ForCausalLM(Qwen3ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        def construct() -> Any:
            Qwen3ForCausalLM.__init__(self, vllm_config=vllm_config, prefix=prefix)
            self.model.__class__ = CustomQwen3Model  # vLLM names the inner classes outright
            _adopt_layers(self.model, vllm_config)
            return self

        if is_being_built(vllm_config):
            construct()
        else:
            build_model(vllm_config, vllm_config.model_config, prefix, construct)


def _adopt_layers(model: Any, vllm_config: VllmConfig) -> None:
    for layer in model.layers:
        if type(layer) is Qwen3DecoderLayer:
            layer.__class__ = CustomQwen3DecoderLayer
            fuse_layer(layer, vllm_config)
