from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration

from .base import NanoModelMixin


class CustomQwen3VLForConditionalGeneration(NanoModelMixin, Qwen3VLForConditionalGeneration):
    pass
