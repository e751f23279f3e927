"""Keeps the final hidden state of every token that an engine computes."""

from collections import defaultdict
from typing import Any

import torch

from .. import compat


class StateRecorder:
    def __init__(self) -> None:
        self._rows: defaultdict[str, dict[int, torch.Tensor]] = defaultdict(dict)

    def record(self, runner: Any, scheduler_output: Any) -> None:
        """Between a step's forward pass and its sampling."""
        rows = iter(runner.execute_model_state.hidden_states.to("cpu", torch.float16, copy=True))
        for request, positions in compat.rows_of_step(runner, scheduler_output):
            self._rows[request].update(zip(positions, rows, strict=False))  # a preempted request is computed again

    def take(self) -> dict[str, torch.Tensor]:
        """For each request since the last call, by the engine's own id: [tokens, hidden size]."""
        states = {request: torch.stack(list(rows.values())) for request, rows in self._rows.items()}
        self._rows.clear()
        return states
