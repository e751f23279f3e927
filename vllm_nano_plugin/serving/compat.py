"""Every difference between vLLM versions, and every use of a table that vLLM does not promise to keep."""

import inspect
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import vllm
from packaging.version import InvalidVersion, Version
from vllm.logger import init_logger

from ..errors import OptionError

# Under `vllm`, so that vLLM's log settings apply.
logger = init_logger("vllm.nano_int8")

OLDEST_TESTED, NEWEST_TESTED = (0, 23), (0, 35)
TESTED_RANGE = "{}.{} to {}.{}".format(*OLDEST_TESTED, *NEWEST_TESTED)

# The first functions to read a model's config.json: from the engine's arguments, and from `ModelConfig`.
CONFIG_READERS = (
    ("vllm.engine.arg_utils", "maybe_override_with_speculators"),
    ("vllm.config.model", "get_config"),
)
MODEL_BUILDER = "vllm.model_executor.model_loader.base_loader", "initialize_model"

ENGINE_CONFIG_CHECK = "vllm.config.vllm", "VllmConfig.try_verify_and_update_config"  # runs before the defaults are set
CPU_MODEL_LOADER = "vllm.v1.worker.cpu_model_runner", "CPUModelRunner.load_model"
SPECULATOR_REGISTRY = "vllm.v1.worker.gpu.spec_decode.speculator_config"  # from 0.35, in place of `custom_class`
# These build a model without the loader that we wrap, or fill it without calling its `load_weights`.
_UNSUPPORTED_LOADERS = ("tensorizer", "gguf", "ipc_cache", "sharded_state", "runai_streamer_sharded", "modelexpress")


def warn_if_untested() -> None:
    try:
        tested = OLDEST_TESTED <= Version(vllm.__version__).release[:2] <= NEWEST_TESTED
    except InvalidVersion:  # a source tree that was never built calls itself "dev"
        tested = False
    if not tested:
        logger.warning_once("nano_int8 is tested on vLLM %s, and this is %s.", TESTED_RANGE, vllm.__version__)


def on_model_config(architecture: str, callback: Callable[[Any], None]) -> None:
    """Call back with each `ModelConfig` of this architecture, just before its quantization is checked."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    existing: Any = MODELS_CONFIG_MAP.get(architecture, VerifyAndUpdateConfig)

    class Hook(existing):
        @staticmethod
        def verify_and_update_model_config(model_config: Any) -> None:
            existing.verify_and_update_model_config(model_config)
            callback(model_config)

    MODELS_CONFIG_MAP[architecture] = Hook


def require_supported_loader(vllm_config: Any) -> None:
    load_format = vllm_config.load_config.load_format
    if load_format in _UNSUPPORTED_LOADERS:
        raise OptionError(f"nano_int8 cannot be loaded with --load-format {load_format}. Leave that flag out.")
    if _reloads_in_place(vllm_config):
        raise OptionError(
            "nano_int8 repacks its weights, so vLLM cannot write updates straight into them. "
            "Set VLLM_RELOAD_MODE=layerwise."
        )


def _reloads_in_place(vllm_config: Any) -> bool:
    """0.35 does so by default once a weight transfer is configured."""
    from vllm.config import set_current_vllm_config

    module = "vllm.model_executor.model_loader.reload.direct"
    if not find_spec(module):
        return False
    with set_current_vllm_config(vllm_config):
        return import_module(module).direct_reload_enabled()


def wanted_engine_config(error: BaseException) -> bool:
    """Before 0.35, a transformers class that the Transformers back end has served can be built only in an engine."""
    return "vLLM config is not set" in str(error.__cause__)


def keep_earlier_instances_working(model: Any) -> None:
    """That back end also makes every instance of such a class ask whether it is compiled."""
    for module in model.modules():
        if "do_not_compile" in vars(module) and type(module).__module__.startswith("transformers."):
            type(module).do_not_compile = True


def is_reloading(model: Any) -> bool:
    """Whether vLLM has put some layer back into its loading form, and waits for its weights."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    return get_layerwise_info(model).can_load()


def abandon_reload(model: Any, model_config: Any) -> None:
    """Layers that got nothing have their tensors put back."""
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

    finalize_layerwise_reload(model, model_config)


