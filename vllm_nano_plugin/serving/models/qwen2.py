from vllm.config import VllmConfig
from vllm.model_executor.models.qwen2 import Qwen2DecoderLayer, Qwen2ForCausalLM, Qwen2Model

from ..fusion import FusedLayerMixin
from .base import NanoModelMixin


class CustomQwen2DecoderLayer(FusedLayerMixin, Qwen2DecoderLayer):
    pass


class CustomQwen2Model(Qwen2Model):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, decoder_layer_type=CustomQwen2DecoderLayer)


class CustomQwen2ForCausalLM(NanoModelMixin, Qwen2ForCausalLM):
    inner_model = CustomQwen2Model


class NanoQwenForCausalLM(CustomQwen2ForCausalLM):
    """The architecture that the original Nano checkpoints name."""


CustomNanoQwenForCausalLM = CustomQwen2ForCausalLM
