"""nano_int8 against its peers, interleaved in one run. docs/benchmarks.md has the method and the results."""

import argparse
import json
import shutil
import statistics
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from llama_cpp import SETTINGS, LlamaCpp, gguf_model
from models import MODELS, compressed_tensors_model, float_model, nano_model

from vllm_nano_plugin.bench.process import MeasuredEngine
from vllm_nano_plugin.bench.rounds import Rate, sample_in_turns
from vllm_nano_plugin.bench.workloads import Decode, Prefill, engine_size
from vllm_nano_plugin.checkpoint.read.reader import Checkpoint
from vllm_nano_plugin.progress import Progress

ENGINES = {
    "nano_int8": (float_model, {"quantization": "nano_int8"}),
    "nano_int8, plain checkpoint": (nano_model, {}),
    "vLLM bf16": (float_model, {}),
    "vLLM fp32": (float_model, {"dtype": "float32"}),
    "compressed-tensors W8A8": (compressed_tensors_model, {}),
}
MODES = {"eager": {"enforce_eager": True}, "compiled": {"optimization_level": 3}}  # ours is replayed when eager
OURS = "nano_int8"
LLAMA, LIMIT = "llama.cpp Q8_0", "memory limit"


def bytes_read_a_second(block: torch.Tensor) -> float:
    def timed() -> float:
        start = time.perf_counter()
        block.sum()
        return block.nbytes / (time.perf_counter() - start)

    return max(timed() for _ in range(5))


def bytes_read_a_step(checkpoint: Checkpoint) -> float:
    """For one stream, which reads only the experts that its token chose."""
    architecture, total = checkpoint.manifest.architecture, 0.0
    for name, header in checkpoint.tensors.headers.items():
        experts = architecture.is_expert(architecture.module_of(name)) and architecture.experts_beside(name)
        total += header.nbytes * (checkpoint.config["num_experts_per_tok"] / experts.count if experts else 1)
    return total


def best_modes(samples: dict) -> list[tuple[str, str, str]]:
    best = {(key[0], key[2]): key for key in sorted(samples, key=samples.get)}
    return [key for key in samples if key in best.values()]


def summarize(samples: dict) -> dict:
    """Ratios are taken within each round, so that a shared machine's slow spells cancel."""
    ours = {workload: rates for (contender, _, workload), rates in samples.items() if contender == OURS}
    results: dict = {}
    for (contender, mode, workload), rates in samples.items():
        ratio = statistics.median(own / theirs for own, theirs in zip(ours[workload], rates, strict=True))
        entry = results.setdefault(contender, {"rates": {}, "footprints": {}})
        entry["rates"][workload] = asdict(Rate.of(rates)) | {"mode": mode, "ours_against_it": ratio}
    return results


def compare(
    name: str,
    scratch: Path,
    contenders: list[str],
    our_modes: list[str],
    modes: list[str],
    rounds: int,
) -> dict:
    workloads = (
        [Decode(1, 32), Decode(16, 16), Prefill(512)]
        if name == MODELS[0]
        else [Decode(1, 24), Decode(16, 8), Prefill(512)]
    )
    progress, runners = Progress(True), {}
    if LLAMA in contenders:
        model = gguf_model(float_model(name, scratch), "Q8_0", scratch / name)
        runners |= {(LLAMA, setting): LlamaCpp(model, flags) for setting, flags in SETTINGS.items()}
    with ExitStack() as stack:
        for contender in (contender for contender in ENGINES if contender in contenders):
            make, arguments = ENGINES[contender]
            for mode in our_modes if contender.startswith(OURS) else modes:
                progress.say(f"Starting {contender}, {mode}")
                settings = engine_size(workloads) | arguments | MODES[mode]
                runners[contender, mode] = stack.enter_context(MeasuredEngine(str(make(name, scratch)), **settings))
        trials = {(*key, w.name): partial(runner.run, w) for w in workloads for key, runner in runners.items()}
        checkpoint, block = Checkpoint(nano_model(name, scratch)), torch.ones(1 << 28)
        step_bytes = bytes_read_a_step(checkpoint)
        trials[LIMIT, "", workloads[0].name] = lambda: bytes_read_a_second(block) / step_bytes
        heats = sample_in_turns(trials, 1, progress)
        finalists = {key: trials[key] for key in best_modes(heats)}
        results = summarize(sample_in_turns(finalists, rounds, progress, warm_up=False))
        for (contender, mode), runner in runners.items():
            footprint = {"peak_bytes": runner.peak_bytes} if contender == LLAMA else asdict(runner.footprint())
            results[contender]["footprints"][mode] = footprint
    return {"model": name, "file_bytes": checkpoint.tensors.nbytes, "contenders": results}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("scratch", type=Path, help="a folder for the models")
    parser.add_argument("--only", nargs="+", choices=[*ENGINES, LLAMA], default=[*ENGINES, LLAMA])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="of the peers")
    parser.add_argument("--our-modes", nargs="+", choices=MODES, default=["eager"])
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    given.only.append(OURS)
    if LLAMA in given.only and not (shutil.which("llama-batched-bench") and shutil.which("time")):
        parser.error("llama.cpp's tools and GNU time must be on PATH; --only leaves it out")
    given.scratch.mkdir(exist_ok=True)
    results = compare(given.model, given.scratch, given.only, given.our_modes, given.modes, given.rounds)
    print(json.dumps(results, indent=1))
