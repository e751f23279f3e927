"""llama.cpp as a peer: our models as GGUF files, and its own benchmark tool on our workloads."""

import json
import os
import subprocess
from pathlib import Path

import gguf

from vllm_nano_plugin.bench.workloads import DECODE_PROMPT_TOKENS, Decode, Workload
from vllm_nano_plugin.checkpoint.reader import Checkpoint

# Its figure for a workload is the best of these. `-dev none` keeps prompts off the BLAS back end.
SETTINGS = {"flash attention": ["-fa", "on", "-dev", "none"], "BLAS": ["-fa", "off"]}


def tensor_names(source: Checkpoint) -> dict[str, str]:
    """GGUF's name for each tensor."""
    architecture = gguf.MODEL_ARCH[source.config["model_type"].upper()]
    mapping = gguf.get_tensor_name_map(architecture, source.config["num_hidden_layers"])
    return {name: mapping.get_name(name, try_suffixes=(".weight", ".bias")) for name in source.names}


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
    for name, theirs in tensor_names(source).items():
        tensor = source.tensors.read(name)
        writer.add_tensor(theirs, (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy())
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
