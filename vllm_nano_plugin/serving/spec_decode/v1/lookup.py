"""The lookup as a `custom_class` proposer, for vLLM's V1 runner."""

from typing import Any

import numpy as np

from ..gating import new_planner


class LookupProposer:
    """Drafts from each request's own text, and from counts of the model's answers, as far as that pays."""

    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config

    def load_model(self, target: Any) -> None:
        self._planner = new_planner(self._config)

    def dummy_run(self, *args: Any, **kwargs: Any) -> None:
        """There is no model to warm up."""

    def propose(
        self, sampled_token_ids: list[list[int]], num_tokens_no_spec: np.ndarray, token_ids_cpu: np.ndarray, **_: Any
    ) -> list[list[int]]:
        lengths = num_tokens_no_spec[: len(sampled_token_ids)].tolist()
        texts = [token_ids_cpu[row, :length] for row, length in enumerate(lengths)]
        limit = self._config.speculative_config.num_speculative_tokens
        self._planner.begin(texts, list(map(len, sampled_token_ids)), limit)
        return self._planner.finish()
