"""Runs a real vLLM engine in this process, for the commands that measure."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Read when vLLM is imported or starts. The user's own settings win.
_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding would keep a core for a front end that is not there
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def start_engine(model: str, *, tokens: int, sequences: int = 1, **arguments: Any) -> Any:
    """An `LLM` with room for `sequences` requests of `tokens` tokens, which it takes as ids."""
    os.environ.update(_ENVIRONMENT | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    from transformers import PreTrainedConfig
    from vllm import LLM
    from vllm.platforms import current_platform

    config = PreTrainedConfig.get_config_dict(model)[0]
    sizes = config.get("text_config", config)
    head_dim = sizes.get("head_dim") or sizes["hidden_size"] // sizes["num_attention_heads"]
    kv_heads = sizes.get("num_key_value_heads") or sizes["num_attention_heads"]
    # Keys and values in up to four bytes, a draft layer, and whole blocks of 128 tokens.
    cache_bytes = 8 * kv_heads * head_dim * (sizes["num_hidden_layers"] + 1) * (tokens + 256) * sequences
    defaults = {
        "skip_tokenizer_init": True,
        "use_tqdm_on_load": False,
        "enable_prefix_caching": False,
        "max_model_len": tokens,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": max(tokens, sequences),
        "kv_cache_memory_bytes": max(cache_bytes, 64 << 20),
        # vLLM wants this share to be free even when the cache's size is given.
        "gpu_memory_utilization": 0.01,
    }
    if current_platform.is_cpu():
        defaults["distributed_executor_backend"] = "uni"
    return LLM(model, **defaults | arguments)


def sampling(max_tokens: int, **parameters: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(**{"temperature": 0, "detokenize": False, "max_tokens": max_tokens} | parameters)


def served_model(llm: Any) -> Any:
    return llm.apply_model(lambda model: model)[0]


def kernel_names(llm: Any) -> list[str]:
    from .methods import NanoLinearMethod

    methods = (getattr(module, "quant_method", None) for module in served_model(llm).modules())
    kernels = (method.kernel for method in methods if isinstance(method, NanoLinearMethod))
    return sorted({f"{kernel.name} ({kernel.config.activations})" for kernel in kernels})


@contextmanager
def engine_scorer(model: str, tokens: int, **arguments: Any) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yields a function from a row of token ids to the engine's logits at every position.

    `prompt_logprobs` would build a Python object for each of them, so the model's output is read instead.
    """
    llm = start_engine(model, tokens=tokens + 1, enforce_eager=True, **arguments)
    network, states = served_model(llm), []
    network.register_forward_hook(lambda module, inputs, output: states.append(output.clone()))

    def logits(ids: torch.Tensor) -> torch.Tensor:
        states.clear()
        llm.generate({"prompt_token_ids": ids.tolist()}, sampling(1), use_tqdm=False)
        with torch.inference_mode():
            return network.compute_logits(torch.cat(states)[: len(ids)])

    try:
        yield logits
    finally:
        llm.llm_engine.engine_core.shutdown()
