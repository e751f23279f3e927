"""One native call for each RMSNorm that is not fused, as those of queries and keys are not. vLLM's takes eight."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ...kernels import native
from ...kernels.base import Kernel
from ...kernels.cpu import NativeKernel
from ..fusion import is_plain_norm


class _NativeNorm:
    def __init__(self, norm: Any, isa: int) -> None:
        self._parameters, self._epsilon, self._isa = norm._parameters, norm.variance_epsilon, isa

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        norm_weight = self._parameters["weight"]
        addend = None if residual is None else residual.to(x.dtype)
        normed, total = native.cpu_norm(x, addend, norm_weight.to(x.dtype), self._epsilon, self._isa)
        return normed if residual is None else (normed, total)


def use_native_norms(model: nn.Module, kernels: Iterable[Kernel]) -> None:
    """With the instruction set of the model's `kernels`, if those are ours."""
    isa = next((kernel.isa for kernel in kernels if isinstance(kernel, NativeKernel)), None)
    for module in model.modules() if isa is not None else ():
        if is_plain_norm(module):
            module.forward = _NativeNorm(module, isa)  # type: ignore[arg-type]
