"""The lookup, and an MTP head that drafts together with it, as vLLM's speculators."""

from contextlib import suppress
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ..draft_head import Enough, choose_tokens
from .drafts import PlannedDrafts

_NUM_SAMPLED = 4  # its place among the arguments of `propose` that follow the batch


class LookupSpeculator(BaseSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self.drafts, self._device = PlannedDrafts(vllm_config, req_states, has_head=False), device

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The lookup runs on the host."""

    def capture(self) -> None:
        """The lookup runs on the host."""

    def propose(self, input_batch: Any, *args: Any, dummy_run: bool = False, **kwargs: Any) -> torch.Tensor:
        if dummy_run:
            return self.drafts.blank(input_batch, self._device)
        self.drafts.begin(input_batch, args[_NUM_SAMPLED], kwargs.get("num_speculative_tokens"))
        return self.drafts.finish(input_batch)


class GatedHeadSpeculator(MTPSpeculator):
    _is_dummy_run = True

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        self.drafts = PlannedDrafts(vllm_config, req_states, has_head=True)

    def propose(self, input_batch: Any, *args: Any, dummy_run: bool = False, **kwargs: Any) -> torch.Tensor:
        self._is_dummy_run = dummy_run
        if dummy_run:
            return super().propose(input_batch, *args, dummy_run=True, **kwargs)
        self.drafts.begin(input_batch, args[_NUM_SAMPLED], kwargs.get("num_speculative_tokens"))
        if self.drafts.planner.wants_head():
            with suppress(Enough):
                super().propose(input_batch, *args, **kwargs)
        return self.drafts.finish(input_batch)

    def sample_draft(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._is_dummy_run:
            return super().sample_draft(hidden_states, *args, **kwargs)
        return choose_tokens(self.drafts.planner, self.model, hidden_states)
