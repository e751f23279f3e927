"""Where vLLM first meets the plugin. For a model that is not ours, none of this has any effect."""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from vllm import ModelRegistry
from vllm.model_executor.layers.quantization import register_quantization_config

from ..checkpoint import files, hub
from ..checkpoint.draft import DRAFT_ARCHITECTURE, DRAFT_MODEL_TYPE, DraftManifest, check_draft_path
from ..checkpoint.schema import LEGACY_ARCHITECTURE, QUANT_METHOD
from ..errors import OptionError
from . import compat
from .config import MODEL_MODULES, NanoConfig
from .options import OPTIONS_KEY

_NATIVE_DRAFTERS = {"Qwen3_5MTP": "qwen3_5_mtp", "Qwen3NextMTP": "qwen3_next_mtp"}


class DraftConfig(PreTrainedConfig):
    model_type = DRAFT_MODEL_TYPE

    def __post_init__(self, **fields: Any) -> None:
        super().__post_init__(**fields)
        self.model_type = "mtp"  # vLLM keeps the method only for types that it lists, and transformers knows none


def install() -> None:
    register_quantization_config(QUANT_METHOD)(NanoConfig)
    ModelRegistry.register_model(LEGACY_ARCHITECTURE, f"{__package__}.models.qwen2:{LEGACY_ARCHITECTURE}")
    for architecture, module in MODEL_MODULES.items():
        ModelRegistry.register_model(f"Custom{architecture}", f"{__package__}.models.{module}:Custom{architecture}")
        compat.on_model_config(architecture, _select_method)
    AutoConfig.register(DRAFT_MODEL_TYPE, DraftConfig, exist_ok=True)
    ModelRegistry.register_model(DRAFT_ARCHITECTURE, f"{__package__}.models.mtp:{DRAFT_ARCHITECTURE}")
    compat.on_model_config(DRAFT_ARCHITECTURE, _check_draft)
    for architecture, module in _NATIVE_DRAFTERS.items():
        ModelRegistry.register_model(f"Custom{architecture}", f"{__package__}.models.{module}:Custom{architecture}")
        compat.on_model_config(architecture, _select_native_drafter)
    # An overlay has no config.json, so vLLM gives up in these functions, before it reaches any hook.
    for module, name in compat.CONFIG_READERS:
        if reader := getattr(sys.modules.get(module), name, None):
            setattr(sys.modules[module], name, _explaining_overlays(reader))


def _select_method(model_config: Any) -> None:
    """Make `--quantization` optional for a checkpoint that has no `quantization_config`."""
    config = model_config.hf_config
    if getattr(config, "nanollm_modules", None) or model_config.architecture == LEGACY_ARCHITECTURE:
        if model_config.quantization not in (None, QUANT_METHOD):
            raise OptionError(
                f"{model_config.model} is a Nano checkpoint, which {model_config.quantization} cannot serve. "
                "Leave --quantization out."
            )
        model_config.quantization = QUANT_METHOD
    elif hasattr(config, OPTIONS_KEY) and model_config.quantization != QUANT_METHOD:
        raise OptionError(
            f"The {OPTIONS_KEY!r} options have no effect on {model_config.model}, a float model, "
            f"without --quantization {QUANT_METHOD}. Add that flag."
        )


def _check_draft(model_config: Any) -> None:
    if model_config.runner_type != "draft":
        raise OptionError(
            f"{model_config.model} is a draft head. Serve its target, and name it in --speculative-config."
        )
    check_draft_path(model_config.model)
    DraftManifest.read(model_config.hf_config.to_dict(), model_config.model)


def _select_native_drafter(model_config: Any) -> None:
    if model_config.quantization == QUANT_METHOD:
        model_config.hf_config.architectures = [f"Custom{model_config.architecture}"]


def _explaining_overlays(read_config: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(read_config)
    def wrapper(model: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read_config(model, *args, **kwargs)
        except Exception:
            if _is_overlay(model, kwargs.get("revision")):
                raise files.overlay_error(model) from None
            raise

    return wrapper


def _is_overlay(model: str, revision: str | None) -> bool:
    if Path(model).exists():
        return files.is_overlay(Path(model))
    return files.holds_only_an_overlay(hub.list_files(model, revision))
