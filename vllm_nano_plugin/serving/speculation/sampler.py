"""Mends vLLM's CPU rejection sampler, which drafting relies on."""

import inspect
import time
from typing import Any

import torch

from ..compat import logger


def repair_sampler() -> None:
    """Probe the CPU rejection sampler for three known faults, and mend those that it has."""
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
