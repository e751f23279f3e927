"""Whether two models write the same tokens."""

from collections.abc import Sequence
from typing import Any

import torch


@torch.no_grad()
def greedy_token_trace(model: Any, input_ids: torch.Tensor, steps: int = 32) -> torch.Tensor:
    """The `steps` likeliest next tokens, one after another, for each unpadded row. End-of-text does not stop it."""
    if steps < 0:
        raise ValueError(f"steps is {steps}, but cannot be negative.")
    pending, cache = torch.atleast_2d(input_ids), None
    trace = pending.new_empty((len(pending), steps))
    for step in range(steps):
        output = model(input_ids=pending, past_key_values=cache, use_cache=True)
        trace[:, step], cache = output.logits[:, -1].argmax(-1), getattr(output, "past_key_values", None)
        latest = trace[:, step : step + 1]
        pending = torch.cat([pending, latest], dim=1) if cache is None else latest
    return trace if input_ids.ndim > 1 else trace[0]


def token_agreement(
    reference: torch.Tensor | Sequence[int], candidate: torch.Tensor | Sequence[int]
) -> tuple[float, int]:
    """The share of equal tokens, and the length of the equal prefix: the shortest, if there are several rows."""
    first, second = (torch.as_tensor(trace).cpu() for trace in (reference, candidate))
    if first.shape != second.shape:
        raise ValueError(f"The traces differ in shape: {list(first.shape)} and {list(second.shape)}.")
    if not first.numel():
        return 1.0, 0
    equal = first == second
    return int(equal.sum()) / equal.numel(), int(equal.cumprod(-1).sum(-1).min())
