"""The lookup for vLLM 0.35, whose only runner keeps the texts on the device and verifies a fixed number of drafts."""

from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ..compat import logger
from .gating import new_planner


class LookupSpeculator(BaseSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self._config, self._device, self._states = vllm_config, device, req_states
        self._length = vllm_config.speculative_config.num_speculative_tokens
        self._texts = np.zeros((req_states.max_num_reqs, req_states.max_model_len), np.int32)
        self._copied = [0] * req_states.max_num_reqs
        self.reset_state()
        logger.info("nano_int8: the lookup drafts a fixed length, since the V2 runner verifies every slot")

    def reset_state(self) -> None:
        self._planner = new_planner(self._config)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._copied[req_index] = 0

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The lookup runs on the host."""

    def capture(self) -> None:
        """The lookup runs on the host."""

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        *args: Any,
        dummy_run: bool = False,
        **kwargs: Any,
    ) -> torch.Tensor:
        drafts = np.zeros((input_batch.num_reqs, self._length), np.int64)  # token 0 is a guess like any other
        if not dummy_run:
            self._planner.begin(self._copy_texts(input_batch), num_sampled[: len(drafts)].tolist(), self._length)
            for row, draft in enumerate(self._planner.finish(is_gated=False)):
                drafts[row, : len(draft)] = draft
        return torch.from_numpy(drafts).to(self._device)

    def _copy_texts(self, input_batch: Any) -> list[np.ndarray]:
        """Only what each has gained since the last step, and all in one transfer."""
        slots = input_batch.idx_mapping_np.tolist()
        lengths = self._states.total_len.gpu[input_batch.idx_mapping].clamp_max(self._texts.shape[1]).tolist()
        places = [np.arange(self._copied[slot], length) for slot, length in zip(slots, lengths, strict=True)]
        rows, columns = np.repeat(slots, list(map(len, places))), np.concatenate(places)
        self._texts[rows, columns] = self._states.all_token_ids.gpu[rows, columns].cpu().numpy()
        for slot, length in zip(slots, lengths, strict=True):
            self._copied[slot] = length
        return [self._texts[slot, :length] for slot, length in zip(slots, lengths, strict=True)]
