"""llama.cpp as a peer: our models as GGUF files, and its own benchmark tool on our workloads."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch

from vllm_nano_plugin.bench.workloads import Decode, Workload
from vllm_nano_plugin.checkpoint.read.reader import Checkpoint
from vllm_nano_plugin.corpus.tokens import load_tokenizer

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
            names[name] = mapping.get_name(source.name_map.of_tensor(name), try_suffixes=(".weight", ".bias"))
    return names


def _architecture(source: Checkpoint) -> gguf.MODEL_ARCH:
    return next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == source.config["model_type"])


def gguf_model(folder: Path, kind: str, stem: Path, importance_text: Path | None = None) -> Path:
    """With `importance_text`, which must be for a SmolLM2, llama.cpp rounds by an importance matrix."""
    path, half, matrix = (Path(f"{stem}-{name}.gguf") for name in (kind, "F16", "importance"))
    if path.exists():
        return path
    _write_half(Checkpoint(folder), half, with_tokenizer=bool(importance_text))
    if importance_text and not matrix.exists():
        threads = str(len(os.sched_getaffinity(0)))
        arguments = ["-m", half, "-f", importance_text, "-o", matrix, "-c", "512", "-b", "512", "-t", threads]
        subprocess.run(["llama-imatrix", *arguments], check=True, stdout=sys.stderr)
    importance = ["--imatrix", matrix] if importance_text else []
    partial = path.with_suffix(".partial")
    subprocess.run(["llama-quantize", *importance, half, partial, kind], check=True, capture_output=True)
    partial.rename(path)
    half.unlink()
    return path


def rounded_weights(source: Checkpoint, path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """A dense model's tensors as a GGUF file has them, under our names."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for ours, theirs in tensor_names(source).items():
        values = torch.tensor(gguf.dequantize(stored[theirs].data, stored[theirs].tensor_type))
        yield ours, values[_row_order(source, theirs, len(values)).argsort()]


def weight_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _row_order(source: Checkpoint, name: str, rows: int) -> torch.Tensor:
    """llama.cpp's Llama turns neighbouring rows of a head together, where transformers pairs its two halves."""
    order = torch.arange(rows)
    if source.config["model_type"] != "llama" or not name.endswith(("attn_q.weight", "attn_k.weight")):
        return order
    head_dim = source.config["hidden_size"] // source.config["num_attention_heads"]
    return order.view(-1, 2, head_dim // 2).transpose(1, 2).flatten()


def _add_tokenizer(writer: gguf.GGUFWriter, source: Checkpoint) -> None:
    tokenizer = load_tokenizer(source.folder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(source.config["vocab_size"])))
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(source.folder, load_merges=True).add_to_gguf(writer)


def _write_half(source: Checkpoint, path: Path, with_tokenizer: bool) -> None:
    config = source.config
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, config["model_type"])
    if with_tokenizer:
        _add_tokenizer(writer, source)
    else:
        writer.add_tokenizer_model("none")
    writer.add_rope_freq_base(config["rope_theta"])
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
        tensor = tensor[_row_order(source, theirs, len(tensor))]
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
        if isinstance(workload, Decode):
            return self.rates(workload.prompt_tokens, workload.steps, workload.batch)["speed_tg"]
        return self.rates(workload.length, 1, 1)["speed_pp"]

    def rates(self, prompt: int, steps: int, batch: int) -> dict[str, float]:
        """Tokens a second for the prompt, as `speed_pp`, and for decoding, as `speed_tg`."""
        context = max(4096, batch * (prompt + steps + 256))
        sizes = f"-c {context} -npp {prompt} -ntg {steps} -npl {batch} --output-format jsonl".split()
        # From a small parent, since a child's peak memory starts at its parent's.
        result = subprocess.run(["time", "-f", "%M", *self.command, *sizes], capture_output=True, text=True, check=True)
        self.peak_bytes = max(self.peak_bytes, int(result.stderr.split()[-1]) << 10)
        (line,) = (line for line in result.stdout.splitlines() if line.startswith("{"))
        return json.loads(line)
