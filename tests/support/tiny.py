"""A tiny random model of any type that transformers knows, made by shrinking its default config."""

import inspect

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

from .models import Folder

# A family for each way in which they differ.
GRID = [
    "llama", "qwen2", "qwen3",
    "gemma2", "cohere",  # no head module; a soft cap; a parallel block
    "gemma3", "gemma3n_text",  # a wrapper with a tower; scaled embeddings; a second table
    "phi3", "gpt_neox", "falcon",  # fused and interleaved qkv
    "gpt2", "phi", "starcoder2", "olmo2",  # transposed weights; a head with a bias; no mapping; norms after
    "mamba2", "lfm2", "qwen3_5_text",  # recurrent layers; other prefixes
    "mixtral", "granitemoe", "deepseek_v3",  # routers; latent attention
]  # fmt: skip
LAYERS = 2
# Each size, under all the names that configs give it.
_SIZES = [
    (128, "hidden_size n_embd n_embed d_model word_embed_proj_dim mamba_d_ssm block_dim conv_dim"),
    (256, "intermediate_size n_inner ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    (256, "encoder_ffn_dim decoder_ffn_dim"),
    (128, "hidden_dim encoder_hidden_size"),
    (2, "encoder_layers decoder_layers encoder_attention_heads decoder_attention_heads"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers"),
    (2, "num_attention_heads n_head n_heads num_heads"),
    (1, "num_key_value_heads num_kv_heads"),
    (64, "head_dim kv_channels attention_head_dim v_head_dim global_head_dim"),
    (256, "max_position_embeddings n_positions max_seq_len original_max_position_embeddings"),
    (32, "rotary_dim hidden_size_per_layer_input laurel_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (64, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
    (64, "kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head"),
    (32, "qk_rope_head_dim qk_nope_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads mamba_n_heads mamba_num_heads"),
    (16, "state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size"),
]
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_LFM2 = {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 256}
LATENT = {
    "num_key_value_heads": 2,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "qk_nope_head_dim": 128,
}
LATENT |= {"v_head_dim": 128, "qk_head_dim": 192}
_TOWER = {"depth": 1, "out_hidden_size": 128}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INTERLEAVED_ROPE = _ROPE | {"mrope_interleaved": True, "mrope_section": [12, 10, 10]}
# What a default config lacks, or does not let shrink so simply.
_SPECIAL = {
    "phi": {"hidden_size": 64, "num_key_value_heads": 2},  # as vLLM 0.23 assumes
    "falcon": {"num_kv_heads": None, "ffn_hidden_size": 512},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"], "activation_sparsity_pattern": [0.9, 0.0]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False} | _LFM2,
    "mamba": {"intermediate_size": 256},
    "mamba2": {"num_heads": 4},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "olmo_hybrid": _HYBRID | {"linear_num_value_heads": 2},
    "falcon_h1": {"mamba_d_ssm": 256},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp", "moe"],
        "moe_shared_expert_intermediate_size": 64,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "deepseek_v32": LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gemma4_text": {"num_experts": None, "top_k_experts": None, "moe_intermediate_size": None},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "glm4_moe_lite": LATENT | {"first_k_dense_replace": 1},
    "hy_v3": {"first_k_dense_replace": 1, "route_norm": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "glm4_moe": {"head_dim": 64},
    "llama4_text": {"num_experts_per_tok": 1},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "zamba2": {"attention_head_dim": 128, "num_key_value_heads": 2, "n_mamba_heads": 4, "adapter_rank": 16},
    "siglip_vision_model": {"image_size": 28, "patch_size": 14},
    "qwen2_5_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [12, 10, 10]}},
    "qwen2_5_vl_vision": _TOWER | {"fullatt_block_indexes": [0]},
    "qwen3_vl_text": {"rope_parameters": _INTERLEAVED_ROPE},
    "qwen3_vl_vision": _TOWER | {"deepstack_visual_indexes": []},
    "qwen3_vl_moe_text": {"rope_parameters": _INTERLEAVED_ROPE, "norm_topk_prob": True, "moe_intermediate_size": 192},
    "qwen3_vl_moe_vision": _TOWER | {"deepstack_visual_indexes": []},
    "gemma3": {"mm_tokens_per_image": 4},
    "whisper": {"decoder_start_token_id": 1, "begin_suppress_tokens": None, "max_target_positions": 64},
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "voxtral_encoder": {"intermediate_size": 512},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen2_5_omni_text": {"rope_parameters": _ROPE | {"mrope_section": [12, 10, 10]}},
    "qwen2_5_omni_vision_encoder": _TOWER | {"fullatt_block_indexes": [0]},
    "qwen2_5_omni_audio_encoder": {"output_dim": 128},
}


def tiny_config(model_type, vocab_size=256, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    default, fields = config_class(), {}
    for name in inspect.signature(config_class.__init__).parameters.keys() | default.to_dict().keys():
        value = default.__dict__.get(name)
        if isinstance(value, PreTrainedConfig) and value.model_type in CONFIG_MAPPING:
            fields[name] = tiny_config(value.model_type, vocab_size).to_dict()
        elif "vocab_size" in name and isinstance(value, int):
            fields[name] = vocab_size
        elif name in _SMALL and name in default.__dict__:
            fields[name] = [_SMALL[name]] * LAYERS if isinstance(value, list) else _SMALL[name]
        elif name == "pad_token_id":
            fields[name] = 0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = 2 if name.startswith(("bos", "eos")) else 255
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            fields[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return config_class(**fields | _SPECIAL.get(model_type, {}) | overrides)


def _auto_class(config):
    tasks = ["ImageTextToText"] * bool(getattr(config, "vision_config", None))
    tasks += ["SpeechSeq2Seq"] * bool(getattr(config, "is_encoder_decoder", False))
    tasks += ["MaskedLM", "CausalLM", "Seq2SeqLM", "SpeechSeq2Seq", "MultimodalLM"]
    classes = (getattr(transformers, f"AutoModelFor{task}") for task in tasks)
    return next(auto for auto in classes if type(config) in auto._model_mapping)


def tiny_of_type(model_type, seed=0, auto=None, loud_experts=False, **overrides):
    """Biases and norm gains are random too, so that losing one shows."""
    config = tiny_config(model_type, **overrides)
    torch.manual_seed(seed)
    model = (auto or _auto_class(config)).from_config(config)
    model = model.float().requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and name.endswith("weight"):
            is_transposed = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            spread = parameter.shape[not is_transposed] ** -0.5 * (0.5 + torch.rand(len(parameter), 1))
            parameter.copy_(torch.randn_like(parameter) * spread)
        elif parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
        parameter.copy_(parameter.bfloat16())
    return with_loud_experts(model) if loud_experts else model


def with_loud_experts(model):
    """As transformers makes them, experts add so little that a fault in one would not show."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and ("experts" in name or "_linear" in name):
            spread = 128**-0.5 * (0.5 + torch.rand(len(parameter), parameter.shape[1], 1))
            parameter.copy_((torch.randn_like(parameter) * spread).bfloat16())
        elif name.endswith("_proj_bias"):
            parameter.copy_(torch.randint_like(parameter, -32, 32) / 64)
    return model


def saved_type(model_type, path, **options):
    model = tiny_of_type(model_type, **options)
    # In its "original" format, transformers 5.5 garbles the names of a vision model.
    is_garbled = transformers.__version__.startswith("5.5.") and hasattr(model.config, "vision_config")
    model.save_pretrained(path, save_original_format=not is_garbled)
    return model, path


def resaved(path, old_prefix, new_prefix):
    folder = Folder.read(path)
    folder.tensors = {new_prefix + name.removeprefix(old_prefix): tensor for name, tensor in folder.tensors.items()}
    return folder
