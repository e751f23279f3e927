"""Tells apart the models that one engine builds: its target, a whole draft model, or a draft head."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_cls

from ..checkpoint.draft import DRAFT_ARCHITECTURE
from .build import build_model
from .compat import logger
from .config import NanoConfig
from .drafting import load_native_head, offer_tables
from .plan import BUILDING_DRAFT_HEAD, NATIVE_HEAD, open_target
from .speculation.gating import why_not_gated
from .tables import find_table


def build(vllm_config: Any, model_config: Any, prefix: str, construct: Callable[..., Any], has_our_head: bool) -> Any:
    drafting = vllm_config.speculative_config
    is_drafter = drafting is not None and model_config.runner_type == "draft"
    if is_drafter and drafting.method != "draft_model":
        if drafting.method == "mtp" and (reason := why_not_gated(vllm_config)):
            logger.info("nano_int8: the head drafts a fixed length, without the lookup, since %s", reason)
        return _build_draft_head(vllm_config, model_config, construct)
    if isinstance(vllm_config.quant_config, NanoConfig):
        model = build_model(vllm_config, model_config, prefix, _with_public_classes(construct, model_config))
    else:
        model = construct()
    if has_our_head:
        with set_current_vllm_config(vllm_config):
            _offer_tables(model, vllm_config)
    return model


def _with_public_classes(construct: Callable[..., Any], model_config: Any) -> Callable[[], Any]:
    if get_model_cls(model_config).__qualname__ != "Qwen3ForCausalLM":
        return construct
    from .models.qwen3 import CustomQwen3ForCausalLM

    is_stock = CustomQwen3ForCausalLM.__base__ is get_model_cls(model_config)
    return partial(construct, model_class=CustomQwen3ForCausalLM) if is_stock else construct


def _build_draft_head(vllm_config: Any, model_config: Any, construct: Callable[[], Any]) -> Any:
    target = getattr(vllm_config.quant_config, "placement", None)
    is_in_targets_files = target is not None and model_config.model == target.plan.model_name
    is_native = is_in_targets_files and model_config.architectures != [DRAFT_ARCHITECTURE]
    placement = target.for_draft_head() if target and is_native else None
    building, native = BUILDING_DRAFT_HEAD.set(True), NATIVE_HEAD.set(placement)
    try:
        head = construct()
    finally:
        BUILDING_DRAFT_HEAD.reset(building)
        NATIVE_HEAD.reset(native)
    if placement:
        placement.drop_unused_claims(head)
        load_native_head(head, placement)
    return head


def _offer_tables(model: Any, vllm_config: Any) -> None:
    architecture = open_target(vllm_config).manifest.architecture
    embedding = find_table(model, architecture.matrices[architecture.embedding], architecture.embedding)
    head = architecture.require_head(vllm_config.model_config.model, "drafting")
    own_head = find_table(model, architecture.matrices[head], head)
    offer_tables(model, embedding, embedding if own_head is None else own_head)
