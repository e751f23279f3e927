"""Describes the lookup to vLLM 0.35. It is imported in every process of an engine that uses it, so it stays light."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from . import LOOKUP_METHOD


class LookupConfig(SpeculatorConfig):
    speculator_class = f"{__package__}.v2_speculator.LookupSpeculator"
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return LOOKUP_METHOD
