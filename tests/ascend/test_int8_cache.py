"""The vendor's C8 attention, on its real worker, with the scales that `quantize` calibrates."""

from types import SimpleNamespace

import pytest
import torch
import torch_npu
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_nano_plugin.serving.compat import vllm_is

from ..support.cache import INT8, with_cache_scales, with_large_key_channels
from ..support.drafts import looking_up
from ..support.models import ROTATABLE, mean_kl, tiny_model
from . import worker
from .stack import configured, loaded
from .test_worker import MAX_KL, reference_steps, run_two_ranks, run_worker

C8_SIZES = ROTATABLE | {"head_dim": 128}
BLOCK, CONTEXT = 128, 512


def test_chunked_prompts_and_decoding_after_a_reload(tmp_path):
    first = with_cache_scales(tiny_model(seed=1, **C8_SIZES), tmp_path / "first")
    model = with_large_key_channels(**C8_SIZES)
    second, settings = with_cache_scales(model, tmp_path / "second"), INT8 | {"max_num_batched_tokens": 16}
    can_reload = vllm_is(">=0.30")
    (result,) = run_worker(first if can_reload else second, tmp_path, reload=can_reload and str(second), **settings)
    assert "attention_to_int8_pages" in result["calls"]
    assert mean_kl(reference_steps(model, result), result["logprobs"]) < MAX_KL


@pytest.mark.slow
def test_each_rank_takes_its_own_heads_scales(tmp_path):
    model = tiny_model(**C8_SIZES, num_key_value_heads=2)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight[:128] /= 8  # so the first head's scales would clip the second's values
    for result in run_two_ranks(with_cache_scales(model, tmp_path / "nano"), tmp_path, **INT8):
        assert mean_kl(reference_steps(model, result), result["logprobs"]) < MAX_KL


def test_drafting_is_refused(tmp_path):
    folder = with_cache_scales(tiny_model(), tmp_path / "nano")
    settings = INT8 | {"speculative_config": looking_up(2)["speculative_config"]}
    with pytest.raises(ValueError, match="cannot be used on Ascend with drafting"), configured(folder, **settings):
        pass


@pytest.fixture
def attention_operator(monkeypatch):
    monkeypatch.setattr(torch_npu, "npu_fused_infer_attention_score", worker.npu_fused_infer_attention_score)


@pytest.mark.parametrize(
    ("head_size", "settings", "cause"),
    [
        (64, {}, "heads of 64"),
        (256, {}, "heads of 256"),
        (128, {"dtype": "float16"}, "--dtype"),
        (128, {"block_size": 256, "enable_prefix_caching": False, "enable_chunked_prefill": False}, "--block-size"),
        (128, {}, r"2 and 1 heads a rank.*tiling failed"),
    ],
)
def test_what_cann_refuses_is_refused_before_the_weights_load(
    head_size, settings, cause, tmp_path, attention_operator, monkeypatch
):
    folder = with_cache_scales(tiny_model(**ROTATABLE | {"head_dim": head_size}), tmp_path / "nano")
    monkeypatch.setattr(worker, "REFUSED_HEADS", [(2, 1)])
    monkeypatch.delattr("vllm_nano_plugin.serving.weights.loader.WeightLoader.__call__")
    with pytest.raises(ValueError, match=cause), loaded(folder, **INT8 | settings):
        pass


