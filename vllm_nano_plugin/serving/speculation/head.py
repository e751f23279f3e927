"""Runs an MTP head only as far as it pays, and lets the lookup overrule and extend its tokens."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ...speculation.planner import Planner
from .. import compat
from ..drafting import likeliest


class _Enough(Exception):
    """Leaves vLLM's loop over the head's passes, whose length is fixed before the first."""


class GatedHead:
    """Takes the place of a V1 runner's `propose_draft_token_ids`, and of its proposer's choice of a token."""

    def __init__(self, runner: Any, planner: Planner) -> None:
        self._runner, self._planner = runner, planner
        self._run_head, runner.propose_draft_token_ids = runner.propose_draft_token_ids, self._propose
        runner.drafter._greedy_sample = self._choose_tokens

    def _propose(self, scheduler_output: Any, sampled: Any, *args: Any, **kwargs: Any) -> list[list[int]]:
        limit = compat.draft_limit(self._runner, scheduler_output)
        self._planner.begin(*self._texts(sampled), limit)
        if self._planner.wants_head():
            # A pass that is skipped leaves a gap in the head's own cache. That can cost drafts, never an answer.
            with suppress(_Enough):
                self._run_head(scheduler_output, sampled, *args, **kwargs)
        return self._planner.finish()

    def _texts(self, sampled: torch.Tensor | list[list[int]]) -> tuple[list[np.ndarray], list[int]]:
        """Each request's text, and how many of its tokens are new."""
        batch = self._runner.input_batch
        lengths = batch.num_tokens_no_spec[: batch.num_reqs].tolist()
        if isinstance(sampled, torch.Tensor):  # the runner has yet to store these, and will write the same there
            in_prompt = self._runner.discard_request_mask.np
            sampled = [
                [] if in_prompt[row] else [token for token in tokens if token >= 0]
                for row, tokens in enumerate(sampled.tolist())
            ]
            for row, tokens in enumerate(sampled):
                batch.token_ids_cpu[row, lengths[row] : lengths[row] + len(tokens)] = tokens
                lengths[row] += len(tokens)
        return [batch.token_ids_cpu[row, :length] for row, length in enumerate(lengths)], list(map(len, sampled))

    def _choose_tokens(self, hidden_states: torch.Tensor) -> torch.Tensor:
        head = self._runner.drafter.model
        if hasattr(head, "likeliest_tokens"):
            tokens, probabilities = head.likeliest_tokens(hidden_states)
        else:
            tokens, probabilities = likeliest(head.compute_logits(hidden_states))
        chosen = self._planner.add_head_tokens(tokens.tolist(), probabilities.nan_to_num().tolist())
        if not self._planner.wants_head():
            raise _Enough
        return tokens.new_tensor(chosen)
