from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer, Qwen3ForCausalLM, Qwen3Model

from .. import compat
from ..fusion import FusedLayerMixin
from .base import NanoModelMixin


class CustomQwen3DecoderLayer(FusedLayerMixin, Qwen3DecoderLayer):
    pass


class CustomQwen3Model(Qwen3Model):
    decoder_layer_type = CustomQwen3DecoderLayer

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with compat.standing_in(Qwen3DecoderLayer, CustomQwen3DecoderLayer):
            super().__init__(vllm_config=vllm_config, prefix=prefix)


class CustomQwen3ForCausalLM(NanoModelMixin, Qwen3ForCausalLM):
    inner_model = CustomQwen3Model
