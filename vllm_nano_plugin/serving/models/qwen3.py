from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from .base import NanoModelMixin


class CustomQwen3ForCausalLM(NanoModelMixin, Qwen3ForCausalLM):
    pass
