"""Nothing compiles under a request, and the warm-up leaves nothing behind."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from vllm_nano_plugin.serving.compat import WITH_SPECULATOR_REGISTRY, WITH_V1_RUNNER, runner_kind, vllm_is
from vllm_nano_plugin.serving.worker.warm_up import count_ranks

from ..support.drafts import looking_up
from ..support.engine import engine, generate, inspect_models_in_process, model_of
from ..support.models import IDS, encode, tiny_model


@pytest.fixture
def folder(tmp_path):
    return encode(tiny_model()).save(tmp_path / "nano")


def test_torch_compiles_nothing_for_a_request(folder, monkeypatch):
    from torch._dynamo import convert_frame

    compiled = []
    doubled = torch.compile(lambda x: 2 * x)  # as some families' routers are

    def note(code, *_, **__):
        compiled.append(code.co_name)
        raise RuntimeError(f"{code.co_name} would compile")

    def call_it(_, inputs):
        doubled(inputs[0])

    with engine(folder) as llm, torch._dynamo.config.patch(disable=False):  # the tests leave the compiler off
        monkeypatch.delenv("TORCH_COMPILE_DISABLE")
        monkeypatch.setattr(convert_frame, "_compile", note)
        model_of(llm).model.norm.register_forward_pre_hook(call_it)
        generate(llm, IDS, max_tokens=2, logprobs=2, prompt_logprobs=1)
        generate(llm, IDS, max_tokens=2, temperature=1, top_p=0.9, repetition_penalty=1.2)
    assert compiled == []


def test_a_tokens_rank_counts_its_equals():
    logprobs = torch.arange(40.0).remainder(20).repeat(35, 1)
    chosen = torch.arange(35.0)[:, None]
    assert count_ranks(logprobs, chosen).tolist() == [2 * max(0, 20 - row) for row in range(35)]


def compiled_searches(folder):
    """How many variants numba has of the n-gram search: at the start, and after a request."""
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    inspect_models_in_process()
    with engine(folder, speculative_config=ngram) as llm:
        from vllm.v1.spec_decode.ngram_proposer import batch_propose_numba

        at_start = len(batch_propose_numba.signatures)
        generate(llm, IDS, max_tokens=3)
        return at_start, len(batch_propose_numba.signatures)


@pytest.mark.skipif(not vllm_is(WITH_V1_RUNNER), reason="the V1 runner's n-gram search is compiled by numba")
def test_the_ngram_search_is_compiled_at_the_start(folder, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    # vLLM 0.32 cannot start another engine in a process that has numba.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        assert process.submit(compiled_searches, folder).result() == (1, 1)


@pytest.mark.skipif(not vllm_is(WITH_SPECULATOR_REGISTRY), reason="needs the lookup on the V2 runner")
def test_the_lookup_keeps_nothing_of_the_warm_ups_requests(folder, monkeypatch):
    from vllm_nano_plugin.draft_planner.planner import Planner

    used, finish = [], Planner.finish
    monkeypatch.setattr(Planner, "finish", lambda planner, *args: used.append(planner) or finish(planner, *args))
    with engine(folder, {"lookup_across_requests": True}, enforce_eager=False, **looking_up(2)) as llm:
        (planner,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.drafts.planner)
    assert used
    assert planner not in used


def test_the_v2_runner_has_sampled_before_the_first_request(folder, monkeypatch):
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    batches, sample = [], Sampler.__call__
    monkeypatch.setattr(Sampler, "__call__", lambda *args: batches.append(args[2].req_ids) or sample(*args))
    with engine(folder, enforce_eager=False) as llm:
        if runner_kind(llm.llm_engine.vllm_config) != "V2":
            pytest.skip("only that runner has Triton kernels")
    assert any("warmup" in request for batch in batches for request in batch)
