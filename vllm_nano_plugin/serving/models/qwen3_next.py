from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM, Qwen3NextModel

from .base import NanoModelMixin


class CustomQwen3NextForCausalLM(NanoModelMixin, Qwen3NextForCausalLM):
    builds_float_tables = Qwen3NextModel
