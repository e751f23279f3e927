"""How each kind of device rounds a model's activations. No vendor's package is imported, so any machine can ask."""

from typing import Any, NamedTuple

import torch

from ...checkpoint.format.manifest import Manifest
from ...checkpoint.model.architecture import Kind
from ...errors import OptionError
from ...kernels.experts import CLAMPED_GATE
from ...numerics.schemes import PRESETS, InputRule, Rounding, Scheme

_EVERYWHERE: frozenset[Rounding] = frozenset({"weight_only", "dynamic", "static"})


class ChosenScheme(NamedTuple):
    name: str  # of the preset that it starts from
    scheme: Scheme
    why: str  # for the log


class ModelTraits(NamedTuple):
    """What `auto` depends on, besides the device."""

    has_static_scales: bool = False
    is_smoothed: bool = False
    has_rotated_rows: bool = False
    is_float: bool = True
    kind: Kind = "decoder"

    @classmethod
    def of(cls, stored: Manifest) -> "ModelTraits":
        preparation = stored.has_static_scales, stored.info.smoothed, stored.has_rotated_rows
        return cls(*preparation, is_float=not stored.modules, kind=stored.architecture.kind)


def _automatic(preset: str, reason: str, **changes: Any) -> ChosenScheme:
    return ChosenScheme(preset, PRESETS[preset]._replace(**changes), f"activations are {preset}, since {reason}")


def _unrounded(model: ModelTraits, reason: str) -> ChosenScheme:
    rule = InputRule("weight_only", rotated=model.kind != "decoder" and model.is_float)  # as `quantize` stores it
    return _automatic("weight_only", reason, after_norm=rule, other=rule)


class DeviceRules:
    """Of a device that has only the portable kernel."""

    name = "this device"
    roundings = _EVERYWHERE
    accurate_rounding: Rounding = "weight_only"  # for a layer that cannot be rotated
    # vLLM's names for the linears whose weights the vendor's code copies. A sparse indexer joins its `wk` to another.
    float_linears: tuple[str, ...] = (".indexer.wk",)

    def scheme(self, activations: str, model: ModelTraits) -> ChosenScheme:
        if activations == "auto":
            return self.default_scheme(model)
        if activations == "static" and not model.has_static_scales:
            raise OptionError(
                "nano: activations: static needs calibrated scales, which this model lacks. "
                "Make them with `vllm-nano quantize --activations static`, or use dynamic."
            )
        presets = self.presets()
        if activations not in presets:
            raise OptionError(f"nano: activations: {self.name} cannot run {activations}. Use {', '.join(presets)}.")
        return ChosenScheme(activations, presets[activations], f"activations are {activations}, as asked")

    def presets(self) -> dict[str, Scheme]:
        return {name: scheme for name, scheme in PRESETS.items() if scheme.roundings <= self.roundings}

    def default_scheme(self, model: ModelTraits) -> ChosenScheme:
        """It never uses stored scales: one scale cannot suit both a sink and the other tokens."""
        return _unrounded(model, "no other mode has been timed on this kind of device")

    def for_experts(self, rule: InputRule) -> InputRule:
        """Given the rule of a dense layer in their place."""
        return rule

    def why_no_int8_experts(self, rounding: Rounding, function: str, has_bias: bool, dtype: torch.dtype) -> str | None:
        """What this device adds to the limits in layers/experts.py."""
        return None


class CpuRules(DeviceRules):
    name = "a CPU"
    roundings = _EVERYWHERE | {"outliers", "sinks"}
    accurate_rounding = "outliers"

    def default_scheme(self, model: ModelTraits) -> ChosenScheme:
        if not (model.is_float or model.has_rotated_rows):
            return _automatic("outliers", "the rows are stored plain, and rotating would round them again")
        both = InputRule("outliers", rotated=True)  # for a head, half the work of an unrounded one
        if model.kind != "decoder":
            reason = "an encoder's norms give every token a few large values. Its linears are rotated too"
            return _automatic("outliers", reason, after_norm=both, other=both)
        return _automatic("rotated_sinks", "that is as accurate as weight-only, and the fastest", lm_head=both)


class CudaRules(DeviceRules):
    name = "CUDA"
    roundings = _EVERYWHERE | {"grouped"}

    def for_experts(self, rule: InputRule) -> InputRule:
        """vLLM's kernel, which serves all but `grouped`, has no step between its two matmuls in which to rotate."""
        return InputRule("weight_only") if rule.rotated and rule.rounding != "grouped" else rule

    def why_no_int8_experts(self, rounding: Rounding, function: str, has_bias: bool, dtype: torch.dtype) -> str | None:
        is_gpt_oss = has_bias or function == CLAMPED_GATE
        return "our kernels take neither biases nor interleaved gates" if is_gpt_oss else None


class AscendRules(DeviceRules):
    float_linears = (*DeviceRules.float_linears, ".fused_qkv_a_proj", ".q_b_proj")  # latent attention's fused prolog

    def __init__(self, chip: str = "A2") -> None:
        self.name, self._chip = f"the Ascend {chip}", chip
        self.has_int4 = chip in ("A2", "A3")
        self.roundings = _EVERYWHERE | {"sinks"}

    def presets(self) -> dict[str, Scheme]:
        if self._chip == "310P":
            weight_only = PRESETS["weight_only"]
            dynamic = weight_only._replace(experts=InputRule("dynamic"))  # only they have per-token scales there
            return {"weight_only": weight_only, "dynamic": dynamic, "static": dynamic._replace(uses_stored_scales=True)}
        static = PRESETS["fused_rotated"]._replace(uses_stored_scales=True, keeps_int4=self.has_int4)
        return super().presets() | {"static": static}

    def default_scheme(self, model: ModelTraits) -> ChosenScheme:
        if self._chip == "310P":
            return _automatic("weight_only", "per-token scales are missing or inaccurate on the 310P")
        if model.kind != "decoder":
            return _unrounded(model, "one scale a token would move some of an encoder's results too far")
        if model.is_smoothed and not model.has_rotated_rows:
            reason = "the checkpoint is prepared for the vendor's fused norm"
            return _automatic("fused_sinks", reason, keeps_int4=self.has_int4)
        if not (model.is_float or model.has_rotated_rows):
            reason = "the model is not smoothed. qkv_proj, which a second rounding hurts most, stays unrotated"
            return _automatic("rotated_sinks", reason, qkv=InputRule("sinks"), keeps_int4=self.has_int4)
        reason = "the model is not smoothed, so the fused norm would cost accuracy"
        return _automatic("rotated_sinks", reason, keeps_int4=self.has_int4)

    def for_experts(self, rule: InputRule) -> InputRule:
        """vllm-ascend rounds their inputs by itself, with neither a rotation nor a second term, or not at all."""
        return InputRule("dynamic" if rule.rounding == "dynamic" else "weight_only")

    def why_no_int8_experts(self, rounding: Rounding, function: str, has_bias: bool, dtype: torch.dtype) -> str | None:
        if function != "silu" or has_bias:  # the scheme would ignore either
            return "vllm-ascend's int8 experts have only SiLU, and no biases"
        if self._chip == "310P" and rounding != "dynamic":
            return "the 310P's int8 experts cost accuracy. Ask for them with activations: dynamic"
        if self._chip != "310P" and dtype == torch.float16 and rounding == "dynamic":
            return "vllm-ascend's per-token experts need --dtype bfloat16"
        return None
