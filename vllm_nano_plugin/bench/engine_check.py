"""Serves a tiny model of its own making on this machine's device, and compares the answers with transformers'."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from ..checkpoint.format.schema import QUANT_METHOD
from ..kernels.cache_layout import INT8_CACHE
from ..numerics.divergence import token_kl
from ..serving.backends.base import Backend
from ..serving.offline.engine import kernel_names, sampling
from .kernel_checks import Check
from .process import MeasuredEngine

MAX_KL = 0.01  # rounding gives about 0.001, and a misplaced weight or a stale graph 0.1 or more
_PROMPTS, _STEPS = [list(range(3, 12)), list(range(40, 60))], 16
_SIZES = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "head_dim": 128}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_MODES: dict[str, dict[str, Any]] = {
    "engine, eager": {"enforce_eager": True, "hf_overrides": {"nano": {"replay": False}}},
    "engine, with graphs or replay": {},
}
_WITH_INT8_CACHE = {"engine, with the int8 cache": {"kv_cache_dtype": INT8_CACHE}}
_IN_BFLOAT16 = {"engine, folded": {"dtype": "bfloat16", "hf_overrides": {"nano": {"activations": "folded"}}}}


def check_engine(backend: Backend) -> Iterator[Check]:
    # Ascend's int8 cache needs a calibrated checkpoint, and a CPU's needs our own kernels.
    has_int8_cache = backend.device_type in ("cpu", "cuda") and backend.usable_kernels(torch.float16)
    modes = _MODES | _WITH_INT8_CACHE if has_int8_cache else _MODES
    if backend.usable_kernels(torch.bfloat16):  # its stream is then in another dtype than the model
        modes = modes | _IN_BFLOAT16
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = Qwen3Config(**_SIZES, **_HEADS, initializer_range=0.04, tie_word_embeddings=True)
        reference = Qwen3ForCausalLM(config).half().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        for mode, arguments in modes.items():
            yield _check_mode(Path(folder), reference.float(), mode, arguments)


def _check_mode(folder: Path, reference: Any, mode: str, arguments: dict[str, Any]) -> Check:
    arguments = arguments | {"tokens": 64, "sequences": len(_PROMPTS), "quantization": QUANT_METHOD, "max_logprobs": -1}
    dtype = arguments.get("dtype", "float16")
    try:
        with MeasuredEngine(str(folder), **arguments) as process:
            kernels, answers = process.run(kernel_names), process.run(_answer)
    except Exception as failure:  # whatever the vendor's stack raises belongs in the report
        return Check.failed("", dtype, mode, failure)
    divergences = []
    for prompt, (tokens, served) in zip(_PROMPTS, answers, strict=True):
        exact = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        divergences.append(token_kl(exact, torch.tensor(served)))
    worst = float(torch.cat(divergences).max())
    return Check(", ".join(kernels), dtype, mode, worst <= MAX_KL, worst)


def _answer(llm: Any) -> list[tuple[list[int], list[list[float]]]]:
    """Each prompt's tokens, and every log-probability of every step."""
    prompts = [{"prompt_token_ids": prompt} for prompt in _PROMPTS]
    outputs = llm.generate(prompts, sampling(_STEPS, ignore_eos=True, logprobs=-1), use_tqdm=False)
    answers = [output.outputs[0] for output in outputs]
    vocabulary = range(_SIZES["vocab_size"])
    return [
        (list(answer.token_ids), [[step[token].logprob for token in vocabulary] for step in answer.logprobs])
        for answer in answers
    ]
