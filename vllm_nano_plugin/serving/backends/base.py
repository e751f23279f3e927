from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform

from ...checkpoint.format.manifest import Manifest
from ...errors import OptionError
from ...kernels.base import Kernel, LayerConfig
from ...kernels.experts import ExpertsConfig, ExpertsKernel
from ...kernels.selection import CPU_KERNELS, choose_experts_kernel
from ...numerics.schemes import PRESETS, Rounding, Scheme
from ..layers.experts import NanoExpertsMethod
from ..layers.settings import MethodSettings


class ChosenScheme(NamedTuple):
    scheme: Scheme
    why: str  # for the log


class ModelTraits(NamedTuple):
    """What `auto` depends on, besides the device."""

    has_static_scales: bool = False
    is_smoothed: bool = False
    has_rotated_rows: bool = False
    is_fitted: bool = False

    @classmethod
    def of(cls, stored: Manifest) -> "ModelTraits":
        return cls(stored.has_static_scales, stored.info.smoothed, stored.has_rotated_rows, stored.has_row_groups)


def automatic(preset: str, reason: str, **changes: Any) -> ChosenScheme:
    return ChosenScheme(PRESETS[preset]._replace(**changes), f"activations are {preset}, since {reason}")


class Backend:
    """Any device, through the portable kernel."""

    kernels: tuple[type[Kernel], ...] = ()
    accurate_activations: Rounding = "weight_only"  # for a layer that cannot be rotated
    rotates_experts = True

    def __init__(self) -> None:
        self.device_type: str = current_platform.device_type

    def scheme(self, activations: str, model: ModelTraits) -> ChosenScheme:
        if activations == "auto":
            return self.default_scheme(model)
        if activations == "static" and not model.has_static_scales:
            raise OptionError(
                "nano: activations: static needs calibrated scales, which this model lacks. "
                "Make them with `vllm-nano quantize --activations static`, or use dynamic."
            )
        if activations == "outliers" and self.accurate_activations != "outliers":
            raise OptionError("nano: activations: only the CPU kernels have outliers. Use weight_only here.")
        return ChosenScheme(PRESETS[activations], f"activations are {activations}, as asked")

    def default_scheme(self, model: ModelTraits) -> ChosenScheme:
        if model.has_static_scales:
            return automatic("static", "the checkpoint has scales for them", keeps_int4=self.device_type == "cuda")
        return automatic("weight_only", "no other mode has been timed on this kind of device")

    def add_norm(
        self, x: torch.Tensor, residual: torch.Tensor, norm_weight: torch.Tensor, epsilon: float
    ) -> torch.Tensor:
        """As stock vLLM computes it on this device, for `doctor` to time. It may overwrite `x` and `residual`."""
        return torch.nn.functional.rms_norm(x + residual, norm_weight.shape, norm_weight, epsilon)

    def float_linear_method(self) -> Any:
        return UnquantizedLinearMethod()

    def float_experts_method(self, layer: Any) -> Any:
        return None  # vLLM then picks its own

    def why_no_int8_experts(self, layer: Any) -> str | None:
        """What this device adds to the limits in layers/experts.py."""
        return None

    def experts_method(self, layer: Any, settings: MethodSettings, **vendor_arguments: Any) -> Any:
        return NanoExpertsMethod(layer, settings)

    def experts_kernel(self, config: ExpertsConfig, wanted: str = "auto") -> ExpertsKernel:
        return choose_experts_kernel(config, self.kernels, wanted)

    def check_settings(self) -> None:
        """Refuse the engine's settings if they cannot work with int8 weights."""

    def usable_kernels(self, dtype: torch.dtype) -> list[str]:
        """Those that can run here, which is what tells one machine's compiled graph from another's."""
        layer = LayerConfig(256, 256, dtype, self.device_type, "weight_only")
        return [kernel.name for kernel in self.kernels if kernel.why_not(layer) is None]

    def check_drafting(self) -> None:
        """Refuse the engine's settings if they cannot work with a draft head."""

    def start_without_engine(self) -> None:
        """Do what a worker does before its kernels run."""

    def describe(self) -> str:
        return current_platform.get_device_name()


class CpuBackend(Backend):
    kernels = CPU_KERNELS
    accurate_activations = "outliers"

    def default_scheme(self, model: ModelTraits) -> ChosenScheme:
        if model.has_static_scales:
            return super().default_scheme(model)
        if model.is_fitted:
            return automatic("outliers", "a model that was fitted to a size has no accuracy to spare")
        if model.has_rotated_rows:
            return automatic("rotated", "the rows are stored so", lm_head=PRESETS["outliers"].lm_head)
        return automatic("outliers", "the rows are not rotated")

    def describe(self) -> str:
        return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"
