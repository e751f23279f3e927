"""Mends for the V1 runner's rejection sampler on a CPU. patches.py names each fault."""

from collections.abc import Callable
from typing import Any

import torch

from ... import patches
from ...patch import Patch, Wrap


def _without_gumbel_flag(recover: Callable[..., None]) -> Callable[..., None]:
    def recover_in_float32(*args: Any, USE_FP64_GUMBEL: bool = False, **kwargs: Any) -> None:
        recover(*args[:5], args[5].float(), *args[6:], **kwargs)

    return recover_in_float32


def _expand(
    x: torch.Tensor, cu_num_tokens: torch.Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """vLLM's CPU kernel fills an integer copy of its output and drops it, leaving uninitialised memory."""
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)


def _allowing_no_rows(mask: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda logits, k, p: mask(logits, k, p) if len(logits) else logits


SAMPLER_MENDS: list[tuple[Patch, Wrap]] = [
    (patches.RECOVERY_KERNEL, _without_gumbel_flag),
    (patches.EXPANSION_TO_DRAFTS, lambda _: _expand),
    (patches.TOP_K_WITHOUT_DRAFTS, _allowing_no_rows),
]
