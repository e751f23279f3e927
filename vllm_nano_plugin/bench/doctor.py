"""Checks the kernels on this machine's real device against plain torch on the CPU, and the patches against its vLLM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import product

import torch

from ..devices import ModelTraits
from ..errors import NanoError, OptionError
from ..kernels.base import Gated, Kernel, LayerConfig, set_tensors
from ..kernels.experts import ExpertsConfig, ExpertsKernel, PortableExperts
from ..kernels.portable import PortableKernel
from ..kernels.selection import choose_kernel
from ..numerics.basis import Basis
from ..numerics.folded_rows import quantize_in
from ..numerics.rotation import BLOCK
from ..numerics.rows import Rows, quantize_rows
from ..numerics.schemes import PRESETS
from ..serving.backends import Backend
from ..serving.patch import Patch
from ..serving.patches import PATCHES
from .layer_timing import ModeTiming, layer_configs, loaded_layer, time_fusion
from .model_timing import ModelTiming

PACKAGES = ("vllm-nano-plugin", "vllm", "vllm-ascend", "torch", "torch-npu", "transformers")
# Rounding to int8 and to bfloat16 gives about 0.005; a wrong argument or layout gives about 1.
MAX_ERROR = 0.02
_MAX_ROUNDING_ERROR = 0.002  # a few ties may fall the other way
_FUSIONS = {"fused": "fused norm", "gated": "fused SiLU"}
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

    @classmethod
    def failed(cls, kernel: str, dtype: str, operation: str, failure: Exception) -> "Check":
        return cls(kernel, dtype, operation, False, None, f"{type(failure).__name__}: {failure}")


@dataclass(frozen=True)
class PatchState:
    target: str
    scope: str
    releases: str
    reason: str
    exit: str
    is_needed: bool  # with this vLLM, on this device
    failure: str | None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    device: str
    chosen: dict[str, str]  # the kernel for each kind of layer, by default
    declined: list[str]
    checks: list[Check]
    patches: list[PatchState]
    timings: list[ModeTiming] = field(default_factory=list)
    model_timings: list[ModelTiming] = field(default_factory=list)


def diagnose(backend: Backend, device: torch.device) -> Diagnosis:
    backend.start_without_engine()
    generator = torch.Generator().manual_seed(0)
    square, wide = (
        quantize_rows(torch.randn(shape, generator=generator) / 50) for shape in ((_HIDDEN,) * 2, _WIDE_HEAD)
    )
    base = LayerConfig(_HIDDEN, _HIDDEN, torch.float16, backend.device_type, "weight_only")
    scheme = backend.rules.default_scheme(ModelTraits()).scheme
    in_layers = PRESETS["fused_rotated"] if scheme.folds else scheme  # the same kernels as a folded layer's
    rules = {"after a norm": in_layers.after_norm, "other": in_layers.other, "head": scheme.lm_head}
    cases = [(config, square) for config in layer_configs(backend, base)]
    cases.append((replace(base, rows=_WIDE_HEAD[0], columns=_WIDE_HEAD[1], is_table=True), wide))
    checks = [_check_rounding(device)]
    declined: dict[str, None] = {}
    for kernel_class in backend.kernels or (PortableKernel,):
        for dtype in (torch.float16, torch.bfloat16):
            for config, rows in cases:
                config = replace(config, dtype=dtype)
                if reason := kernel_class.why_not(config):
                    declined[f"{kernel_class.name}: {reason}"] = None
                else:
                    checks += _check_kernel(backend, kernel_class(config), rows, device)
    experts_rules = {
        backend.rules.for_experts(preset.experts or preset.other) for preset in backend.rules.presets().values()
    }
    for rule, dtype in product(sorted(experts_rules), (torch.float16, torch.bfloat16)):
        experts = ExpertsConfig(*_EXPERT_SIZES, dtype, backend.device_type, rule.rounding, rotated=rule.rotated)
        try:
            kernel = backend.experts_kernel(experts)
        except OptionError as reason:
            declined[str(reason)] = None
        else:
            checks.append(_check_experts(kernel, device))
    defaults = {name: replace(base, activations=rule.rounding, rotated=rule.rotated) for name, rule in rules.items()}
    chosen = {
        layers: f"{choose_kernel(config, backend.kernels).kernel.name} ({config.mode})"
        for layers, config in defaults.items()
    }
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return Diagnosis(versions, backend.describe(), chosen, list(declined), checks, list(map(_check_patch, PATCHES)))


def _check_patch(patch: Patch) -> PatchState:
    failure = None
    if patch.is_needed:
        try:
            patch.find()
        except NanoError as error:
            failure = str(error)
    return PatchState(patch.target, patch.scope, patch.releases, patch.reason, patch.exit, patch.is_needed, failure)


def _check_rounding(device: torch.device) -> Check:
    """A model that is rounded as it loads has that done on the device."""
    identity = "torch", "bfloat16", "rounding weights"
    weight = torch.randn(256, _HIDDEN, generator=torch.Generator().manual_seed(3)).bfloat16()
    bases = Basis(BLOCK), Basis(_HIDDEN, BLOCK, weight[0]), Basis(BLOCK, len(weight))

    def rounded_on(place: torch.device | None) -> torch.Tensor:
        return torch.cat([quantize_in(basis, weight, place).dequantize() for basis in bases])

    try:
        here, there = rounded_on(None), rounded_on(device)
    except Exception as failure:
        return Check.failed(*identity, failure)
    error = float((there - here).norm() / here.norm())
    return Check(*identity, error <= _MAX_ROUNDING_ERROR, error)


def _operations(kernel: Kernel, rows: Rows, device: torch.device) -> dict[str, Callable[[], torch.Tensor]]:
    config, generator = kernel.config, torch.Generator().manual_seed(1)
    shapes = [(_TOKENS, config.columns)] * 2 + [(config.columns,), (config.rows,)]
    x, residual, norm_weight, bias = (
        torch.randn(shape, generator=generator).to(device, config.dtype) for shape in shapes
    )
    if config.activations == "sinks":
        x[0, 0] = 1000  # makes the first token one
    norm_weight, layer = 1 + norm_weight / 8, loaded_layer(kernel, rows, device)
    if config.is_table:
        ids = torch.tensor([0, 77, config.rows - 1], device=device)
        return {"embedding": lambda: kernel.lookup(layer, ids), "head": lambda: kernel.linear(layer, x, None)}

    def fused() -> torch.Tensor:
        rounded, total = kernel.norm_quantize(layer, x, residual.clone(), norm_weight, _EPSILON)
        return torch.cat([kernel.multiply(layer, rounded, bias), total], dim=-1)

    def unfused() -> torch.Tensor:
        total = x + residual.clone()
        normed = torch.nn.functional.rms_norm(total, norm_weight.shape, norm_weight, _EPSILON)
        return torch.cat([kernel.linear(layer, normed, bias), total], dim=-1)

    operations = {config.mode: lambda: kernel.linear(layer, x, bias), "unfused": unfused}
    if kernel.takes_gated:
        gate_up = torch.cat([x, residual], dim=-1)
        operations["gated"] = lambda: kernel.gated_linear(layer, Gated(gate_up), bias)
    return operations | ({} if kernel.why_not_fused() else {"fused": fused})


def _check_kernel(backend: Backend, kernel: Kernel, rows: Rows, device: torch.device) -> Iterator[Check]:
    config = kernel.config
    identity = kernel.name, str(config.dtype).removeprefix("torch.")
    reference = _operations(PortableKernel(config), rows, torch.device("cpu"))
    label = f"{config.mode} (loading)"
    try:
        operations = _operations(kernel, rows, device)
        for name in [name for name in operations if name != "unfused"]:
            label = f"{config.mode}, {_FUSIONS[name]}" if name in _FUSIONS else name
            exact = reference.get(name) or reference["unfused"]  # the reference does not fuse `outliers`
            actual, expected = operations[name]().float().cpu(), exact().float()
            error = float((actual - expected).norm() / expected.norm())
            times = time_fusion(backend, kernel, device) if name == "fused" else ()
            yield Check(*identity, label, error <= MAX_ERROR, error, None, *times)
    except Exception as failure:  # whatever the vendor's library raises belongs in the report
        yield Check.failed(*identity, label, failure)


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
    identity = (
        kernel.name,
        str(kernel.config.dtype).removeprefix("torch."),
        f"experts, {kernel.config.widest_linear.mode}",
    )
    expected = _mixture(PortableExperts(kernel.config), torch.device("cpu"))
    try:
        error = float((_mixture(kernel, device) - expected).norm() / expected.norm())
    except Exception as failure:
        return Check.failed(*identity, failure)
    return Check(*identity, error <= MAX_ERROR, error)
