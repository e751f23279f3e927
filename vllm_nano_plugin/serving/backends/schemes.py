"""What each value of the `activations` option means."""

from typing import NamedTuple

from ...checkpoint.manifest import Manifest
from ...kernels.base import Activations


class Scheme(NamedTuple):
    """How the inputs of three kinds of layer are rounded. Rows that are stored rotated stay so under any scheme."""

    after_norm: Activations  # qkv_proj and gate_up_proj
    other: Activations
    head: Activations
    uses_stored_scales: bool = False  # a layer that has a calibrated scale is static instead
    rotates_after_norm: bool = False
    rotates_other: bool = False
    keeps_int4: bool = False  # a layer that has rows of four bits or fewer is weight-only, as int4 matmuls are


# The head stays weight-only where it can: neither smoothing nor rotation reaches it.
SCHEMES = {
    "weight_only": Scheme("weight_only", "weight_only", "weight_only"),
    "fused": Scheme("dynamic", "weight_only", "weight_only"),
    "dynamic": Scheme("dynamic", "dynamic", "dynamic"),
    "static": Scheme("dynamic", "dynamic", "weight_only", uses_stored_scales=True),
    "rotated": Scheme("dynamic", "dynamic", "weight_only", rotates_after_norm=True, rotates_other=True),
    "fused_rotated": Scheme("dynamic", "dynamic", "weight_only", rotates_other=True),
}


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


def automatic(name: str, reason: str, scheme: Scheme | None = None) -> ChosenScheme:
    return ChosenScheme(scheme or SCHEMES[name], f"activations are {name}, since {reason}")
