from vllm.config import VllmConfig
from vllm.model_executor.models.qwen2 import Qwen2Model
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer, Qwen3ForCausalLM, Qwen3Model

from ..fusion import FusedLayerMixin
from .base import NanoModelMixin


class CustomQwen3DecoderLayer(FusedLayerMixin, Qwen3DecoderLayer):
    pass


class CustomQwen3Model(Qwen3Model):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # `Qwen3Model.__init__` only names the layer's class, and takes no other.
        Qwen2Model.__init__(self, vllm_config=vllm_config, prefix=prefix, decoder_layer_type=CustomQwen3DecoderLayer)


class CustomQwen3ForCausalLM(NanoModelMixin, Qwen3ForCausalLM):
    inner_model = CustomQwen3Model
