"""llama.cpp as a peer: our models as GGUF files, and its own benchmark tool on our workloads."""

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path

import gguf
import torch

from vllm_nano_plugin.bench.workloads import DECODE_PROMPT_TOKENS, Decode, Workload
from vllm_nano_plugin.checkpoint.reader import Checkpoint

# Its figure for a workload is the best of these. `-dev none` keeps prompts off the BLAS back end.
SETTINGS = {"flash attention": ["-fa", "on", "-dev", "none"], "BLAS": ["-fa", "off"]}


def tensor_names(source: Checkpoint) -> dict[str, str]:
    """GGUF's name for each tensor. It stacks a projection of all of a layer's experts under one name."""
    mapping = gguf.get_tensor_name_map(_architecture(source), source.config["num_hidden_layers"])
    architecture, names = source.manifest.architecture, {}
    for name in source.names:
        if architecture.is_expert(architecture.module_of(name)):
            projection = name.split(".")[-2].removesuffix("_proj")
            names[name] = f"blk.{architecture.layer_of(name)}.ffn_{projection}_exps.weight"
        else:
            names[name] = mapping.get_name(source.spelling.of_tensor(name), try_suffixes=(".weight", ".bias"))
    return names


def _architecture(source: Checkpoint) -> gguf.MODEL_ARCH:
    return next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == source.config["model_type"])


def gguf_model(folder: Path, kind: str, stem: Path) -> Path:
    """A file for timing and for its rounded weights. It has no tokenizer, and its rotary rows keep their order."""
    path, half = Path(f"{stem}-{kind}.gguf"), Path(f"{stem}-F16.gguf")
    if not path.exists():
        _write_half(Checkpoint(folder), half)
        subprocess.run(["llama-quantize", half, path, kind], check=True, capture_output=True)
        half.unlink()
    return path


def _write_half(source: Checkpoint, path: Path) -> None:
    config = source.config
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    parts = defaultdict(list)
    for name, theirs in tensor_names(source).items():
        parts[theirs].append(name)
    for theirs, names in parts.items():
        names.sort(key=lambda name: (len(name), name))  # experts in the order of their numbers
        tensor = torch.stack([source.tensors.read(name) for name in names]).squeeze(0)
        is_float32 = tensor.ndim == 1 or "ffn_gate_inp" in theirs  # norms and routers, as its converter has them
        writer.add_tensor(theirs, (tensor.float() if is_float32 else tensor.half()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, model: Path, settings: list[str]) -> None:
        self.command = ["llama-batched-bench", "-m", model, "-t", str(len(os.sched_getaffinity(0))), *settings]
        self.peak_bytes = 0

    def run(self, workload: Workload) -> float:
        decoding = isinstance(workload, Decode)
        prompt, steps = (DECODE_PROMPT_TOKENS, workload.steps) if decoding else (workload.length, 1)
        sizes = f"-c 4096 -npp {prompt} -ntg {steps} -npl {workload.batch} --output-format jsonl".split()
        # From a small parent, since a child's peak memory starts at its parent's.
        result = subprocess.run(["time", "-f", "%M", *self.command, *sizes], capture_output=True, text=True, check=True)
        self.peak_bytes = max(self.peak_bytes, int(result.stderr.split()[-1]) << 10)
        (line,) = (line for line in result.stdout.splitlines() if line.startswith("{"))
        return json.loads(line)["speed_tg" if decoding else "speed_pp"]
