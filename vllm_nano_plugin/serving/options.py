"""Serving options: `--hf-overrides '{"nano": {...}}'`."""

from typing import Any, Literal

from ..checkpoint.validation import Strict, parse
from ..errors import OptionError
from ..kernels.base import Activations

OPTIONS_KEY = "nano"


class Options(Strict):
    activations: Literal["auto", "weight_only", "dynamic"] = "auto"
    kernel: str = "auto"

    def activations_for(self, device_type: str) -> Activations:
        if self.activations != "auto":
            return self.activations
        return "outliers" if device_type == "cpu" else "weight_only"


def read_options(hf_config: Any) -> Options:
    remedy = f"The options are: {', '.join(Options.model_fields)}."
    return parse(Options, getattr(hf_config, OPTIONS_KEY, {}), f"--hf-overrides: {OPTIONS_KEY}", remedy, OptionError)
