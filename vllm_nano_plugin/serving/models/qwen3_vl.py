from vllm.model_executor.models import qwen3_vl

from .base import NanoModelMixin


# Under the stock name, by which vLLM's proposers tell where its image token is.
class Qwen3VLForConditionalGeneration(NanoModelMixin, qwen3_vl.Qwen3VLForConditionalGeneration):
    pass


CustomQwen3VLForConditionalGeneration = Qwen3VLForConditionalGeneration
