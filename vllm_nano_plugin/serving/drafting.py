"""What vLLM's speculative decoding needs before a Nano model can rely on it. Nothing here runs for other models."""

import inspect
import sys
import time
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import Any

import torch
from vllm.platforms import current_platform

from ..errors import OptionError
from .compat import logger

# The V1 proposers. vllm-ascend's overrides the method that is wrapped.
_PROPOSERS = (
    ("vllm.v1.spec_decode.llm_base_proposer", "SpecDecodeBaseProposer"),
    ("vllm_ascend.spec_decode.llm_base_proposer", "AscendSpecDecodeBaseProposer"),
)


class Drafter:
    """A draft model that always gets the target's head, and is told when a round of drafting begins."""

    lm_head: Any
    step = 0

    def join_target(self, vllm_config: Any) -> None:
        """Arrange to share its embedding and head. Call while being built: the proposer hands them over next."""
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise OptionError("A draft head shares the target's embedding, so it cannot run under pipeline parallel.")
        for module, name in _PROPOSERS:
            proposer = getattr(sys.modules.get(module), name, None)
            if proposer and not hasattr(proposer._maybe_share_embeddings, "adopts_drafters"):
                proposer._maybe_share_embeddings = _adopting(proposer._maybe_share_embeddings)


def _adopting(share_embeddings: Callable[..., None]) -> Callable[..., None]:
    @wraps(share_embeddings)
    def share(proposer: Any, target: Any) -> None:
        share_embeddings(proposer, target)
        drafter = proposer.model
        if not isinstance(drafter, Drafter):
            return
        drafter.lm_head = target.lm_head  # vllm-ascend 0.23 hands it only to DeepSeek's drafters
        # No proposer passes the step, and neither row counts nor a running count reveal it.
        for name in ("propose", "_run_merged_draft", "_runnable", "dummy_run"):
            if inspect.ismethod(entry := getattr(proposer, name, None)):
                setattr(proposer, name, _restarting(entry, drafter))

    share.adopts_drafters = True  # type: ignore[attr-defined]
    return share


def _restarting(entry: Callable[..., Any], drafter: Drafter) -> Callable[..., Any]:
    @wraps(entry)
    def begin_round(*args: Any, **kwargs: Any) -> Any:
        drafter.step = 0
        return entry(*args, **kwargs)

    return begin_round


def repair_sampler() -> None:
    """Probe the CPU rejection sampler for three known faults, and mend those that it has."""
    if not current_platform.is_cpu() or not find_spec("vllm.v1.sample.rejection_sampler"):  # 0.35 has dropped it
        return
    from vllm.v1.sample import rejection_sampler as sampler

    for fault, repair in (
        ("it does not start", _accept_gumbel_flag),
        ("it garbles temperature, top_k and top_p", _expand_correctly),
        ("it fails on top_k when there are no drafts", _allow_no_rows),
    ):
        if repair(sampler):
            logger.info("nano_int8: mended vLLM's CPU rejection sampler, as %s", fault)


def _accept_gumbel_flag(sampler: Any) -> bool:
    """0.23 passes a keyword that its own CPU kernel lacks."""
    kernel = getattr(sampler, "sample_recovered_tokens_kernel", None)
    original: Any = getattr(kernel, "func", None)
    if kernel is None or original is None or "USE_FP64_GUMBEL" in inspect.signature(original).parameters:
        return False

    def recover(*args: Any, USE_FP64_GUMBEL: bool = False, **kwargs: Any) -> None:
        original(*args[:5], args[5].float(), *args[6:], **kwargs)

    kernel.func = recover
    return True


def _expand_correctly(sampler: Any) -> bool:
    """The CPU kernel fills an integer copy of its output and drops it, leaving uninitialised memory."""
    # Fresh values, since recycled memory may hold those of an earlier probe.
    values = 0.1 + torch.rand(2, dtype=torch.float32, generator=torch.Generator().manual_seed(time.time_ns()))
    if torch.equal(
        sampler.expand_batch_to_tokens(values, torch.tensor([2, 3], dtype=torch.int32), 3), values[[0, 0, 1]]
    ):
        return False

    def expand(
        x: torch.Tensor, cu_num_tokens: torch.Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
    ) -> torch.Tensor:
        counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
        return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)

    sampler.expand_batch_to_tokens = expand
    return True


def _allow_no_rows(sampler: Any) -> bool:
    """0.32 sends a step without drafts through the sampler, and takes the maximum of nothing."""
    original = sampler.apply_top_k_top_p
    try:
        original(torch.empty(0, 8, dtype=torch.float32), torch.empty(0, dtype=torch.int32), None)
    except (RuntimeError, IndexError):
        sampler.apply_top_k_top_p = lambda logits, k, p: original(logits, k, p) if len(logits) else logits
        return True
    return False
