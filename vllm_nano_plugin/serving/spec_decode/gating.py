"""Whether an engine's head can be gated, and a planner with that engine's settings."""

from typing import Any

from vllm.platforms import current_platform

from ...checkpoint.io import files
from ...checkpoint.read.counts import COUNTS_FILE, AnswerCounts
from ...draft_planner.planner import Planner
from .. import compat, roles
from ..cpu.replay.rule import why_no_replay
from ..cpu.replay.step import MAX_TOKENS
from ..options import read_options


def why_not_gated(vllm_config: Any) -> str | None:
    drafting = vllm_config.speculative_config
    is_v2 = compat.runner_kind(vllm_config) != "V1"
    reasons = {
        "gate_drafts is off": not read_options(vllm_config.model_config.hf_config).gate_drafts,
        "heads are gated only on a CPU": not current_platform.is_cpu(),
        "vLLM runs it in a way of its own": is_v2 and not compat.has_plain_mtp_speculator(drafting),
        "asynchronous scheduling fixes the length in advance": vllm_config.scheduler_config.async_scheduling,
        "several ranks would time their steps differently": roles.has_several_ranks(vllm_config),
        "its drafts are sampled": drafting.draft_sample_method != "greedy",
        "it drafts all its tokens in one pass": drafting.parallel_drafting,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def new_planner(vllm_config: Any, has_head: bool = False) -> Planner:
    options = read_options(vllm_config.model_config.hf_config)
    return Planner(
        _read_counts(vllm_config, options.lookup_counts),
        learns_from_requests=options.lookup_across_requests,
        has_head=has_head,
        replayed_tokens=0 if why_no_replay(vllm_config) else MAX_TOKENS,
        is_timed=not roles.has_several_ranks(vllm_config),  # each rank plans for itself, and all must agree
    )


def _read_counts(vllm_config: Any, named: str | None) -> AnswerCounts | None:
    if named:
        folder = files.locate(named, patterns=[COUNTS_FILE])
    elif roles.uses_our_draft_head(vllm_config):
        draft_head = vllm_config.speculative_config.draft_model_config
        folder = files.locate(draft_head.model, draft_head.revision, patterns=[files.CONFIG, COUNTS_FILE])
        if not (folder / COUNTS_FILE).exists():  # earlier releases stored none
            return None
    else:
        return None
    counts = AnswerCounts.read(folder, vllm_config.model_config.get_vocab_size())
    compat.logger.info("nano_int8: the lookup has counts for %d contexts, from %s", len(counts.keys), folder)
    return counts
