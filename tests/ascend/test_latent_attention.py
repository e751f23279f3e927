"""vllm-ascend's latent attention copies some linears' weights into the operands of its fused prolog."""

import pytest
import torch

from vllm_nano_plugin import quantize_checkpoint
from vllm_nano_plugin.devices import AscendRules, DeviceRules
from vllm_nano_plugin.serving.compat import vllm_is

from ..support.tiny import saved_type
from .stack import loaded
from .worker import OnTheHost

SIZES = {"hidden_size": 1024, "q_lora_rank": 1536}  # the prolog takes only certain sizes
WITH_FLOAT_PROLOG = pytest.mark.skipif(not vllm_is(">=0.35"), reason="before, the prolog is only for W8A8")


def attention_of(model):
    return model.model.layers[0].self_attn


@WITH_FLOAT_PROLOG
@pytest.mark.parametrize(("family", "is_stored"), [("deepseek_v3", False), ("glm4_moe_lite", True)])
def test_the_prolog_gets_the_models_own_weights(family, is_stored, tmp_path):
    reference, folder = saved_type(family, tmp_path / "float", **SIZES)
    if is_stored:
        quantize_checkpoint(folder, folder := tmp_path / "nano", activations="rotated")
    with loaded(folder) as model:
        attention = attention_of(model)
        operands = attention.mla_attn.mla_attn.impl._prolog_v3_weights
        assert attention.o_proj.qweight.dtype == torch.int8
    for operand, linear in (("dq", "q_a_proj"), ("dkv_kr", "kv_a_proj_with_mqa"), ("uq_qr", "q_b_proj")):
        expected = getattr(attention_of(reference), linear).weight.T
        error = (operands[f"weight_{operand}"] - expected).norm() / expected.norm()
        assert error <= (0.01 if is_stored else 0)


@WITH_FLOAT_PROLOG
def test_a_weight_that_we_had_not_known_it_to_copy_would_stop_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(AscendRules, "float_linears", DeviceRules.float_linears)
    _, folder = saved_type("deepseek_v3", tmp_path / "float", **SIZES)
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.fused_qkv_a_proj: .*exclude"), loaded(folder):
        pass


def test_a_decoding_node_which_asks_for_mlapo_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_ascend.attention.mla_v1.enabling_mlapo", lambda _: True)
    reference, folder = saved_type("deepseek_v3", tmp_path / "float", **SIZES)
    with loaded(folder) as model:
        assert torch.equal(attention_of(model).q_b_proj.weight.float(), attention_of(reference).q_b_proj.weight)


@WITH_FLOAT_PROLOG
def test_a_sparse_indexer_gets_its_own_weights(tmp_path):
    reference, folder = saved_type("deepseek_v32", tmp_path / "float", **SIZES)
    indexer = attention_of(reference).indexer
    with OnTheHost(), loaded(folder) as model:
        joined = attention_of(model).indexer.wk_weights_proj.weight
    assert torch.equal(joined.float(), torch.cat([indexer.wk.weight, indexer.weights_proj.weight]))
