"""How quantizing scales with the number of experts: python benchmarks/experts.py SCRATCH"""

import json
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from vllm_nano_plugin import quantize_checkpoint
from vllm_nano_plugin.bench.process import peak_resident_bytes
from vllm_nano_plugin.checkpoint.format.name_map import stacked_layout
from vllm_nano_plugin.checkpoint.format.policy import plan
from vllm_nano_plugin.checkpoint.format.tensor_checker import TensorChecker
from vllm_nano_plugin.checkpoint.model.inventory import read_architecture
from vllm_nano_plugin.checkpoint.read.config import read_manifest
from vllm_nano_plugin.checkpoint.write.writer import write_json, write_weights

SHARD_BYTES = 16 << 20  # small, so that the shard that waits to be written hides nothing
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}


def write_model(folder: Path, experts: int) -> None:
    """With each layer's experts in two stacks, the layout that tempts a reader to hold them whole."""
    config = CONFIG | {"num_local_experts": experts}
    architecture = read_architecture(config, "the benchmark's config")
    shapes = {f"{name}.weight": m.float_shape for name, m in architecture.matrices.items() if m.role != "expert"}
    shapes |= architecture.other_tensors | {f"{router}.weight": (experts, 1024) for router in architecture.carried}
    for layer in architecture.experts.values():
        shapes |= {stack: layer.stack_shape(stack, transposed=False) for stack in layer.stacks}
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    write_weights(folder, ((name, torch.randn(shape[-2:]).bfloat16().expand(shape)) for name, shape in shapes.items()))


def quantize(source: Path, out: Path) -> dict[str, float]:
    read_architecture(CONFIG, "")  # imports transformers
    start = time.perf_counter()
    quantize_checkpoint(source, out, max_shard_bytes=SHARD_BYTES)
    return {"seconds": time.perf_counter() - start, "peak_bytes": peak_resident_bytes()}


def plan_deepseek_v3() -> dict[str, float]:
    """Plans its checkpoint, writes and reads the config, and checks every tensor's header against it."""
    start, config = time.perf_counter(), {"model_type": "deepseek_v3"}
    target = plan(read_manifest(config, "config.json"))
    target.expert_layouts.update({name: stacked_layout(layer) for name, layer in target.architecture.experts.items()})
    text = json.dumps(target.to_config(config), indent=2)
    manifest = read_manifest(json.loads(text), "config.json")
    checker = TensorChecker(manifest, "the folder")
    for module, spec in manifest.modules.items():
        for part, expected in spec.tensors().items():
            checker.admit(f"{module}.{part}", *expected)
    return {"matrices": len(manifest.modules), "config_bytes": len(text), "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    for count in (8, 32, 64, 256):
        scratch = Path(sys.argv[1], f"experts-{count}")
        write_model(scratch / "float", count)
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            print(count, pool.submit(quantize, scratch / "float", scratch / "nano").result(), flush=True)
        shutil.rmtree(scratch)
    print("DeepSeek-V3", plan_deepseek_v3())
