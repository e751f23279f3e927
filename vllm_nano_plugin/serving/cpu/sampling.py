"""Sampling on the V1 runner of a CPU: without sorting the whole vocabulary, and with each seed's draws its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .. import patches

CANDIDATES = 512


def keep_nucleus(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor) -> bool:
    """Mask `logits` by vLLM's rule, if only each row's likeliest tokens matter. Says whether it did."""
    vocabulary = logits.shape[1]
    k = torch.full_like(p, vocabulary, dtype=torch.long) if k is None else k.long()
    has_top_k = k < vocabulary
    if vocabulary <= CANDIDATES or (has_top_k & (k > CANDIDATES)).any():
        return False
    ids = logits.topk(CANDIDATES, sorted=False).indices.sort().values
    values, order = logits.gather(1, ids).sort(stable=True)  # ascending, as vLLM sorts
    least = values[:, :1].clone()
    kth = values.gather(1, (CANDIDATES - k).clamp_min(0)[:, None])
    values.masked_fill_(has_top_k[:, None] & (values < kth), -torch.inf)
    log_total = torch.where(has_top_k, values.logsumexp(1), logits.logsumexp(1))
    probabilities = (values - log_total[:, None]).exp()
    mass_above = probabilities.flip(1).cumsum(1).flip(1) - probabilities
    values.masked_fill_(mass_above >= p[:, None], -torch.inf)
    # A token beyond the candidates is no likelier than the least of them, so it goes if that one and its equals do.
    are_enough = (values != least).all() & (has_top_k <= (kth > least)[:, 0]).all() & (has_top_k | (p < 1)).all()
    if not (are_enough and log_total.isfinite().all()):
        return False
    logits.fill_(-torch.inf).scatter_(1, ids.gather(1, order), values)
    return True


def _sample(original: Callable[..., Any], logits: torch.Tensor, generators: Any, k: Any, p: Any) -> Any:
    if p is not None and keep_nucleus(logits, k, p):
        k = p = None
    return original(logits, with_every_row(generators, len(logits)), k, p)


def likeliest_tokens(logits: torch.Tensor) -> torch.Tensor:
    """NumPy's search is vectorised, and ten times as quick as torch's."""
    return torch.from_numpy(logits.detach().float().numpy().argmax(-1)).view(-1)


def use_quick_sampling(sampler: Any) -> None:
    """For the V1 runner's sampler."""
    patches.NUCLEUS_SAMPLING.apply_to(sampler.topk_topp_sampler, lambda original: partial(_sample, original))
    patches.GREEDY_SAMPLING.apply_to(sampler, lambda _: likeliest_tokens)


class _Spare(torch.Generator):
    """The runner winds a generator back after a draw that it discards, which only a GPU's allows."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "_Spare":
        return self


def sparing_generators(runner: Any, sample_tokens: Callable[..., Any]) -> Callable[..., Any]:
    """A request whose prompt is not yet all read draws from a spare, so its answer does not depend on the chunks."""
    spare = _Spare()

    def sample(*args: Any, **kwargs: Any) -> Any:
        batch = runner.input_batch
        if not batch.generators:
            return sample_tokens(*args, **kwargs)
        unread = np.flatnonzero(runner.discard_request_mask.np[: batch.num_reqs]).tolist()
        spared = {row: batch.generators[row] for row in unread if row in batch.generators}
        batch.generators.update(dict.fromkeys(spared, spare))
        try:
            return sample_tokens(*args, **kwargs)
        finally:
            batch.generators.update(spared)

    return sample


def with_every_row(generators: dict[int, torch.Generator], rows: int) -> dict[int, torch.Generator]:
    """Older releases ignore every seed in a batch unless each request has one."""
    return {row: generators.get(row, torch.default_generator) for row in range(rows)} if generators else generators
