"""Models for the tests of the int8 KV cache."""

from vllm_nano_plugin import quantize_checkpoint

from .models import Folder, tiny_model, with_tokenizer

INT8 = {"kv_cache_dtype": "int8_per_token_head"}


def with_large_key_channels(**sizes):
    """As in Qwen3: the same function, with one rotary pair of every key a hundred times the rest."""
    model = tiny_model("qwen3", **sizes)
    for layer in model.model.layers:
        pair = [5, 5 + layer.self_attn.head_dim // 2]
        layer.self_attn.k_norm.weight[pair] *= 128
        layer.self_attn.q_norm.weight[pair] /= 128
    return model


def with_cache_scales(model, path, **options):
    source = with_tokenizer(Folder.of(model).save(path.with_name(f"{path.name}-float")))
    quantize_checkpoint(source, path, kv_cache_scales=True, calibration_tokens=1024, **options)
    return path