def mixed_precision_config(shape: Sequence[int], dtype: Any, bits: int) -> Any:
    """For symmetric rows of this [N, K] shape. Only 0.23 has, and requires, `has_g_idx`."""
    from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearLayerConfig
    from vllm.scalar_type import scalar_types

    older = {"has_g_idx": False} if "has_g_idx" in MPLinearLayerConfig.__dataclass_fields__ else {}
    transposed = shape[1], shape[0]
    weight_type = scalar_types.uint8b128 if bits == 8 else scalar_types.uint4b8
    return MPLinearLayerConfig(transposed, transposed, weight_type, dtype, -1, False, **older)


def ascend_float_experts_method() -> Any:
    """vllm-ascend picks it only for models with no quantization config. It moved after 0.23."""
    module = "routed_experts" if find_spec("vllm_ascend.ops.fused_moe.routed_experts") else "fused_moe"
    return import_module(f"vllm_ascend.ops.fused_moe.{module}").AscendUnquantizedFusedMoEMethod


def cpu_router_for_methods() -> Callable[..., Any] | None:
    """Before 0.30, vLLM's router calls a GPU operator, so on a CPU each method picks the experts itself."""
    from vllm.platforms import current_platform

    package = "vllm.model_executor.layers.fused_moe"
    if not current_platform.is_cpu() or find_spec(f"{package}.router.cpu_router"):
        return None
    module = "cpu_fused_moe" if find_spec(f"{package}.cpu_fused_moe") else "experts.cpu_moe"
    select_experts = import_module(f"{package}.{module}").select_experts
    settings = list(inspect.signature(select_experts).parameters)[2:]  # the layer has them under the same names

    def select(layer: Any, x: Any, router_logits: Any) -> Any:
        return select_experts(x, router_logits, **{name: getattr(layer, name) for name in settings})

    return select


def has_speculator_registry() -> bool:
    import vllm.config  # noqa: F401  (it imports the registry, where there is one)

    return SPECULATOR_REGISTRY in sys.modules


def uses_v2_runner(vllm_config: Any) -> bool:
    """0.35 has no other, and so no switch."""
    return getattr(vllm_config, "use_v2_model_runner", True)


def draft_limit(runner: Any, scheduler_output: Any) -> int:
    """The scheduler may lower it for a step, except in 0.23."""
    return getattr(scheduler_output, "num_spec_tokens_to_schedule", runner.num_spec_tokens)


def has_contextless_latent_attention(vllm_config: Any) -> bool:
    """The one for CPUs without AMX takes several tokens for a whole prompt, and ignores the text before."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    return any(type(getattr(layer, "impl", None)).__name__ == "CPUMLAImpl" for layer in layers)


def cpu_delta_net_with_drafts() -> Any:
    """The module that runs gated delta nets on a CPU, if it verifies drafts. That of 0.23 does not."""
    from vllm.platforms import current_platform

    name = "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention"
    if not current_platform.is_cpu() or not find_spec(name):
        return None
    module = import_module(name)
    return module if hasattr(module, "_spec_forward") else None


def start_single_rank() -> None:
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    if not distributed.model_parallel_is_initialized():
        with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend="gloo")
            distributed.ensure_model_parallel_initialized(1, 1, backend="gloo")


def splits_residual(vllm_config: Any) -> bool:
    """Whether the compiler's sequence-parallel pass is on. 0.32 has no such pass."""
    return bool(getattr(vllm_config.compilation_config.pass_config, "enable_sp", False))


def add_to_compile_key(vllm_config: Any, digest: str) -> None:
    """Keep a graph that was compiled for other options, kernels or modules from being reused."""
    hf_config = vllm_config.model_config.hf_config
    hf_config.nano_digest = None
    compile_key = getattr(vllm_config, "compile_factors", None) or vllm_config.compute_hash  # renamed in 0.35
    before = compile_key()
    hf_config.nano_digest = hf_config.get_text_config().nano_digest = digest  # a wrapper's decoder sees only the second
    # 0.23 hashes only the declared fields of a model's config. Later releases get nothing in
    # `additional_config`, where vllm-ascend refuses keys that it does not know.
    if compile_key() == before:
        vllm_config.additional_config = {**vllm_config.additional_config, "nano_digest": digest}
