"""Real vLLM engines, sized for tiny models."""

import gc
from contextlib import contextmanager
from unittest.mock import patch

import torch

from .models import IDS

DEFAULTS = dict(
    skip_tokenizer_init=True,
    enforce_eager=True,
    dtype="float32",
    max_model_len=64,
    max_num_seqs=4,
    max_num_batched_tokens=64,
    kv_cache_memory_bytes=16 << 20,
    gpu_memory_utilization=0.05,
    max_logprobs=-1,
    enable_prefix_caching=False,
)
# A float model is then rounded and served as its plain checkpoint is. By default its rows would be rotated.
PLAINLY = {"quantization": "nano_int8", "nano": {"activations": "outliers"}}


@contextmanager
def engine(model, nano=None, **arguments):
    from vllm import LLM

    # vLLM collects garbage several times as it starts and stops. That takes seconds, unless older objects stay frozen.
    gc.collect()
    gc.freeze()
    try:
        with patch("gc.freeze"):
            llm = LLM(str(model), **DEFAULTS | ({"hf_overrides": {"nano": nano}} if nano else {}) | arguments)
    finally:
        torch.set_default_dtype(torch.float32)  # 0.23 leaves the model's behind when a load fails
    try:
        yield llm
    finally:
        with patch("gc.unfreeze"):
            llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts, lora=None, **sampling):
    from vllm import SamplingParams

    parameters = SamplingParams(**{"temperature": 0, "detokenize": False, "max_tokens": 1} | sampling)
    prompts = [{"prompt_token_ids": [int(token) for token in prompt]} for prompt in prompts]
    return llm.generate(prompts, parameters, use_tqdm=False, lora_request=lora)


def as_row(logprobs):
    return [logprobs[token].logprob for token in range(len(logprobs))]


def score(llm, ids=IDS, lora=None):
    """Log-probabilities [sequences, length - 1, vocabulary]; position t predicts token t + 1."""
    outputs = generate(llm, ids, lora, prompt_logprobs=-1)
    return torch.tensor([[as_row(entry) for entry in output.prompt_logprobs[1:]] for output in outputs])


def served_logprobs(model, ids=IDS, **arguments):
    with engine(model, **arguments) as llm:
        return score(llm, ids)


def model_of(llm):
    return llm.apply_model(lambda model: model)[0]


def shares_table(model):
    """Whether the head multiplies by the embedding's own rows, and holds none."""
    head = model.lm_head
    return head is model.model.embed_tokens or not any(parameter.numel() for parameter in head.parameters())


def inspect_models_in_process():
    """vLLM starts a new interpreter to look at each class that it has not seen, which takes half a minute."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
