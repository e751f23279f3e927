"""Single-stream decoding against vLLM in bf16, at Qwen3-1.7B's geometry: python benchmarks/decode.py SCRATCH"""

import sys
from functools import partial
from pathlib import Path

from models import float_model, nano_model

from vllm_nano_plugin.bench.process import EngineProcess
from vllm_nano_plugin.bench.rounds import take_turns
from vllm_nano_plugin.bench.workloads import Decode, engine_size
from vllm_nano_plugin.progress import Progress

if __name__ == "__main__":
    scratch, workload = Path(sys.argv[1]), Decode(batch=1)
    folders = {"bf16": float_model("qwen3-1.7b", scratch), "nano_int8": nano_model("qwen3-1.7b", scratch)}
    settings = engine_size([workload]) | {"enforce_eager": True}
    engines = {name: EngineProcess(str(folder), **settings) for name, folder in folders.items()}
    rates = take_turns({name: partial(engine.run, workload) for name, engine in engines.items()}, 3, Progress(True))
    for name, rate in rates.items():
        print(f"{name}: {rate} tokens a second, {rate.median / rates['bf16'].median:.2f}x")
        engines[name].close()
