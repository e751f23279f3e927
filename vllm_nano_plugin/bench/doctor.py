"""Checks the kernels on this machine's real device against plain torch on the CPU, and times the fused norm."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import torch

from ..errors import OptionError
from ..kernels.base import Activations, Kernel, Layer, LayerConfig, set_tensors
from ..kernels.experts import ExpertsConfig, ExpertsKernel, PortableExperts
from ..kernels.portable import PortableKernel
from ..kernels.selection import choose_kernel
from ..numerics.activations import StaticScale
from ..numerics.rows import Rows, quantize_rows
from ..serving.backends import Backend

PACKAGES = ("vllm-nano-plugin", "vllm", "vllm-ascend", "torch", "torch-npu", "transformers")
# Rounding to int8 and to bfloat16 gives about 0.005; a wrong argument or layout gives about 1.
MAX_ERROR = 0.02
_MODES: tuple[Activations, ...] = ("weight_only", "dynamic", "static")
_STATIC = StaticScale(1 / 16, 9)
_HIDDEN, _TOKENS, _EPSILON = 2048, 5, 1e-6
_EXPERTS, _EXPERTS_A_TOKEN, _EXPERT_SIZES = 8, 2, (512, 256)
_WIDE_HEAD = (66560, 128)  # more rows than Ascend's matmuls take at once


@dataclass(frozen=True)
class Check:
    kernel: str
    dtype: str
    operation: str
    passed: bool
    error: float | None  # relative to the reference
    failure: str | None = None
    fused_microseconds: float | None = None
    unfused_microseconds: float | None = None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    device: str
    chosen: dict[str, str]  # the kernel for each kind of layer, by default
    declined: list[str]
    checks: list[Check]


def diagnose(backend: Backend, device: torch.device) -> Diagnosis:
    backend.start_without_engine()
    generator = torch.Generator().manual_seed(0)
    square, wide = (
        quantize_rows(torch.randn(shape, generator=generator) / 50) for shape in ((_HIDDEN,) * 2, _WIDE_HEAD)
    )
    base = LayerConfig(_HIDDEN, _HIDDEN, torch.float16, backend.device_type, "weight_only")
    scheme = backend.scheme("auto", has_static_scales=False)
    modes = dict.fromkeys((*_MODES, scheme.after_norm, scheme.other, scheme.head))
    checks: list[Check] = []
    declined: dict[str, None] = {}
    for kernel_class in backend.kernels or (PortableKernel,):
        for dtype in (torch.float16, torch.bfloat16):
            cases = [(replace(base, activations=m, static=_STATIC if m == "static" else None), square) for m in modes]
            cases.append((replace(base, rows=_WIDE_HEAD[0], columns=_WIDE_HEAD[1], is_table=True), wide))
            for config, rows in cases:
                config = replace(config, dtype=dtype)
                if reason := kernel_class.why_not(config):
                    declined[f"{kernel_class.name}: {reason}"] = None
                else:
                    checks += _check_kernel(kernel_class(config), rows, device)
    for dtype in (torch.float16, torch.bfloat16):
        try:
            kernel = backend.experts_kernel(ExpertsConfig(*_EXPERT_SIZES, dtype, backend.device_type, scheme.other))
        except OptionError as reason:
            declined[str(reason)] = None
        else:
            checks.append(_check_experts(kernel, device))
    chosen = {
        layers: f"{choose_kernel(replace(base, activations=mode), backend.kernels).kernel.name} ({mode})"
        for layers, mode in (("after a norm", scheme.after_norm), ("other", scheme.other), ("head", scheme.head))
    }
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return Diagnosis(versions, backend.describe(), chosen, list(declined), checks)


def _loaded(kernel: Kernel, rows: Rows, device: torch.device) -> Layer:
    layer = torch.nn.Module()
    set_tensors(layer, qweight=rows.q.to(device, copy=True), weight_scale=rows.scale.float()[:, None].to(device))
    kernel.prepare(layer)
    return layer


def _operations(kernel: Kernel, rows: Rows, device: torch.device) -> dict[str, Callable[[], torch.Tensor]]:
    config, generator = kernel.config, torch.Generator().manual_seed(1)
    shapes = [(_TOKENS, config.columns)] * 2 + [(config.columns,), (config.rows,)]
    x, residual, gain, bias = (torch.randn(shape, generator=generator).to(device, config.dtype) for shape in shapes)
    gain, layer = 1 + gain / 8, _loaded(kernel, rows, device)
    if config.is_table:
        ids = torch.tensor([0, 77, config.rows - 1], device=device)
        return {"embedding": lambda: kernel.lookup(layer, ids), "head": lambda: kernel.linear(layer, x, None)}

    def fused() -> torch.Tensor:
        rounded, total = kernel.norm_quantize(layer, x, residual.clone(), gain, _EPSILON)
        return torch.cat([kernel.multiply(layer, rounded, bias), total], dim=-1)

    def unfused() -> torch.Tensor:
        total = x + residual.clone()
        normed = torch.nn.functional.rms_norm(total, gain.shape, gain, _EPSILON)
        return torch.cat([kernel.linear(layer, normed, bias), total], dim=-1)

    operations = {config.activations: lambda: kernel.linear(layer, x, bias), "unfused": unfused}
    return operations | ({} if kernel.why_not_fused() else {"fused": fused})


def _check_kernel(kernel: Kernel, rows: Rows, device: torch.device) -> Iterator[Check]:
    config = kernel.config
    identity = kernel.name, str(config.dtype).removeprefix("torch.")
    reference = _operations(PortableKernel(config), rows, torch.device("cpu"))
    label = f"{config.activations} (loading)"
    try:
        operations = _operations(kernel, rows, device)
        for name in [name for name in operations if name != "unfused"]:
            label = f"{config.activations}, fused norm" if name == "fused" else name
            exact = reference.get(name) or reference["unfused"]  # the reference does not fuse `outliers`
            actual, expected = operations[name]().float().cpu(), exact().float()
            error = float((actual - expected).norm() / expected.norm())
            times = [_microseconds(operations[way]) for way in ("fused", "unfused") if name == "fused"]
            yield Check(*identity, label, error <= MAX_ERROR, error, None, *times)
    except Exception as failure:  # whatever the vendor's library raises belongs in the report
        yield Check(*identity, label, False, None, f"{type(failure).__name__}: {failure}")


def _mixture(kernel: ExpertsKernel, device: torch.device) -> torch.Tensor:
    config, layer, generator = kernel.config, torch.nn.Module(), torch.Generator().manual_seed(2)
    shapes = {"w13": (config.inner_rows, config.hidden_size), "w2": (config.hidden_size, config.intermediate_size)}
    for stem, (rows, columns) in shapes.items():
        spread = (0.5 + torch.rand(_EXPERTS * rows, 1, generator=generator)) / columns**0.5
        q, scale = quantize_rows(torch.randn(_EXPERTS * rows, columns, generator=generator) * spread)
        tensors = {f"{stem}_weight": q, f"{stem}_weight_scale": scale.float()}
        set_tensors(layer, **{name: tensor.view(_EXPERTS, rows, -1).to(device) for name, tensor in tensors.items()})
    kernel.prepare(layer)
    x = torch.randn(_TOKENS, config.hidden_size, generator=generator).to(device, config.dtype)
    weights, ids = torch.rand(_TOKENS, _EXPERTS, generator=generator).topk(_EXPERTS_A_TOKEN)
    return kernel.experts(layer, x, weights.to(device), ids.int().to(device), None).float().cpu()


def _check_experts(kernel: ExpertsKernel, device: torch.device) -> Check:
    identity = kernel.name, str(kernel.config.dtype).removeprefix("torch."), f"experts, {kernel.config.activations}"
    expected = _mixture(PortableExperts(kernel.config), torch.device("cpu"))
    try:
        error = float((_mixture(kernel, device) - expected).norm() / expected.norm())
    except Exception as failure:
        return Check(*identity, False, None, f"{type(failure).__name__}: {failure}")
    return Check(*identity, error <= MAX_ERROR, error)


def _microseconds(operation: Callable[[], Any], calls: int = 10, rounds: int = 3) -> float:
    def timed() -> float:
        start = time.perf_counter()
        results = [operation() for _ in range(calls)]
        results[-1].cpu()  # waits for the device
        return (time.perf_counter() - start) / calls * 1e6

    return statistics.median(timed() for _ in range(rounds))
