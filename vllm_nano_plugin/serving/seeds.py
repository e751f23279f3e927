"""Keeps a seeded request's draws its own, on the V1 runner of a CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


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
