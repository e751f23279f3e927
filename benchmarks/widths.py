"""How fast the CPU kernel streams rows of each width from memory, for one token."""

import statistics
import time

import torch

from vllm_nano_plugin.kernels import native
from vllm_nano_plugin.kernels.base import LayerConfig
from vllm_nano_plugin.kernels.selection import CPU_KERNELS
from vllm_nano_plugin.numerics.rows import Rows

ROWS, COLUMNS, MATRICES, ROUNDS = 8192, 2048, 24, 15  # together far beyond the caches
WIDTHS = 8, 6, 5, 4


def packed_matrices(bits):
    config = LayerConfig(ROWS, COLUMNS, torch.bfloat16, "cpu", "outliers", may_narrow=True)
    kernel_class = next(kernel for kernel in CPU_KERNELS if not kernel.why_not(config))
    largest = 2 ** (bits - 1) - 1
    rows = Rows(torch.randint(-largest, largest + 1, (ROWS, COLUMNS), dtype=torch.int8), torch.ones(ROWS))
    return [kernel_class(config).pack([rows], [None])[0] for _ in range(MATRICES)]


def seconds_for(matrices, x):
    start = time.perf_counter()
    for matrix in matrices:
        native.cpu_linear(x, matrix, None, ROWS, False, x.dtype)
    return time.perf_counter() - start


def main():
    matrices, x = {bits: packed_matrices(bits) for bits in WIDTHS}, torch.randn(1, COLUMNS).bfloat16()
    rounds = [{bits: seconds_for(matrices[bits], x) for bits in WIDTHS} for _ in range(ROUNDS)]
    for bits in WIDTHS:
        speedup = statistics.median(times[8] / times[bits] for times in rounds)
        rate = sum(matrix.nbytes for matrix in matrices[bits]) / statistics.median(times[bits] for times in rounds)
        print(f"{bits} bits: {speedup:.2f} times as fast as int8, {rate / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
