"""The int8 KV cache against our float one and llama.cpp's. docs/kv-cache.md has the method and the results."""

import argparse
import statistics
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from llama_cpp import SETTINGS, LlamaCpp, gguf_model
from models import MODELS, float_model, nano_model

from vllm_nano_plugin.bench.process import MeasuredEngine
from vllm_nano_plugin.bench.rounds import Rate, sample_in_turns
from vllm_nano_plugin.bench.workloads import Decode, Prefill, engine_size
from vllm_nano_plugin.progress import Progress
from vllm_nano_plugin.serving.offline.engine import served_model

CACHES = {"float": "auto", "int8": "int8_per_token_head"}
BLOCK_TOKENS, LONGEST, STREAMS = 128, 8192, 16
BLOCKS = STREAMS * (LONGEST // 2 // BLOCK_TOKENS + 1) + 1


def fill_cache(llm):
    """With random keys and values, in every slot. Returns the bytes that a token takes."""
    token_bytes = 0
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        if hasattr(layer, "kv_cache"):
            keys = torch.randn(BLOCK_TOKENS, layer.num_kv_heads, layer.head_size).to(layer.dtype)
            for slots in torch.arange(BLOCKS * BLOCK_TOKENS).split(BLOCK_TOKENS):
                layer.impl.do_kv_cache_update(layer, keys, keys, layer.kv_cache, slots)
            token_bytes += layer.kv_cache[0].nbytes // BLOCK_TOKENS
    return token_bytes


@dataclass(frozen=True)
class DecodeInFilledCache(Decode):
    """Reading so many long prompts would take many minutes, so the model skips them."""

    def __call__(self, llm):
        model, config = served_model(llm), llm.llm_engine.model_config
        forward = model.forward

        def skipping_prompts(*, positions, **inputs):
            if len(positions) > self.batch:
                return torch.zeros(len(positions), config.get_hidden_size(), dtype=config.dtype)
            return forward(positions=positions, **inputs)

        with patch.object(model, "forward", skipping_prompts):
            return super().__call__(llm)


def llama_cpp_rates(name, scratch, one_stream, many_streams):
    """Once each, since it must read the prompts, which takes minutes. Many streams get copies of one prompt's cache."""
    model = gguf_model(float_model(name, scratch), "Q8_0", scratch / name)
    llama = LlamaCpp(model, [*SETTINGS["flash attention"], "-ctk", "q8_0", "-ctv", "q8_0", "-pps"])
    alone, together = (llama.rates(w.prompt_tokens, w.steps, w.batch) for w in (one_stream, many_streams))
    return alone["speed_tg"], together["speed_tg"], alone["speed_pp"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("scratch", type=Path, help="a folder for the model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-rounds", type=int, default=2)
    parser.add_argument("--llama-cpp", action="store_true", help="also time it with its q8_0 cache")
    given = parser.parse_args()
    given.scratch.mkdir(exist_ok=True)

    steps, progress = 8, Progress(True)
    decoding = [DecodeInFilledCache(1, steps, LONGEST - steps - 1), DecodeInFilledCache(STREAMS, steps, LONGEST // 2)]
    workloads = [*decoding, Prefill(LONGEST - 1)]
    size = engine_size(workloads) | {"block_size": BLOCK_TOKENS, "num_gpu_blocks_override": BLOCKS}
    with ExitStack() as stack:
        model = str(nano_model(given.model, given.scratch))
        engines = {n: stack.enter_context(MeasuredEngine(model, kv_cache_dtype=d, **size)) for n, d in CACHES.items()}
        token_bytes = {name: engine.run(fill_cache) for name, engine in engines.items()}
        print(f"tokens in the same memory: {token_bytes['float'] / token_bytes['int8']:.2f}")
        for workload in workloads:
            is_prompt = isinstance(workload, Prefill)
            trials = {name: partial(engine.run, workload) for name, engine in engines.items()}
            rounds = given.prompt_rounds if is_prompt else given.rounds
            rates = sample_in_turns(trials, rounds, progress, warm_up=not is_prompt)
            ratio = statistics.median(ours / theirs for ours, theirs in zip(rates["int8"], rates["float"], strict=True))
            shown = ", ".join(f"{name} {Rate.of(samples)}" for name, samples in rates.items())
            print(f"{workload.name}: {shown} tokens a second; ratio {ratio:.2f}", flush=True)
    if given.llama_cpp:
        for workload, rate in zip(workloads, llama_cpp_rates(given.model, given.scratch, *decoding), strict=True):
            print(f"{workload.name}: llama.cpp {rate:.1f} tokens a second")


if __name__ == "__main__":
    main()
