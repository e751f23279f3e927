"""Joins the planner of drafts to vLLM's model runners. This file is imported in every vLLM process."""

from typing import Any

from ...checkpoint.draft import DRAFT_ARCHITECTURE
from ...checkpoint.schema import QUANT_METHOD

LOOKUP_CLASS = "vllm_nano_plugin.LookupProposer"
LOOKUP_METHOD = "nano_lookup"


def drafts_by_lookup(vllm_config: Any) -> bool:
    drafting = vllm_config.speculative_config
    return getattr(drafting, "model", None) == LOOKUP_CLASS or getattr(drafting, "custom_method", None) == LOOKUP_METHOD


def drafts_with_our_head(vllm_config: Any) -> bool:
    draft_config = getattr(vllm_config.speculative_config, "draft_model_config", None)
    return draft_config is not None and draft_config.architectures == [DRAFT_ARCHITECTURE]


def has_our_drafter(vllm_config: Any) -> bool:
    draft_config = getattr(vllm_config.speculative_config, "draft_model_config", None)
    is_nano_model = getattr(draft_config, "quantization", None) == QUANT_METHOD
    return is_nano_model or drafts_by_lookup(vllm_config) or drafts_with_our_head(vllm_config)
