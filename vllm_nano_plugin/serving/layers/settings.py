from dataclasses import dataclass, replace
from typing import Protocol

from ...kernels.base import Kernel
from ...kernels.experts import ExpertsConfig, ExpertsKernel
from ...numerics.activations import StaticScale
from ...numerics.rotation import can_rotate
from ...numerics.schemes import Rounding


class Device(Protocol):
    """What a layer asks of a back end."""

    device_type: str
    kernels: tuple[type[Kernel], ...]
    accurate_activations: Rounding

    def check_settings(self) -> None: ...

    def experts_kernel(self, config: ExpertsConfig, wanted: str = "auto") -> ExpertsKernel: ...


@dataclass(frozen=True)
class MethodSettings:
    """What was decided for one int8 layer before it is built."""

    backend: Device
    kernel: str
    activations: Rounding
    static: StaticScale | None = None
    may_narrow: bool = False
    has_random_weights: bool = False  # so nothing arrives at first
    rotated: bool = False

    def without_rotation(self) -> "MethodSettings":
        """Rounding to one int8 term was wanted only together with rotation."""
        if not self.rotated:
            return self
        activations = self.backend.accurate_activations if self.activations == "dynamic" else self.activations
        return replace(self, rotated=False, activations=activations)

    def for_widths(self, *widths: int) -> "MethodSettings":
        """Given the numbers of columns on this rank."""
        return self if can_rotate(*widths) else self.without_rotation()
