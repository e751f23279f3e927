"""How the inputs of a model's linears reach their matmuls. The values of the `activations` option are presets."""

from typing import Literal, NamedTuple

# weight_only  unrounded, or as two int8 terms, which is as good
# outliers     int8 with one scale a token, its few largest values keeping a second term
# dynamic      int8 with one scale a token
# static       int8 with a calibrated scale and offset
Rounding = Literal["weight_only", "outliers", "dynamic", "static"]
Preset = Literal["auto", "weight_only", "outliers", "fused", "dynamic", "static", "rotated", "fused_rotated"]


class InputRule(NamedTuple):
    rounding: Rounding
    rotated: bool = False  # rows that are stored rotated stay so under any rule


class Scheme(NamedTuple):
    """A rule for each kind of layer, and the two cases in which a layer's own weights overrule it."""

    after_norm: InputRule  # qkv_proj and gate_up_proj
    other: InputRule  # the other linears, and experts
    lm_head: InputRule
    uses_stored_scales: bool = False  # a layer that has a calibrated scale is static
    keeps_int4: bool = False  # a layer that has rows of four bits or fewer is weight-only, as int4 matmuls are


UNROUNDED, _OUTLIERS = InputRule("weight_only"), InputRule("outliers")
_PER_TOKEN, _ROTATED = InputRule("dynamic"), InputRule("dynamic", rotated=True)

# The LM head stays unrounded where it can: neither smoothing nor rotation reaches it.
PRESETS: dict[str, Scheme] = {
    "weight_only": Scheme(UNROUNDED, UNROUNDED, UNROUNDED),
    "outliers": Scheme(_OUTLIERS, _OUTLIERS, _OUTLIERS),
    "fused": Scheme(_PER_TOKEN, UNROUNDED, UNROUNDED),
    "dynamic": Scheme(_PER_TOKEN, _PER_TOKEN, _PER_TOKEN),
    "static": Scheme(_PER_TOKEN, _PER_TOKEN, UNROUNDED, uses_stored_scales=True),
    "rotated": Scheme(_ROTATED, _ROTATED, UNROUNDED),
    "fused_rotated": Scheme(_PER_TOKEN, _ROTATED, UNROUNDED),
}
