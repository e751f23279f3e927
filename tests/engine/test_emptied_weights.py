"""A repacked layer's `weight` describes the float weight, and fails by name when its values are wanted."""

import copy

import pytest
import torch
from vllm.model_executor.models.qwen3 import Qwen3MLP

from vllm_nano_plugin.errors import CheckpointError
from vllm_nano_plugin.serving.layers.emptied import empty_weight

from ..support.engine import engine
from ..support.models import Folder, tiny_model

X = torch.ones(3, 8, dtype=torch.bfloat16)
READS = {
    "linear": lambda weight: torch.nn.functional.linear(X, weight),
    "matmul": lambda weight: weight @ X.T,
    "lookup": lambda weight: torch.nn.functional.embedding(torch.tensor([1]), weight),
    "row": lambda weight: weight[1],
    "slice": lambda weight: weight[:2],
    "transpose": lambda weight: weight.data.T,
    "view": lambda weight: weight.view(2, 2, 8),
    "join": lambda weight: torch.cat([weight, X]),
    "sum": lambda weight: weight.sum(),
    "moved first": lambda weight: weight.detach().cpu().to(torch.float32).clone() * 2,
    "copied out": lambda weight: torch.empty(4, 8).copy_(weight),
    "copied in": lambda weight: weight.data.copy_(X[0]),
    "scaled": lambda weight: weight.mul_(2),
    "replaced": lambda weight: setattr(weight, "data", X),
    "address": lambda weight: weight.data_ptr(),
    "list": lambda weight: weight.tolist(),
    "operator": lambda weight: torch.ops.aten.add.Tensor(weight, 1),
}


@pytest.fixture
def layer():
    layer = torch.nn.Linear(8, 4, bias=False)
    empty_weight(layer, "model.proj", (4, 8), torch.bfloat16, torch.device("cpu"))
    return layer


@pytest.mark.parametrize("read", READS)
def test_any_use_of_the_values_fails_by_name(read, layer):
    with pytest.raises(CheckpointError, match=r"^model\.proj: .*exclude"):
        READS[read](layer.weight)


def test_it_describes_the_float_weight_and_takes_no_memory(layer):
    for weight in (layer.weight, layer.state_dict()["weight"], copy.deepcopy(layer).weight):
        assert (weight.shape, weight.size(0), len(weight), weight.ndim) == ((4, 8), 4, 4, 2)
        assert (weight.dtype, weight.device.type) == (torch.bfloat16, "cpu")
        assert weight.nbytes == 0
    assert not torch.equal(layer.weight, X)
    assert "EmptiedWeight" in repr(layer.weight)


def test_compiled_code_may_ask_for_its_dtype(layer, monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    with torch._dynamo.config.patch(disable=False):
        cast = torch.compile(lambda x: x.to(layer.weight.dtype), backend="eager", fullgraph=True)
        assert cast(torch.ones(2)).dtype == torch.bfloat16


def test_a_model_that_multiplies_by_a_weight_itself_is_stopped_at_the_start(tmp_path, monkeypatch):
    def forward(mlp, x):
        gate, up = mlp.gate_up_proj(x)[0].chunk(2, dim=-1)
        return (torch.nn.functional.silu(gate) * up) @ mlp.down_proj.weight.T

    monkeypatch.setattr(Qwen3MLP, "forward", forward)
    folder = Folder.of(tiny_model()).save(tmp_path / "float")
    with (
        pytest.raises(ValueError, match=r"model\.layers\.0\.mlp\.down_proj: "),
        engine(folder, quantization="nano_int8"),
    ):
        pass
