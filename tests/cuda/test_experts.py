"""vLLM's real Triton kernel for experts, under Triton's interpreter, which has no bfloat16."""

import pytest
import torch

from vllm_nano_plugin.serving.backends.cuda import CudaBackend

from ..support.kernels import Mixture


@pytest.mark.parametrize(("mode", "limit"), [("weight_only", 0.003), ("dynamic", 0.03)])
@pytest.mark.parametrize("tokens", [1, 21])
def test_each_row_has_its_own_scale(mode, limit, tokens):
    mixture = Mixture(8, 72, 43)
    x, weights, ids = mixture.route(tokens, slots=2, dtype=torch.float16)
    kernel = CudaBackend().experts_kernel(mixture.config(mode, torch.float16))
    expected = mixture.exact(x, weights, ids)
    assert kernel.name == "triton"
    assert (mixture.loaded(kernel)(x, weights, ids) - expected).norm() <= limit * expected.norm()


def test_another_ranks_experts_add_nothing():
    mixture, expert_map = Mixture(2, 72, 40), torch.tensor([-1, 1, -1, 0], dtype=torch.int32)
    x, weights, _ = mixture.route(3, slots=2, dtype=torch.float16)
    ids = torch.tensor([[0, 2], [3, 0], [1, 3]], dtype=torch.int32)
    kernel = mixture.loaded(CudaBackend().experts_kernel(mixture.config(dtype=torch.float16)))
    expected = mixture.exact(x, weights, expert_map[ids])
    assert (kernel(x, weights, ids, expert_map) - expected).norm() <= 0.003 * expected.norm()
