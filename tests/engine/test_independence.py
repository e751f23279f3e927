"""Whatever else an engine is serving, a request gets the tokens and log-probabilities that it gets alone."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from vllm_nano_plugin.checkpoint.read.counts import AnswerCounts

from ..support.cache import INT8
from ..support.drafts import acceptance, drafting, looking_up, one_layer_model, oracle_head
from ..support.engine import engine, model_of
from ..support.images import IMAGE_TOKENS, SEEING, picture, saved_image_reader
from ..support.lora import LINEARS, LINEARS_AND_TABLES, merge_new_adapter
from ..support.models import encode, tiny_model, with_tokenizer

pytestmark = pytest.mark.usefixtures("unpinned_memory")
REQUESTS, VOCABULARY, BLOCK = 12, 320, 32
ROUNDING = 0.01  # in nats. Another request's adapter, keys or rows move a log-probability by 0.1 or more
CHOICES = {
    "temperature": [0, 0, 0.7, 1.0],
    "top_k": [0, 0, 5],
    "top_p": [1.0, 1.0, 0.8],
    "min_p": [0, 0, 0.3],
    "logit_bias": [None, None, {70: 3.0, 71: 4.0}, {80: 4.0}],
    "repetition_penalty": [1.0, 1.0, 1.3],
    "presence_penalty": [0, 0, 0.5],
    "frequency_penalty": [0, 0, 0.5],
    "logprobs": [None, 0, 3, 5],
    "prompt_logprobs": [None, None, 2],
    "min_tokens": [0, 0, 3],
    "max_tokens": [3, 6, 8],
}
GRAMMARS = [None, None, None, {"regex": "[a-f]{12}"}, {"choice": ["yes please", "no thanks"]}]


@dataclass
class Request:
    prompt: dict
    settings: dict
    adapter: object
    arrives: int  # at this step
    is_aborted: bool  # two steps later

    def parameters(self):
        grammar = self.settings["structured_outputs"]
        settings = self.settings | {"structured_outputs": grammar and StructuredOutputsParams(**grammar)}
        return SamplingParams(**copy.deepcopy(settings), output_kind=RequestOutputKind.FINAL_ONLY)


def draw_requests(chooser, adapters, has_images):
    def text(length):
        return [chooser.randrange(3, 250) for _ in range(length)]

    opening = text(2 * BLOCK + 2)  # for prefix hits, of which a head forgoes one block
    for _ in range(REQUESTS):
        prompt = {"prompt_token_ids": chooser.choice([opening, opening, []]) + text(chooser.randrange(2, 12))}
        settings = {name: chooser.choice(values) for name, values in CHOICES.items()}
        settings |= {"seed": chooser.randrange(100), "structured_outputs": chooser.choice(GRAMMARS)}
        settings["n"] = chooser.choice([1, 1, 2]) if settings["temperature"] else 1
        if has_images and chooser.random() < 0.5:
            prompt["prompt_token_ids"] = IMAGE_TOKENS + prompt["prompt_token_ids"]
            prompt["multi_modal_data"] = {"image": picture(chooser.randrange(2))}
        adapter = chooser.choice([None, *adapters])
        yield Request(prompt, settings, adapter, arrives=chooser.randrange(10), is_aborted=chooser.random() < 0.2)


def serve_together(llm, requests):
    """The output of each request that ends, by its number."""
    server, outputs, step = llm.llm_engine, {}, 0
    while step <= max(request.arrives for request in requests) or server.has_unfinished_requests():
        for number, request in enumerate(requests):
            if step == request.arrives:
                server.add_request(str(number), dict(request.prompt), request.parameters(), None, request.adapter)
            if step == request.arrives + 2 and request.is_aborted:
                server.abort_request([str(number)])
        finished = server.step() if server.has_unfinished_requests() else []
        outputs |= {int(output.request_id): output for output in finished if output.finished}
        step += 1
    return outputs


def serve_alone(llm, request):
    prompt, parameters = dict(request.prompt), request.parameters()
    (output,) = llm.generate(prompt, parameters, lora_request=request.adapter, use_tqdm=False)
    return output


def tokens_of(output):
    return [list(answer.token_ids) for answer in output.outputs]


def scores_of(output):
    """Those of each place, largest first, since tokens that nearly tie may change places."""
    places = [*(output.prompt_logprobs or []), *(step for answer in output.outputs for step in answer.logprobs or [])]
    return [score for place in places if place for score in sorted(entry.logprob for entry in place.values())]


def with_counts_of(outputs, folder):
    """Options with which the lookup drafts these very answers."""
    texts = [
        (np.array([*output.prompt_token_ids, *tokens]), len(output.prompt_token_ids))
        for output in outputs
        for tokens in tokens_of(output)
    ]
    AnswerCounts.of(texts * 8, VOCABULARY).write(folder)
    return {"lookup_counts": str(folder)}


ENGINES = [
    "lora",
    "lora lookup int8",
    "lora head",
    "replay",
    "replay gated head",
    "replay head int8",
    "images lora",
    "images replay lookup int8",
]
CASES = [(features, seed) for seed, features in enumerate(ENGINES)]
MORE_CASES = [pytest.param(features, seed + 100, marks=pytest.mark.slow) for features, seed in CASES]


@pytest.mark.parametrize(("features", "seed"), CASES + MORE_CASES)
def test_a_request_in_a_mixed_batch_gets_what_it_gets_alone(features, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_nano_plugin.serving.cpu.replay.replayer._SIGHTINGS", 1)
    settings = {"skip_tokenizer_init": False, "block_size": BLOCK, "max_model_len": 128, "max_logprobs": 5}
    if "images" in features:
        model, folder = saved_image_reader(tmp_path / "model")
        settings |= SEEING | {"quantization": "nano_int8"}
    else:
        model = tiny_model(vocab_size=VOCABULARY, tie_word_embeddings=False)
        if "head" in features:
            model = one_layer_model("qwen3", vocab_size=VOCABULARY)
        folder = with_tokenizer(encode(model).save(tmp_path / "model"))
    adapters = []
    if "lora" in features:
        targets = LINEARS if "images" in features else LINEARS_AND_TABLES
        adapters = [merge_new_adapter(model, tmp_path / f"adapter{n}", targets, number=n) for n in (1, 2, 3)]
        settings |= {"enable_lora": True, "max_lora_rank": 8, "max_loras": 2}
    if "int8" in features:
        settings |= INT8
    requests = list(draw_requests(random.Random(seed), adapters, "images" in features))

    options = {"activations": "weight_only"}  # so that a last bit of an adapter's sum changes no int8 code
    with engine(folder, options | {"replay": False}, **settings) as llm:
        alone = [serve_alone(llm, request) for request in requests]

    settings |= {"enable_prefix_caching": True, "max_num_seqs": 6}
    if "lookup" in features:
        settings |= looking_up(3)
        options |= with_counts_of(alone, tmp_path)
    if "head" in features:
        settings |= drafting(oracle_head(folder, tmp_path / "head"), 2)
        options["gate_drafts"] = "gated" in features
    with engine(folder, options, **settings) as llm:
        # Later rounds find cached prefixes, and recordings that have been checked.
        rounds = [serve_together(llm, requests) for _ in range(3 if "replay" in features else 2)]
        if "replay" in features:
            assert model_of(llm).forward.replayed_steps
        if "speculative_config" in settings and "gated" not in features:  # a gate may find that none pays
            assert acceptance(llm)[0] > 0

    for together in rounds:
        assert together.keys() >= {number for number, request in enumerate(requests) if not request.is_aborted}
        for number, output in together.items():
            assert tokens_of(output) == tokens_of(alone[number]), requests[number]
            assert scores_of(output) == pytest.approx(scores_of(alone[number]), abs=ROUNDING), requests[number]
    assert any(output.num_cached_tokens for output in rounds[-1].values())
