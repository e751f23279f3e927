"""Fits a V1 runner for drafting, once its models are loaded."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from vllm.distributed import get_pp_group
from vllm.platforms import current_platform

from ... import patches
from ..gating import new_planner, why_not_gated
from .draft_head import GatedHead
from .verify import Verifier, counting_drafts_for_min_tokens


def tune_v1_drafting(runner: Any) -> None:
    config, drafting = runner.vllm_config, runner.speculative_config
    if not get_pp_group().is_last_rank:
        return
    patches.MIN_TOKENS_AFTER_DRAFTS.apply_to(runner.rejection_sampler, counting_drafts_for_min_tokens)
    if not current_platform.is_cpu():
        return
    if drafting.rejection_sample_method == "standard":
        rejection_sampler = runner.rejection_sampler
        patches.V1_VERIFICATION.apply_to(rejection_sampler, lambda reject: Verifier(rejection_sampler.sampler, reject))
    patches.DRAFT_LAYOUT.apply_to(runner, _remembering_undrafted)
    if drafting.method == "mtp" and not why_not_gated(config):
        GatedHead(runner, new_planner(config, has_head=True))


def _remembering_undrafted(describe: Callable[[np.ndarray, np.ndarray], Any]) -> Callable[..., Any]:
    """It takes a hundredth of a small step."""

    @lru_cache(maxsize=64)
    def describe_undrafted(ends: tuple[int, ...]) -> Any:
        return describe(np.zeros(len(ends), np.int32), np.array(ends, np.int32))

    def describe_step(draft_lengths: np.ndarray, ends: np.ndarray) -> Any:
        return describe(draft_lengths, ends) if draft_lengths.any() else describe_undrafted(tuple(ends.tolist()))

    return describe_step
