"""vLLM offloads a weight by its name, and a kernel's rows have other names."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.offloader import base, prefetch, uva
from vllm.platforms import current_platform

from vllm_nano_plugin.serving import compat
from vllm_nano_plugin.serving.backends.cuda import CudaBackend
from vllm_nano_plugin.serving.layers.linear import NanoLinearMethod
from vllm_nano_plugin.serving.layers.offloading import require_mapped_offloading
from vllm_nano_plugin.serving.layers.settings import MethodSettings

from .conftest import HAS_GPU

ROWS, COLUMNS = 64, 128
KERNELS = pytest.mark.parametrize("activations", ["weight_only", "dynamic"])


def loaded_block(activations):
    """A decoder layer with one linear, its rows in place but not repacked, and the float weight."""
    method = NanoLinearMethod(MethodSettings(CudaBackend(), "auto", activations, "weight_only"))
    with set_current_vllm_config(VllmConfig()):
        layer = ReplicatedLinear(COLUMNS, ROWS, False, params_dtype=torch.float16, prefix="proj")
    layer.quant_method = method
    method.create_weights(layer, COLUMNS, [ROWS], COLUMNS, ROWS, torch.float16, weight_loader=layer.weight_loader)
    rows = torch.randint(-127, 128, (ROWS, COLUMNS), dtype=torch.int8)
    layer.weight.weight_loader(layer.weight, rows)
    layer.weight_scale.weight_loader(layer.weight_scale, torch.full((ROWS, 1), 2.0**-10))
    return torch.nn.ModuleDict({"proj": layer}), rows * 2.0**-10


def assert_multiplies_by(weight, layer):
    x = torch.eye(COLUMNS, dtype=torch.float16)
    torch.testing.assert_close(layer(x)[0].float(), weight.T, atol=1e-3, rtol=0)


@KERNELS
def test_rows_stay_in_the_hosts_memory_under_cpu_offload_gb(activations, monkeypatch):
    block, weight = loaded_block(activations)
    layer, mapped = block["proj"], []
    if HAS_GPU:
        uva.UVAOffloader(1 << 30).wrap_modules(iter([block]))
    else:  # the offloader passes over a layer on a CPU, and the mapping is CUDA's
        layer.weight._vllm_is_uva_offloaded = True
        monkeypatch.setattr(base, "should_pin_memory", lambda: False)
        owner = type(current_platform) if compat.vllm_is(">=0.36") else pytest.importorskip("vllm.utils.torch_utils")
        view = lambda *arguments: mapped.append(arguments[-1]) or arguments[-1]  # noqa: E731
        monkeypatch.setattr(owner, "get_accelerator_view_from_cpu_tensor", view)
    layer.quant_method.process_weights_after_loading(layer)
    offloaded = [tensor for tensor in layer.parameters() if getattr(tensor, "_vllm_is_uva_offloaded", False)]
    assert sum(tensor.nbytes for tensor in offloaded) >= ROWS * COLUMNS
    assert HAS_GPU or sum(tensor.nbytes for tensor in mapped) == ROWS * COLUMNS
    assert_multiplies_by(weight, layer)


@KERNELS
@pytest.mark.skipif(HAS_GPU, reason="it stands in for CUDA's streams")
def test_rows_are_prefetched_under_offload_group_size(activations, monkeypatch):
    block, weight = loaded_block(activations)
    block.on_a_device = torch.nn.Parameter(torch.empty(1, device="meta"))  # the offloader refuses a CPU's layer
    monkeypatch.setattr(torch.cuda, "Event", object)
    monkeypatch.setattr(prefetch, "should_pin_memory", lambda: False)
    offloader = prefetch._ModuleOffloader("cpu", block, None, ["proj.weight", "proj.weight_scale"], 0)
    monkeypatch.setattr(base, "_instance", SimpleNamespace(module_offloaders=[offloader]))
    block["proj"].quant_method.process_weights_after_loading(block["proj"])
    offloader.sync_cpu_storage()
    assert sum(info.num_bytes for info in offloader.get_param_infos()) >= ROWS * COLUMNS
    assert_multiplies_by(weight, block["proj"])


def test_offloading_by_copies_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_WEIGHT_OFFLOADING_DISABLE_UVA", "1")
    monkeypatch.setattr(base, "_instance", uva.UVAOffloader(1 << 30))
    with pytest.raises(ValueError, match="--offload-group-size"):
        require_mapped_offloading("cuda")
