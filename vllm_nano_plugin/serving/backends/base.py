from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform

from ...errors import OptionError
from ...kernels.base import Activations, Kernel, LayerConfig
from ...kernels.experts import ExpertsConfig, ExpertsKernel
from ...kernels.selection import CPU_KERNELS, choose_experts_kernel
from ..experts import NanoExpertsMethod
from ..settings import MethodSettings


class Scheme(NamedTuple):
    """How the inputs of three kinds of layer are rounded."""

    after_norm: Activations  # qkv_proj and gate_up_proj
    other: Activations
    head: Activations
    uses_stored_scales: bool = False  # a layer that has a calibrated scale is static instead


# By the value of the `activations` option. The head stays weight-only where it can: no smoothing reaches it.
SCHEMES = {
    "weight_only": Scheme("weight_only", "weight_only", "weight_only"),
    "fused": Scheme("dynamic", "weight_only", "weight_only"),
    "dynamic": Scheme("dynamic", "dynamic", "dynamic"),
    "static": Scheme("dynamic", "dynamic", "weight_only", uses_stored_scales=True),
}


class Backend:
    """Any device, through the portable kernel."""

    kernels: tuple[type[Kernel], ...] = ()
    default_scheme = SCHEMES["weight_only"]

    def __init__(self) -> None:
        self.device_type: str = current_platform.device_type

    def scheme(self, activations: str, has_static_scales: bool) -> Scheme:
        if activations == "auto":
            return SCHEMES["static"] if has_static_scales else self.default_scheme
        if activations == "static" and not has_static_scales:
            raise OptionError(
                "nano: activations: static needs calibrated scales, which this model lacks. "
                "Make them with `vllm-nano quantize --activations static`, or use dynamic."
            )
        return SCHEMES[activations]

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
    default_scheme = Scheme("outliers", "outliers", "outliers")

    def describe(self) -> str:
        return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"
