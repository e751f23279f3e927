from vllm.model_executor.models.qwen2 import Qwen2ForCausalLM

from .base import NanoModelMixin


class CustomQwen2ForCausalLM(NanoModelMixin, Qwen2ForCausalLM):
    pass


class NanoQwenForCausalLM(CustomQwen2ForCausalLM):
    """The architecture that the original Nano checkpoints name."""
