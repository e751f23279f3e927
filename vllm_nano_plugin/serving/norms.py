"""One native call for each RMSNorm that is not fused, as those of queries and keys are not. vLLM's takes eight."""

from typing import Any

import torch
from torch import nn

from ..kernels import native
from ..kernels.cpu import NativeKernel
from .fusion import is_plain_norm
from .placement import Placement


class _NativeNorm:
    def __init__(self, norm: Any, isa: int) -> None:
        self._parameters, self._epsilon, self._isa = norm._parameters, norm.variance_epsilon, isa

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        gain = self._parameters["weight"]
        addend = None if residual is None else residual.to(x.dtype)
        normed, total = native.cpu_norm(x, addend, gain.to(x.dtype), self._epsilon, self._isa)
        return normed if residual is None else (normed, total)


def use_native_norms(model: nn.Module, placement: Placement) -> None:
    """With the instruction set of the model's linears, if those are ours."""
    served = placement.plan.served
    if served.architecture.embedding not in served.modules:
        return  # ours round differently, and `state_safe` promises the float model's caches bit for bit
    kernels = (claim.layer.quant_method.kernel for claim in placement.claims)
    isa = next((kernel.isa for kernel in kernels if isinstance(kernel, NativeKernel)), None)
    for module in model.modules() if isa is not None else ():
        if is_plain_norm(module):
            module.forward = _NativeNorm(module, isa)  # type: ignore[arg-type]
