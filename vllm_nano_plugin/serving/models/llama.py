from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM, LlamaModel

from ..fusion import FusedLayerMixin
from .base import NanoModelMixin


class CustomLlamaDecoderLayer(FusedLayerMixin, LlamaDecoderLayer):
    pass


class CustomLlamaModel(LlamaModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "", layer_type: type | None = None) -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=CustomLlamaDecoderLayer)


class CustomLlamaForCausalLM(NanoModelMixin, LlamaForCausalLM):
    inner_model = CustomLlamaModel
