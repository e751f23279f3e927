"""NVFP4 packing of a 12288 x 3072 weight against rounding it to int8 rows: python benchmarks/nunchaku.py"""

import time

import torch

from vllm_nano_plugin.bench.process import peak_resident_bytes
from vllm_nano_plugin.bench.rounds import take_turns
from vllm_nano_plugin.nunchaku import quantize_and_pack_nvfp4_linear
from vllm_nano_plugin.progress import Progress

weight = torch.empty(12288, 3072, dtype=torch.bfloat16).normal_()


def round_to_int8(weight: torch.Tensor) -> torch.Tensor:
    values = weight.float()
    return values.div_(values.abs().amax(1, keepdim=True) / 127).round_().to(torch.int8)


def milliseconds(function) -> float:
    start = time.perf_counter()
    function(weight)
    return 1000 * (time.perf_counter() - start)


before = peak_resident_bytes()
quantize_and_pack_nvfp4_linear(weight)
print(f"memory beyond the input: {(peak_resident_bytes() - before) / 1e6:.0f} MB")
trials = {"nvfp4": lambda: milliseconds(quantize_and_pack_nvfp4_linear), "int8": lambda: milliseconds(round_to_int8)}
times = take_turns(trials, 5, Progress())
print(f"nvfp4 {times['nvfp4']} ms, int8 {times['int8']} ms: {times['nvfp4'].median / times['int8'].median:.1f}x")
