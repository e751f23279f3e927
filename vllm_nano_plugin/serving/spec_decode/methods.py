"""Tells vLLM of our speculative methods. This file is imported in every vLLM process."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .. import compat, patches
from ..roles import LOOKUP_CLASS, LOOKUP_CLASS_METHOD, LOOKUP_METHOD, is_nano_engine

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import SpeculativeConfig

_GATED_HEAD_METHOD = "nano_gated_mtp"  # users write "mtp"
_CONFIGS = {
    LOOKUP_METHOD: "LookupConfig",
    LOOKUP_CLASS_METHOD: "LookupClassConfig",
    _GATED_HEAD_METHOD: "GatedHeadConfig",
}


def register_speculative_methods() -> None:
    patches.LOOKUP_SPELLING.install(_naming_the_lookups_class)
    patches.SETTINGS_WITH_DRAFTS.install(_accepting_every_setting)
    if compat.vllm_is(compat.WITH_SPECULATOR_REGISTRY):
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        for method, config in _CONFIGS.items():
            register_speculative_method(method, f"{__package__}.v2.config.{config}")


def _naming_the_lookups_class(create_config: Callable[..., Any]) -> Callable[..., Any]:
    def create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        given = arguments.speculative_config
        if given and given.get("method") == LOOKUP_METHOD:
            arguments.speculative_config = given | {"method": LOOKUP_CLASS_METHOD, "model": LOOKUP_CLASS}
        return create_config(arguments, *args, **kwargs)

    return create


def _accepting_every_setting(validate: Callable[..., None]) -> Callable[..., None]:
    def validate_for_others(params: "SamplingParams", drafting: "SpeculativeConfig | None") -> None:
        if drafting is None:
            return
        engine = SimpleNamespace(model_config=drafting.target_model_config, speculative_config=drafting)
        if not is_nano_engine(engine):
            validate(params, drafting)

    return validate_for_others


def choose_speculator(vllm_config: Any) -> None:
    """Ours takes the place of vLLM's for an MTP head that can be gated."""
    from .gating import why_not_gated

    drafting = vllm_config.speculative_config
    if compat.vllm_is(compat.WITH_SPECULATOR_REGISTRY) and drafting.method == "mtp" and not why_not_gated(vllm_config):
        drafting.custom_method = _GATED_HEAD_METHOD
