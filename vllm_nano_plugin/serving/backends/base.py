from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform

from ...errors import OptionError
from ...kernels.base import Activations, Kernel, LayerConfig
from ...kernels.experts import ExpertsConfig, ExpertsKernel
from ...kernels.selection import CPU_KERNELS, choose_experts_kernel
from ..experts import NanoExpertsMethod
from ..settings import MethodSettings
from .schemes import SCHEMES, ChosenScheme, ModelTraits, Scheme, automatic


class Backend:
    """Any device, through the portable kernel."""

    kernels: tuple[type[Kernel], ...] = ()
    accurate_activations: Activations = "weight_only"  # for a layer that cannot be rotated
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
        return ChosenScheme(SCHEMES[activations], f"activations are {activations}, as asked")

    def default_scheme(self, model: ModelTraits) -> ChosenScheme:
        if model.has_static_scales:
            scheme = SCHEMES["static"]._replace(keeps_int4=self.device_type == "cuda")
            return automatic("static", "the checkpoint has scales for them", scheme)
        return automatic("weight_only", "no other mode has been timed on this kind of device")

    def add_norm(self, x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor, epsilon: float) -> torch.Tensor:
        """As stock vLLM computes it on this device, for `doctor` to time. It may overwrite `x` and `residual`."""
        return torch.nn.functional.rms_norm(x + residual, gain.shape, gain, epsilon)

    def float_linear_method(self) -> Any:
        return UnquantizedLinearMethod()

    def float_experts_method(self, layer: Any) -> Any:
        return None  # vLLM then picks its own

    def why_no_int8_experts(self, layer: Any) -> str | None:
        """What this device adds to the limits in experts.py."""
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
        outliers = Scheme("outliers", "outliers", "outliers")
        if model.is_fitted:
            return automatic("outliers", "a model that was fitted to a size has no accuracy to spare", outliers)
        if model.has_rotated_rows:
            return automatic("rotated", "the rows are stored so", SCHEMES["rotated"]._replace(head="outliers"))
        return automatic("outliers", "the rows are not rotated", outliers)

    def describe(self) -> str:
        return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"
