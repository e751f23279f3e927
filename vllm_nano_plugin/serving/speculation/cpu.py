"""Fits vLLM's CPU runner for drafting, once its models are loaded."""

from typing import Any

from ..compat import logger
from ..drafting import Drafter
from ..replay.replayer import Replayer
from .gating import new_planner, why_not_gated
from .head import GatedHead
from .recurrent import require_rollback
from .verify import Verifier


def tune_drafting(runner: Any) -> None:
    config = runner.vllm_config
    require_rollback(config.model_config)
    if not hasattr(runner, "rejection_sampler"):  # an earlier stage of a pipeline
        return
    if getattr(config.speculative_config, "rejection_sample_method", None) != "synthetic":
        runner.rejection_sampler.forward = Verifier(runner.rejection_sampler)
    if config.speculative_config.method != "mtp":
        return
    if isinstance(runner.model.forward, Replayer):
        head = runner.drafter.model
        replayed = head.model if isinstance(head, Drafter) else head  # ours counts its steps around that
        replayed.forward = Replayer(replayed)
    if not why_not_gated(config):
        GatedHead(runner, new_planner(config, runner.model, has_head=True))
        logger.info("nano_int8: the head and the lookup draft together, as far as that pays")
