"""Whether an engine's head can be gated, and a planner with that engine's settings."""

from typing import Any

from vllm.platforms import current_platform

from ...checkpoint import files
from ...checkpoint.counts import COUNTS_FILE, AnswerCounts
from ...speculation.planner import Planner
from .. import compat
from ..options import read_options
from ..replay.replayer import Replayer
from ..replay.step import MAX_TOKENS
from . import drafts_with_our_head


def why_not_gated(vllm_config: Any) -> str | None:
    drafting, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    reasons = {
        "gate_drafts is off": not read_options(vllm_config.model_config.hf_config).gate_drafts,
        "only vLLM's V1 runner for CPUs is given drafts of different lengths": (
            not current_platform.is_cpu() or compat.uses_v2_runner(vllm_config)
        ),
        "asynchronous scheduling fixes the length in advance": vllm_config.scheduler_config.async_scheduling,
        "several ranks would time their steps differently": parallel.world_size * parallel.data_parallel_size > 1,
        "its drafts are sampled": getattr(drafting, "draft_sample_method", "greedy") != "greedy",
        "it drafts all its tokens in one pass": drafting.parallel_drafting,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def new_planner(vllm_config: Any, target: Any = None, has_head: bool = False) -> Planner:
    options = read_options(vllm_config.model_config.hf_config)
    is_replayed = isinstance(getattr(target, "forward", None), Replayer)
    return Planner(
        _read_counts(vllm_config, options.lookup_counts),
        learns_from_requests=options.lookup_across_requests,
        has_head=has_head,
        replayed_tokens=MAX_TOKENS if is_replayed else 0,
    )


def _read_counts(vllm_config: Any, named: str | None) -> AnswerCounts | None:
    if named:
        folder = files.locate(named, patterns=[COUNTS_FILE])
    elif drafts_with_our_head(vllm_config):
        head = vllm_config.speculative_config.draft_model_config
        folder = files.locate(head.model, head.revision, patterns=[files.CONFIG, COUNTS_FILE])
        if not (folder / COUNTS_FILE).exists():  # earlier releases stored none
            return None
    else:
        return None
    counts = AnswerCounts.read(folder, vllm_config.model_config.get_vocab_size())
    compat.logger.info("nano_int8: the lookup has counts for %d contexts, from %s", len(counts.keys), folder)
    return counts
