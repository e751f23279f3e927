"""Where vLLM first meets the plugin. For a model that is not ours, none of this has any effect."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from vllm import ModelRegistry
from vllm.model_executor.layers.quantization import register_quantization_config

from ..after_import import after_import
from ..checkpoint import files, hub
from ..checkpoint.draft import DRAFT_ARCHITECTURE, DRAFT_MODEL_TYPE, DraftManifest, check_draft_path
from ..checkpoint.schema import LEGACY_ALIAS, LEGACY_ARCHITECTURE, QUANT_METHOD
from ..errors import OptionError
from . import compat
from .config import NanoConfig
from .options import DRAFTING_OPTIONS, OPTIONS_KEY, read_options
from .quick_sampling import use_quick_sampling
from .speculation import LOOKUP_METHOD, drafts_by_lookup, drafts_with_our_head, has_our_drafter

_DEFAULT_OPTIMIZATION_LEVEL = 2


class DraftConfig(PreTrainedConfig):
    model_type = DRAFT_MODEL_TYPE

    def __post_init__(self, **fields: Any) -> None:
        super().__post_init__(**fields)
        self.model_type = "mtp"  # vLLM keeps the method only for types that it lists, and transformers knows none


def install() -> None:
    register_quantization_config(QUANT_METHOD)(NanoConfig)
    ModelRegistry.register_model("CustomQwen3ForCausalLM", f"{__package__}.models.qwen3:CustomQwen3ForCausalLM")
    AutoConfig.register(DRAFT_MODEL_TYPE, DraftConfig, exist_ok=True)
    ModelRegistry.register_model(DRAFT_ARCHITECTURE, f"{__package__}.models.mtp:{DRAFT_ARCHITECTURE}")
    compat.on_model_config(DRAFT_ARCHITECTURE, _check_draft)
    for module, name in compat.CONFIG_READERS:
        after_import(module, partial(_wrap, module, name, _reading_nano_configs))
    for (module, name), wrapper in (
        (compat.MODEL_BUILDER, _building_nano_models),
        (compat.ENGINE_CONFIG_CHECK, _preferring_replay),
        (compat.CPU_MODEL_LOADER, _tuning_cpu_runners),
    ):
        after_import(module, partial(_wrap, module, name, wrapper))
    after_import(compat.SPECULATOR_REGISTRY, _register_lookup)


def _register_lookup() -> None:
    register = sys.modules[compat.SPECULATOR_REGISTRY].register_speculative_method
    register(LOOKUP_METHOD, f"{__package__}.speculation.v2_config.LookupConfig")


def _wrap(module: str, path: str, wrapper: Callable[[Any], Any]) -> None:
    """`path` is a function's name, or a class's and a method's."""
    class_name, _, name = path.rpartition(".")
    owner = getattr(sys.modules[module], class_name, None) if class_name else sys.modules[module]
    function = getattr(owner, name, None)
    if function is not None and not hasattr(function, "serves_nano"):
        wrapped = wraps(function)(wrapper(function))
        wrapped.serves_nano = True  # type: ignore[attr-defined]
        setattr(owner, name, wrapped)


def _preferring_replay(check: Callable[[Any], None]) -> Callable[[Any], None]:
    """On a CPU, compiling takes minutes and replay none, so a Nano model is compiled only on request."""

    def check_config(vllm_config: Any) -> None:
        from vllm.config import CompilationMode
        from vllm.platforms import current_platform

        check(vllm_config)
        model_config, compilation = vllm_config.model_config, vllm_config.compilation_config
        if getattr(model_config, "quantization", None) != QUANT_METHOD or not current_platform.is_cpu():
            return
        is_requested = compilation.mode is not None or vllm_config.optimization_level > _DEFAULT_OPTIMIZATION_LEVEL
        if not is_requested and read_options(model_config.hf_config).replay:
            compilation.mode = CompilationMode.NONE

    return check_config


def _tuning_cpu_runners(load_model: Callable[..., None]) -> Callable[..., None]:
    def load(runner: Any, *args: Any, **kwargs: Any) -> None:
        load_model(runner, *args, **kwargs)
        config = runner.vllm_config
        if not (isinstance(config.quant_config, NanoConfig) or has_our_drafter(config)):
            return
        from .attention import keep_short_contexts_whole
        from .speculation.cpu import tune_drafting

        use_quick_sampling(runner)
        keep_short_contexts_whole(runner)
        if config.speculative_config:
            tune_drafting(runner)

    return load


def _has_only_drafting_options(vllm_config: Any) -> bool:
    given = read_options(vllm_config.model_config.hf_config).model_fields_set
    return drafts_by_lookup(vllm_config) and given <= DRAFTING_OPTIONS


def _check_draft(model_config: Any) -> None:
    if model_config.runner_type != "draft":
        raise OptionError(
            f"{model_config.model} is a draft head. Serve its target, and name it in --speculative-config."
        )
    check_draft_path(model_config.model)
    DraftManifest.read(model_config.hf_config.to_dict(), model_config.model)


def _reading_nano_configs(read_config: Callable[..., Any]) -> Callable[..., Any]:
    def read(model: str, *args: Any, **kwargs: Any) -> Any:
        try:
            config = read_config(model, *args, **kwargs)
        except Exception:
            if _is_overlay(model, kwargs.get("revision")):  # it has no config.json, so vLLM gives up here
                raise files.overlay_error(model) from None
            raise
        if isinstance(config, PreTrainedConfig):
            _modernize(config)
        return config

    return read


def _is_overlay(model: str, revision: str | None) -> bool:
    if Path(model).exists():
        return files.is_overlay(Path(model))
    return files.holds_only_an_overlay(hub.list_files(model, revision))


def _modernize(config: Any) -> None:
    """The original Nano checkpoints have no `quantization_config`, and name Qwen2 and their own code otherwise."""
    is_legacy = config.architectures == [LEGACY_ARCHITECTURE]
    if is_legacy:
        config.architectures = [LEGACY_ALIAS]
        vars(config).pop("auto_map", None)
    if (is_legacy or vars(config).get("nanollm_modules")) and not vars(config).get("quantization_config"):
        config.quantization_config = {"quant_method": QUANT_METHOD}


def _building_nano_models(initialize_model: Callable[..., Any]) -> Callable[..., Any]:
    """Wrapped where the loader calls it, which leaves a multimodal model's own inner calls alone."""

    def initialize(vllm_config: Any, *, prefix: str = "", model_config: Any = None, **kwargs: Any) -> Any:
        construct = partial(
            initialize_model, vllm_config=vllm_config, prefix=prefix, model_config=model_config, **kwargs
        )
        model_config = model_config or vllm_config.model_config
        is_nano = isinstance(vllm_config.quant_config, NanoConfig)
        has_our_head = drafts_with_our_head(vllm_config)
        if is_nano or has_our_head:
            from .dispatch import build  # imports vLLM's layers, which registering must not

            return build(vllm_config, model_config, prefix, construct, has_our_head)
        if hasattr(model_config.hf_config, OPTIONS_KEY) and not _has_only_drafting_options(vllm_config):
            raise OptionError(
                f"The {OPTIONS_KEY!r} options have no effect on {model_config.model}, a float model, "
                f"without --quantization {QUANT_METHOD}. Add that flag."
            )
        return construct()

    return initialize
