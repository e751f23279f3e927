from typing import Any

from vllm.model_executor.models import qwen3_5

from .base import NanoModelMixin


class CustomQwen3_5ForCausalLM(NanoModelMixin, qwen3_5.Qwen3_5ForCausalLM):
    builds_float_tables = qwen3_5.Qwen3_5Model


# Under the stock name, by which vLLM's proposers tell where its image token is.
class Qwen3_5ForConditionalGeneration(NanoModelMixin, qwen3_5.Qwen3_5ForConditionalGeneration):
    builds_float_tables = qwen3_5.Qwen3_5Model

    @property
    def lm_head(self) -> Any:
        """Where the V2 runner of 0.23 looks for a head to share with the drafter."""
        return self.language_model.lm_head


CustomQwen3_5ForConditionalGeneration = Qwen3_5ForConditionalGeneration
