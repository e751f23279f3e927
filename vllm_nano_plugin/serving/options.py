"""Serving options: `--hf-overrides '{"nano": {...}}'`."""

from typing import Any, Literal

from ..checkpoint.validation import Strict, parse
from ..errors import OptionError

OPTIONS_KEY = "nano"


class Options(Strict):
    activations: Literal["auto", "weight_only", "fused", "dynamic", "static"] = "auto"
    fuse_norms: bool = True
    kernel: str = "auto"


def read_options(hf_config: Any) -> Options:
    remedy = f"The options are: {', '.join(Options.model_fields)}."
    return parse(Options, getattr(hf_config, OPTIONS_KEY, {}), f"--hf-overrides: {OPTIONS_KEY}", remedy, OptionError)
