"""Answers from vLLM, which refills its batch and multiplies in int8."""

import gc
from collections.abc import Callable, Collection
from importlib.util import find_spec
from itertools import takewhile
from typing import Any

import torch

from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import QUANT_METHOD
from ..errors import NanoError
from ..serving.engine import sampling as sampling_parameters
from ..serving.engine import start_engine
from .answers import CACHE_BYTES, LEAST_TOKENS, Answer, Sampling

_SEQUENCES = 128
_BATCH = 3 * _SEQUENCES  # a finished answer's place is filled at once


class EngineAnswerer:
    def __init__(self, target: Checkpoint, tokens: int, stop_tokens: Collection[int]) -> None:
        """Raises NanoError where no engine can show its hidden states."""
        if not find_spec("vllm"):
            raise NanoError("vLLM is not installed")
        settings: dict[str, Any] = {
            "quantization": QUANT_METHOD,
            "kv_cache_memory_bytes": CACHE_BYTES,
            "enforce_eager": True,
        }
        self._llm = start_engine(str(target.folder), tokens=tokens, sequences=_SEQUENCES, **settings)
        from ..serving.compat import keep_earlier_instances_working  # imports vLLM, whose environment is only now set
        from ..serving.engine import served_model
        from ..serving.states import StateRecorder

        keep_earlier_instances_working(served_model(self._llm))
        self._stop_tokens = sorted(stop_tokens)
        try:
            self._recorder = StateRecorder(self._llm)
        except NanoError:
            self.close()
            raise

    def batch_size(self, tokens: int) -> int:
        return _BATCH

    def answer(self, prompts: list[list[int]], sampling: Sampling, out_of_time: Callable[[], bool]) -> list[Answer]:
        engine = self._llm.llm_engine
        # A token's state exists only once the next is asked for, so one more is written and then dropped.
        parameters = sampling_parameters(
            sampling.max_tokens + 1, temperature=sampling.temperature, stop_token_ids=self._stop_tokens
        )
        requests = [
            engine.add_request(str(row), {"prompt_token_ids": prompt}, parameters) for row, prompt in enumerate(prompts)
        ]
        written: list[list[int]] = [[] for _ in prompts]
        steps = 0
        while engine.has_unfinished_requests():
            for output in engine.step():
                written[int(output.request_id)] = list(output.outputs[0].token_ids)
            steps += 1
            if steps > LEAST_TOKENS and out_of_time():
                engine.abort_request([str(row) for row in range(len(prompts))])
        states = self._recorder.take()
        begun = takewhile(lambda row: len(written[row]) > 1 or not out_of_time(), range(len(prompts)))
        return [_answer(prompts[row], written[row], states[requests[row]]) for row in begun]

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
        vars(self).clear()
        gc.collect()  # training needs the cache's memory


def _answer(prompt: list[int], written: list[int], states: torch.Tensor) -> Answer:
    ids = torch.tensor(prompt + written[:-1])
    return Answer(ids, states[: len(ids)].clone(), len(prompt))
