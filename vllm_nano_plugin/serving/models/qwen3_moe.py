from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from .base import NanoModelMixin


class CustomQwen3MoeForCausalLM(NanoModelMixin, Qwen3MoeForCausalLM):
    pass
