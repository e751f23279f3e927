"""Tiny models of the families that have more than dense layers, as transformers itself saves them."""

import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from vllm_nano_plugin.serving.layers.emptied import EmptiedWeight

from .engine import model_of
from .models import randomize

_TEXT = dict(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    max_position_embeddings=256,
)
_HYBRID = _TEXT | dict(
    layer_types=["linear_attention", "full_attention"] * 2,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=64,
    linear_value_head_dim=64,
)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, mlp_only_layers=[1, 2, 3])
_VISION = dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=128)
_ROPE = dict(rope_type="default", rope_theta=1e4, mrope_interleaved=True)
_QWEN3_5 = _HYBRID | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}

CONFIGS = {
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _VISION},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _TEXT | _EXPERTS,
    "qwen3_vl": {
        "text_config": _TEXT | {"rope_parameters": _ROPE | {"mrope_section": [12, 10, 10]}},
        "vision_config": _VISION | {"deepstack_visual_indexes": []},
    },
}
# What vLLM's CPU kernels for gated delta nets need.
HYBRID_ENGINE = dict(dtype="bfloat16", mamba_ssm_cache_dtype="float32", kv_cache_memory_bytes=32 << 20, max_num_seqs=2)


def family_model(family, tied=False, vocab_size=256, **settings):
    torch.manual_seed(0)
    shared = {"tie_word_embeddings": tied, "vocab_size": vocab_size}
    fields = CONFIGS[family] | shared | settings
    if "text_config" in fields:
        fields["text_config"] = fields["text_config"] | shared
        del fields["vocab_size"]
    auto = AutoModelForImageTextToText if "vision_config" in fields else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(family, **fields), dtype=torch.float32)
    return randomize(model, norm_centre=0 if family.startswith(("qwen3_5", "qwen3_next")) else 1)


def saved(model, path):
    # In its "original" format, transformers 5.5 garbles the names of a vision model.
    model.bfloat16().save_pretrained(path, save_original_format=not hasattr(model.config, "vision_config"))
    model.float()
    return path


def engine_settings(family):
    settings = HYBRID_ENGINE if family.startswith(("qwen3_5", "qwen3_next")) else {"dtype": "bfloat16"}
    return settings | ({"language_model_only": True} if "vision_config" in CONFIGS[family] else {})


def engine_settings_for(config):
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    settings = {"kv_cache_memory_bytes": 64 << 20}
    if hasattr(config.get_text_config(), "linear_key_head_dim") and "linear_attention" in kinds:
        settings = HYBRID_ENGINE
    return settings | ({"language_model_only": True} if getattr(config, "vision_config", None) else {})


def float_share(llm):
    """Of the bytes of the engine's weights, what is in float matrices other than position tables."""
    model, sizes = model_of(llm), {}
    for name, module in model.named_modules():
        for part, parameter in module.named_parameters(recurse=False):
            is_handed_over = part == "weight" and hasattr(module, "cpu_linear") and not parameter.numel()
            shape = (module.output_size, module.input_size) if is_handed_over else parameter.shape
            is_float = (
                parameter.is_floating_point()
                and (len(shape) == 2 or part in ("w13_weight", "w2_weight"))
                and min(shape) > 1
            )
            if isinstance(parameter, EmptiedWeight):
                continue
            if not ("pos" in name.rpartition(".")[2] or name.endswith("wpe")):
                # Counted at the two bytes of a 16-bit model, though the tiny one runs in float32.
                sizes[id(parameter)] = is_float, math.prod(shape) * min(2, parameter.element_size())
    return sum(size for is_float, size in sizes.values() if is_float) / sum(size for _, size in sizes.values())
