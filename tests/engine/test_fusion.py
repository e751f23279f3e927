import pytest
import torch

from vllm_nano_plugin import quantize_checkpoint
from vllm_nano_plugin.serving.fusion import AddRMSNormW8A8Quant

from ..support.engine import engine, model_of, score, served_logprobs
from ..support.models import (
    EVERY_KIND,
    STATIC_OFFSET,
    STATIC_SCALE,
    Folder,
    encode,
    logprobs,
    tiny_model,
    with_static_scales,
    with_tokenizer,
)

AFTER_NORM = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")


def per_token(module, arguments):
    step = arguments[0].abs().amax(-1, keepdim=True) / 127
    return (arguments[0] / step).round() * step


def static(module, arguments):
    codes = (arguments[0] / STATIC_SCALE + STATIC_OFFSET).round().clamp(-128, 127)
    return (codes - STATIC_OFFSET) * STATIC_SCALE


@pytest.mark.parametrize(
    ("family", "options", "after_norm", "other", "head"),
    [
        ("qwen3", {"activations": "dynamic"}, per_token, per_token, per_token),
        ("qwen3", {"activations": "fused", "kernel": "portable"}, per_token, None, None),
        ("qwen3", {}, static, per_token, None),
        ("qwen2", {"activations": "static", "kernel": "portable"}, static, per_token, None),
        ("llama", {"fuse_norms": False}, static, per_token, None),
    ],
)
def test_each_choice_rounds_what_it_says(family, options, after_norm, other, head, tmp_path, nano_log):
    model = tiny_model(family)
    served = served_logprobs(with_static_scales(encode(model)).save(tmp_path / "nano"), nano=options)
    assert f"{4 * options.get('fuse_norms', True)} of 4 norms are fused" in nano_log.text
    assert (served - logprobs(model)[:, :-1]).abs().mean() > 0.005
    for name, module in model.named_modules():
        hook = head if name == "lm_head" else after_norm if name.endswith(AFTER_NORM) else other
        if isinstance(module, torch.nn.Linear) and hook:
            module.register_forward_pre_hook(hook)
    # A value on a rounding boundary can go either way, and later tokens inherit that.
    assert (served - logprobs(model)[:, :-1]).abs().mean(-1).quantile(0.05) < 2e-4


@pytest.mark.parametrize(("activations", "rounding"), [("dynamic", per_token), ("static", static)])
def test_a_fused_norm_and_its_linear_give_the_rounded_product(activations, rounding, tmp_path):
    model, (x, residual) = tiny_model(), torch.randn(2, 50, 72, generator=torch.Generator().manual_seed(0))
    folder, exact = with_static_scales(encode(model)).save(tmp_path / "nano"), model.model.layers[1]
    rounded = rounding(None, [exact.post_attention_layernorm(x + residual)])
    expected = torch.cat([exact.mlp.gate_proj(rounded), exact.mlp.up_proj(rounded)], dim=-1)
    with engine(folder, nano={"activations": activations}) as llm:
        layer = model_of(llm).model.layers[1]
        codes, total = layer.post_attention_layernorm(x, residual.clone())
        errors = (layer.mlp.gate_up_proj(codes)[0] - expected).abs().amax(-1)
    assert torch.equal(total, x + residual) and (errors > 1e-4).sum() <= 1  # one value may lie on a boundary


def test_each_norm_is_decided_on_its_own(tmp_path, nano_log):
    kinds = EVERY_KIND | {"0.mlp.up_proj": "float", "1.mlp.gate_proj": "int8"}
    with engine(encode(tiny_model(), kinds).save(tmp_path / "nano"), nano={"activations": "dynamic"}) as llm:
        model = model_of(llm)
        fused = [name for name, module in model.named_modules() if isinstance(module, AddRMSNormW8A8Quant)]
        assert fused == ["model.layers.0.input_layernorm", "model.layers.1.post_attention_layernorm"]
        assert type(model.model).__name__ == "CustomQwen3Model" and score(llm).isfinite().all()
        assert sum("layers.0.input_layernorm" in name for name in model.state_dict()) == 1  # no copy of the linear
    assert "2 of 4 norms are fused with add and quantize; 2 are not, since a float linear" in nano_log.text


def test_static_needs_stored_scales(tmp_path):
    with pytest.raises(ValueError, match="quantize --activations static"):
        served_logprobs(encode(tiny_model()).save(tmp_path / "nano"), nano={"activations": "static"})


def test_calibration_tames_outliers_and_rules_out_adapters(tmp_path):
    model = tiny_model("qwen2")
    for layer in model.model.layers:  # the same function, with one column 64 times the rest
        layer.post_attention_layernorm.weight[5] *= 64
        layer.mlp.gate_proj.weight[:, 5] /= 64
        layer.mlp.up_proj.weight[:, 5] /= 64
    source = with_tokenizer(Folder.of(model).save(tmp_path / "float"))
    quantize_checkpoint(source, tmp_path / "static", activations="static")
    plain = served_logprobs(source, quantization="nano_int8", nano={"activations": "dynamic"})
    errors = [
        (served - logprobs(model)[:, :-1]).abs().mean() for served in (served_logprobs(tmp_path / "static"), plain)
    ]
    assert errors[0] < 0.04 and errors[0] < errors[1] / 2
    with pytest.raises(ValueError, match=r"smoothed.*Merge the adapter"):
        served_logprobs(tmp_path / "static", enable_lora=True)
