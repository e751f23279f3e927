"""nano_int8 against a GPU user's other choices, with CUDA graphs, taking turns. docs/benchmarks.md has the method."""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from compare import OURS, summarize
from models import GPU_GEOMETRIES, MODELS, compressed_tensors_model, float_model

from vllm_nano_plugin.bench.process import MeasuredEngine
from vllm_nano_plugin.bench.rounds import sample_in_turns
from vllm_nano_plugin.bench.workloads import Decode, Prefill, engine_size
from vllm_nano_plugin.progress import Progress

WORKLOADS = [Decode(1, 64), Decode(16, 64), Decode(128, 32), Prefill(2048)]
PEERS = {
    "nano_int8, default": (float_model, {"quantization": "nano_int8"}),
    "nano_int8, grouped": (
        float_model,
        {"quantization": "nano_int8", "hf_overrides": {"nano": {"activations": "grouped"}}},
    ),
    "bf16": (float_model, {}),
    "fp8": (float_model, {"quantization": "fp8"}),
    "compressed-tensors W8A8": (compressed_tensors_model, {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*GPU_GEOMETRIES, *MODELS])
    parser.add_argument("scratch", type=Path, help="a folder for the models")
    parser.add_argument("--activations", default="folded", help="ours, to which each ratio refers")
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--enforce-eager", action="store_true")
    given = parser.parse_args()
    given.scratch.mkdir(exist_ok=True)

    ours = float_model, {"quantization": "nano_int8", "hf_overrides": {"nano": {"activations": given.activations}}}
    contenders, progress = {OURS: ours} | {name: PEERS[name] for name in given.only}, Progress(True)
    with ExitStack() as stack:
        engines = {}
        for name, (make, arguments) in contenders.items():
            progress.say(f"Starting {name}")
            settings = engine_size(WORKLOADS) | arguments | {"enforce_eager": given.enforce_eager}
            engines[name] = stack.enter_context(MeasuredEngine(str(make(given.model, given.scratch)), **settings))
        trials = {(name, "", w.name): partial(engine.run, w) for w in WORKLOADS for name, engine in engines.items()}
        results = summarize(sample_in_turns(trials, given.rounds, progress))
    print(json.dumps({name: result["rates"] for name, result in results.items()}, indent=1))


if __name__ == "__main__":
    main()
