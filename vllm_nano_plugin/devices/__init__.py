"""What is known of each kind of device. No vendor's package is imported, so any machine can ask."""

from .ascend import AscendRules
from .base import CacheUse, DeviceRules, ModelTraits
from .cpu import CpuRules
from .cuda import CudaRules

__all__ = ["DEVICES", "AscendRules", "CacheUse", "CpuRules", "CudaRules", "DeviceRules", "ModelTraits"]

DEVICES: dict[str, DeviceRules] = {
    "cpu": CpuRules(),
    "cuda": CudaRules(),
    "ascend": AscendRules(),
    "ascend-a5": AscendRules("A5"),
    "ascend-310p": AscendRules("310P"),
}
