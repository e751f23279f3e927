"""The models that the benchmarks run, made on first use in a scratch folder."""

import json
from pathlib import Path

import torch

from vllm_nano_plugin import export_checkpoint, quantize_checkpoint
from vllm_nano_plugin.checkpoint.io import files
from vllm_nano_plugin.checkpoint.model.inventory import read_architecture
from vllm_nano_plugin.checkpoint.write.staging import staged_folder
from vllm_nano_plugin.checkpoint.write.writer import write_weights

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
GEOMETRIES = {
    "qwen3-1.7b": QWEN3 | dict(zip(SIZE_KEYS, (2048, 6144, 28, 16), strict=True)),
    "qwen3-4b": QWEN3 | dict(zip(SIZE_KEYS, (2560, 9728, 36, 32), strict=True)),
}
_EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_UNTIED = QWEN3 | {"tie_word_embeddings": False}
GPU_GEOMETRIES = {
    "qwen3-8b": _UNTIED | dict(zip(SIZE_KEYS, (4096, 12288, 36, 32), strict=True)),
    # A quarter of its layers, so that all contenders fit one GPU together.
    "qwen3-30b-a3b": _UNTIED | _EXPERTS | dict(zip(SIZE_KEYS, (2048, 6144, 12, 32), strict=True)),
}
HUB_MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
MODELS = [*HUB_MODELS, *GEOMETRIES]


def float_model(name: str, scratch: Path) -> Path:
    if name in HUB_MODELS:
        return files.locate(HUB_MODELS[name])
    path = scratch / f"{name}-bf16"
    if not path.exists():
        config = (GEOMETRIES | GPU_GEOMETRIES)[name]
        with staged_folder(path, overwrite=False) as folder:
            (folder / files.CONFIG).write_text(json.dumps(config))
            write_weights(folder, _random_tensors(config))
    return path


def nano_model(name: str, scratch: Path) -> Path:
    path = scratch / f"{name}-nano"
    if not path.exists():
        quantize_checkpoint(float_model(name, scratch), path)
    return path


def compressed_tensors_model(name: str, scratch: Path) -> Path:
    path = scratch / f"{name}-compressed-tensors"
    if not path.exists():
        export_checkpoint(nano_model(name, scratch), path, format="compressed-tensors", progress=True)
    return path


def _random_tensors(config: dict):
    architecture = read_architecture(config, "the benchmark's config")
    torch.manual_seed(0)
    # Drawing billions of values takes minutes, so matrices are cut from one pool at random places.
    largest = max(matrix.rows * matrix.columns for matrix in architecture.matrices.values())
    pool = (0.02 * torch.randn(1 << 24)).bfloat16().repeat(2 + (largest >> 24))
    for name, matrix in architecture.matrices.items():
        if name != architecture.lm_head or not config["tie_word_embeddings"]:
            values = pool[int(torch.randint(1 << 24, ())) :][: matrix.rows * matrix.columns]
            yield f"{name}.weight", values.view(matrix.rows, matrix.columns).clone()
    for name, shape in architecture.other_tensors.items():
        yield name, torch.ones(shape, dtype=torch.bfloat16)
    for experts in architecture.experts.values():  # routers are carried, so the architecture does not describe them
        router = 0.02 * torch.randn(experts.count, experts.hidden_size)
        yield f"{experts.layer}.mlp.gate.weight", router.bfloat16()
