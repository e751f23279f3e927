"""Keeps the final hidden state of every token that an engine in this process computes."""

from collections import defaultdict
from typing import Any

import torch

from ..errors import NanoError


class StateRecorder:
    def __init__(self, llm: Any) -> None:
        self._runner = runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
        if not hasattr(runner, "input_batch"):
            raise NanoError("vLLM's V2 model runner does not show its hidden states")
        self._rows: defaultdict[str, dict[int, torch.Tensor]] = defaultdict(dict)
        self._sample_tokens, runner.sample_tokens = runner.sample_tokens, self._record_and_sample

    def _record_and_sample(self, *args: Any, **kwargs: Any) -> Any:
        step, batch = self._runner.execute_model_state, self._runner.input_batch
        if step is not None:
            rows = iter(step.hidden_states.to("cpu", torch.float16, copy=True))
            for request, computed in zip(batch.req_ids, batch.num_computed_tokens_cpu.tolist(), strict=False):
                scheduled = step.scheduler_output.num_scheduled_tokens[request]
                # By position, since a preempted request is computed again.
                self._rows[request].update(zip(range(computed, computed + scheduled), rows, strict=False))
        return self._sample_tokens(*args, **kwargs)

    def take(self) -> dict[str, torch.Tensor]:
        """For each request since the last call, by the engine's own id: [tokens, hidden size]."""
        states = {request: torch.stack(list(rows.values())) for request, rows in self._rows.items()}
        self._rows.clear()
        return states
