"""A token with a few huge values gets a second int8 term, and no token's result depends on its step."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_nano_plugin.serving.backends import current_backend
from vllm_nano_plugin.serving.backends.ascend import AscendKernel

from ..support.kernels import NoValueIsRead, assert_near, prepared, random_rows, rounded, sylvester

COLUMNS, HUGE = 1024, 7


@pytest.fixture(autouse=True, scope="module")
def without_engine():
    current_backend().start_without_engine()


def step_of(kind, mode="sinks", dtype=torch.bfloat16, rows=48):
    """A function of tokens, and the same in float64, given how to round."""
    torch.manual_seed(0)
    (q, scale), bias, gain = (
        random_rows(rows, COLUMNS),
        torch.randn(rows).to(dtype),
        torch.rand(COLUMNS).to(dtype) + 0.5,
    )
    q[:, : 64 if kind == "rotated" else HUGE + 1] = 0  # so the result is made of the small values alone
    kernel, layer = prepared(AscendKernel, q, scale, dtype, mode, rotated=kind == "rotated")

    def step(x):
        if kind == "fused":
            return kernel.multiply(layer, kernel.norm_quantize(layer, x, torch.zeros_like(x), gain, 1e-6)[0], None)
        return kernel.linear(layer, x, bias)

    def exact(x, rounding):
        x = torch.nn.functional.rms_norm(x.double(), [COLUMNS], gain.double(), 1e-6) if kind == "fused" else x.double()
        x = rounded(sylvester(x) if kind == "rotated" else x, rounding)
        return x @ (q * scale.double()[:, None]).T + (0 if kind == "fused" else bias)

    return step, exact


def tokens(count, sinks, dtype=torch.bfloat16):
    x = torch.randn(count, COLUMNS, generator=torch.Generator().manual_seed(1))
    x[list(sinks), HUGE] = 2000
    return x.to(dtype)


@pytest.mark.parametrize("kind", ["plain", "rotated", "fused"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [3, 200])
def test_a_sink_keeps_its_small_values_and_other_tokens_get_one_term(kind, dtype, count):
    x = tokens(count, [1], dtype)
    (step, exact), (one_term, _) = step_of(kind, "sinks", dtype), step_of(kind, "dynamic", dtype)
    unrounded = exact(x, "weight_only")[1]
    assert (step(x)[1] - unrounded).norm() < 0.05 * unrounded.norm() < (one_term(x)[1] - unrounded).norm() / 4
    assert_near(step(x)[2:], exact(x, "dynamic")[2:])


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["plain", "rotated", "fused"]), st.sets(st.integers(0, 199), max_size=5), st.integers(1, 199))
def test_a_tokens_result_is_the_same_however_a_prompt_is_cut(kind, sinks, cut):
    (step, _), x = step_of(kind), tokens(200, sinks)
    assert torch.equal(torch.cat([step(x[:cut]), step(x[cut:])]), step(x))


@pytest.mark.parametrize("kind", ["rotated", "fused"])
@pytest.mark.parametrize(("count", "is_capturing"), [(16, False), (300, True)])
def test_a_step_that_may_be_a_graph_reads_no_value_back(kind, count, is_capturing, monkeypatch):
    (step, _), x = step_of(kind), tokens(count, [0, 9])
    eager = step(x)
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: is_capturing)
    with NoValueIsRead():
        in_a_graph = step(x)
    assert torch.equal(in_a_graph, eager)


@pytest.mark.parametrize(("sinks", "rows"), [([], 200), ([0, 150], 202)])
def test_a_prompt_pays_only_for_its_sinks(sinks, rows, monkeypatch):
    import torch_npu

    seen, matmul = [], torch_npu.npu_quant_matmul
    monkeypatch.setattr(torch_npu, "npu_quant_matmul", lambda x, *a, **k: seen.append(len(x)) or matmul(x, *a, **k))
    step_of("rotated")[0](tokens(200, sinks))
    assert seen == [rows]
