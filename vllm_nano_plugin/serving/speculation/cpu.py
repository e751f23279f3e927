"""Fits vLLM's CPU runner for drafting, once its models are loaded."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ...errors import OptionError
from .. import compat
from ..drafting import Drafter
from ..replay.replayer import Replayer
from .gating import new_planner, why_not_gated
from .head import GatedHead
from .recurrent import require_rollback
from .sampler import repair_sampler
from .verify import Verifier


def tune_drafting(runner: Any) -> None:
    config = runner.vllm_config
    require_rollback(config.model_config)
    _require_context_for_drafts(config)
    if not hasattr(runner, "rejection_sampler"):  # an earlier stage of a pipeline
        return
    repair_sampler()
    if getattr(config.speculative_config, "rejection_sample_method", None) != "synthetic":
        runner.rejection_sampler.forward = Verifier(runner.rejection_sampler)
    runner._calc_spec_decode_metadata = _remembering_undrafted(runner._calc_spec_decode_metadata)
    if config.speculative_config.method != "mtp":
        return
    if isinstance(runner.model.forward, Replayer):
        head = runner.drafter.model
        replayed = head.model if isinstance(head, Drafter) else head  # ours counts its steps around that
        replayed.forward = Replayer(replayed)
    if not why_not_gated(config):
        GatedHead(runner, new_planner(config, runner.model, has_head=True))
        compat.logger.info("nano_int8: the head and the lookup draft together, as far as that pays")


def _require_context_for_drafts(config: Any) -> None:
    if compat.has_contextless_latent_attention(config):
        raise OptionError(
            f"{config.model_config.model} has latent attention, with which vLLM verifies drafts wrongly on this CPU. "
            "Serve it without --speculative-config."
        )


def _remembering_undrafted(describe: Callable[[np.ndarray, np.ndarray], Any]) -> Callable[..., Any]:
    """0.32 works out where the drafts are even for a step that has none, which takes a hundredth of a small step."""

    @lru_cache(maxsize=64)
    def describe_undrafted(ends: tuple[int, ...]) -> Any:
        return describe(np.zeros(len(ends), np.int32), np.array(ends, np.int32))

    def describe_step(draft_lengths: np.ndarray, ends: np.ndarray) -> Any:
        return describe(draft_lengths, ends) if draft_lengths.any() else describe_undrafted(tuple(ends.tolist()))

    return describe_step