def c8_step(requests):
    """Our attention, and its arguments for requests that have these numbers of cached and new tokens."""
    from vllm_nano_plugin.serving.kv_cache.ascend import BoundedC8Attention

    requests = sorted(requests, key=lambda request: request[1] > 1)
    generator = torch.Generator().manual_seed(0)
    attention = object.__new__(BoundedC8Attention)
    attention.num_heads, attention.num_kv_heads, attention.head_size, attention.scale = 2, 1, 128, 128**-0.5
    attention.vllm_config = SimpleNamespace(model_config=SimpleNamespace(max_model_len=CONTEXT))
    attention._get_kv_cache_block_size = lambda _: BLOCK
    pages = torch.randint(-127, 128, (2, 8, BLOCK, 1, 128), dtype=torch.int8, generator=generator)
    attention.key_cache, attention.value_cache = pages
    scale = torch.full((1, 1, 128), 1 / 64, dtype=torch.bfloat16)
    names = ("_c8_k_scale", "_c8_v_scale", "_c8_k_aq_scale_nz_bnsd", "_c8_v_aq_scale_nz_bnsd")
    layer = SimpleNamespace(**dict.fromkeys(names, scale), num_kv_heads=1, head_size=128)
    ends = torch.tensor([new for _, new in requests]).cumsum(0).tolist()
    decodes = sum(new == 1 for _, new in requests)
    step = SimpleNamespace(
        actual_seq_lengths_q=ends,
        seq_lens_list=[cached + new for cached, new in requests],
        block_tables=torch.randint(8, (len(requests), CONTEXT // BLOCK), generator=generator),
        num_decodes=decodes,
        num_decode_tokens=decodes,
        num_prefills=len(requests) - decodes,
        attn_mask=None,
    )
    query, key, value = torch.randn(ends[-1], 4, 128, generator=generator).bfloat16().split([2, 1, 1], dim=1)
    return attention, (query, key, value, step, torch.zeros_like(query), layer)


@pytest.fixture(scope="module")
def vendors_attention(tmp_path_factory):
    folder = with_cache_scales(tiny_model(**C8_SIZES), tmp_path_factory.mktemp("c8") / "nano")
    with configured(folder):
        from vllm_ascend.attention.attention_v1 import AscendC8AttentionBackendImpl
    return AscendC8AttentionBackendImpl._forward_c8_chunked_prefill


@given(st.lists(st.tuples(st.sampled_from([0, 5, 128, 300, 500]), st.integers(1, 6)), min_size=1, max_size=6))
def test_each_request_gets_what_the_vendor_gives_it_alone(vendors_attention, requests):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch_npu, "npu_fused_infer_attention_score", worker.npu_fused_infer_attention_score)
        attention, (query, key, value, step, output, layer) = c8_step(requests)
        attention._forward_c8_chunked_prefill(query, key, value, step, output, layer)
        starts = [0, *step.actual_seq_lengths_q]
        for request, context in enumerate(step.seq_lens_list):
            tokens = slice(starts[request], starts[request + 1])
            decodes = int(request < step.num_decodes)
            alone = SimpleNamespace(
                actual_seq_lengths_q=[len(query[tokens])],
                seq_lens_list=[context],
                block_tables=step.block_tables[request, None],
                num_decodes=decodes,
                num_decode_tokens=decodes,
                num_prefills=1 - decodes,
                attn_mask=None,
            )
            expected = torch.zeros_like(output[tokens])
            vendors_attention(attention, query[tokens], key[tokens], value[tokens], alone, expected, layer)
            assert torch.equal(output[tokens], expected)


class PeakMemory(TorchDispatchMode):
    """The most bytes that operators' results hold at once, beside some tensors that were there before."""

    def __init__(self, *given):
        super().__init__()
        self.sizes, self.peak = {StorageWeakRef(tensor.untyped_storage()): 0 for tensor in tree_leaves(given)}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.sizes.setdefault(StorageWeakRef(tensor.untyped_storage()), tensor.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(size for storage, size in self.sizes.items() if not storage.expired()))
        return result


def test_a_burst_of_prefix_hits_stays_within_the_memory_that_is_reserved(vendors_attention, monkeypatch):
    from vllm_nano_plugin.serving.kv_cache.ascend import gathered_bytes

    monkeypatch.setattr(torch_npu, "npu_fused_infer_attention_score", lambda query, **_: (query, None))
    attention, arguments = c8_step([(500, 2)] * 16)

    def peak_bytes(attend):
        with PeakMemory(arguments[:3], attention.key_cache, arguments[4]) as memory:
            attend(attention, *arguments)
        return memory.peak

    reserved = gathered_bytes(attention.vllm_config, arguments[-1])
    assert reserved / 2 < peak_bytes(type(attention)._forward_c8_chunked_prefill) <= reserved
    assert peak_bytes(vendors_attention) > 8 * reserved
