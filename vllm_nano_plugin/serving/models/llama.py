from vllm.model_executor.models.llama import LlamaForCausalLM

from .base import NanoModelMixin


class CustomLlamaForCausalLM(NanoModelMixin, LlamaForCausalLM):
    pass
