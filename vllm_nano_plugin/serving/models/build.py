"""What is done before and after vLLM builds a Nano model."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from ... import __version__
from ...checkpoint.format.policy import is_within
from ...checkpoint.format.schema import PACKED_BITS
from ...errors import CheckpointError, OptionError
from .. import compat
from ..backends import current_backend
from ..backends.base import CpuBackend
from ..cpu.norms import use_native_norms
from ..cpu.replay.replayer import Replayer
from ..cpu.replay.rule import why_no_replay
from ..fusion import describe_fusion, fuse_layers
from ..kv_cache.refusals import has_calibrated_cache, has_int8_cache, refusal
from ..layers.linear import NanoLinearMethod
from ..quantization.config import NanoConfig
from ..quantization.placement import Placement
from ..quantization.plan import Plan
from ..quantization.tables import convert_tables, find_own_lm_head
from ..weights.loader import WeightLoader

_WIDENED = (
    "packed rows are widened to int8 here, except that Marlin, Machete and Ascend's weight-only matmul keep "
    "those of four bits or fewer as int4, outside experts and the embedding"
)


def is_being_built(vllm_config: Any) -> bool:
    placement = vllm_config.quant_config.placement
    return placement is not None and placement.is_open and placement.has_builder


def begin_model(vllm_config: Any, model_config: Any, prefix: str) -> Placement:
    """Before vLLM builds the model, whose linears then get int8 methods."""
    placement = vllm_config.quant_config.placement = Placement.for_engine(vllm_config, model_config, prefix)
    placement.has_builder = True
    _check_settings(vllm_config, placement.plan, is_pooling=model_config.runner_type == "pooling")
    _prepare_configs(vllm_config, model_config, placement.plan)
    return placement


def finish_model(model: Any, vllm_config: Any, model_config: Any) -> None:
    """Before its weights come. It then has int8 tables and fused norms, and loads our checkpoints."""
    nano: NanoConfig = vllm_config.quant_config
    placement: Placement = vllm_config.quant_config.placement
    plan, is_pooling = placement.plan, model_config.runner_type == "pooling"
    with set_current_vllm_config(vllm_config):
        placement.match_by_path(model, nano)
    placement.is_open = False
    placement.drop_unused_matches(model)

    # A reranker's loader takes two rows of the head, or of the embedding that it is tied to, as floats.
    is_reranker = is_pooling and _reads_rows_of_head(model_config.hf_config)
    own_lm_head = find_own_lm_head(model, plan.served.architecture)
    if not is_pooling and get_pp_group().is_last_rank and own_lm_head is None and not plan.served.tied:
        raise CheckpointError(
            f"{plan.model_name} has a head of its own, but vLLM's {type(model).__name__} always uses the embedding. "
            "Try --model-impl transformers."
        )
    with set_current_vllm_config(vllm_config):
        convert_tables(model, placement, own_lm_head, keep_embedding_float=is_reranker and plan.served.tied)
        fuse_layers(model, vllm_config)
    if isinstance(placement.backend, CpuBackend):
        _shorten_cpu_steps(model, placement, vllm_config, model_config)
    reads_lm_head = own_lm_head is not None or (is_reranker and not plan.served.tied)
    model.load_weights = WeightLoader(model, placement, vllm_config, reads_lm_head)
    record_metadata_for_reloading(model)  # vLLM has recorded the float tables
    _log_choices(model, placement)


def _shorten_cpu_steps(model: Any, placement: Placement, vllm_config: Any, model_config: Any) -> None:
    is_compiled = vllm_config.compilation_config.mode  # the compiler fuses norms by itself
    keeps_exact_caches = is_within("full", placement.plan.served)  # until its first int8 MLP
    if not (is_compiled or keeps_exact_caches):  # our norms round otherwise than vLLM's
        use_native_norms(model, [match.layer.quant_method.kernel for match in placement.matches])
    if reason := why_no_replay(vllm_config, model_config):
        compat.logger.info("nano_int8: steps are not replayed, since %s", reason)
    else:
        model.forward = Replayer(model)


def _reads_rows_of_head(hf_config: Any) -> bool:
    return any(getattr(config, "classifier_from_token", None) for config in (hf_config, hf_config.get_text_config()))


def _check_settings(vllm_config: Any, plan: Plan, is_pooling: bool) -> None:
    if not is_pooling:
        plan.served.architecture.require_lm_head(plan.model_name, "generating text, unlike --runner pooling,")
    rounds_cache = has_int8_cache(vllm_config) or has_calibrated_cache(vllm_config)
    if rounds_cache and plan.served.modules and is_within("state_safe", plan.served):
        raise refusal("with the policy state_safe, which promises the float model's cache bit for bit")
    if plan.served.info.smoothed and vllm_config.lora_config:
        raise OptionError(
            f"{plan.model_name} is smoothed, so adapters trained on its source model would be silently wrong. "
            "Merge the adapter before quantizing, or quantize without --activations."
        )


def _prepare_configs(vllm_config: Any, model_config: Any, plan: Plan) -> None:
    if plan.served.architecture.lm_head:
        # Nano configs may call a tied head untied, and vLLM unties one that is stored a second time.
        for config in (model_config.hf_config, model_config.hf_text_config):
            config.tie_word_embeddings = plan.served.tied
    if vllm_config.parallel_config.enable_ep_weight_filter:
        # It would hide tensors that the checks need to see. Other ranks' experts are still not rounded or kept.
        vllm_config.parallel_config.enable_ep_weight_filter = False
        compat.logger.info("nano_int8: --enable-ep-weight-filter is ignored, so that every tensor is checked")
    # Everything that shapes the graph and that vLLM cannot see.
    kernels = current_backend().usable_kernels(model_config.dtype)
    factors = repr((__version__, plan.options, plan.served.modules, kernels))
    compat.add_to_compile_key(vllm_config, hashlib.sha256(factors.encode()).hexdigest())


def _log_choices(model: Any, placement: Placement) -> None:
    served, log = placement.plan.served, compat.logger.info
    log("nano_int8: %s", placement.why_scheme)
    methods: list[NanoLinearMethod] = [match.layer.quant_method for match in placement.matches]
    counts = Counter((method.kernel.name, method.kernel.config.mode, method.why) for method in methods)
    for (kernel, activations, why), count in counts.items():
        log("nano_int8: %d layers use kernel %s with %s activations (%s)", count, kernel, activations, why)
    mixtures = [layer.quant_method for layer in placement.expert_layers.values()]
    for description, count in Counter(method.description for method in mixtures).items():
        log("nano_int8: %d layers of experts use %s", count, description)
    for reason, count in Counter(placement.float_experts.values()).items():
        compat.logger.warning("nano_int8: %d layers of experts are served in float, since %s", count, reason)
    log("nano_int8: %s", describe_fusion(model))
    is_narrow = any(getattr(spec, "bits", None) in PACKED_BITS for spec in served.modules.values())
    kept_narrow = [method.kernel.keeps_narrow_rows for method in methods] + [m.keeps_narrow_rows for m in mixtures]
    if is_narrow and not all(kept_narrow):
        log("nano_int8: %s", _WIDENED)
    if carried := [name for name in served.architecture.carried if placement.holds(f"{name}.")]:
        log("nano_int8: these modules stay float, where the model has them: %s", _kinds(carried))
    matched = {module for match in placement.matches for module in match.modules}
    matched |= {module for name in placement.expert_layers for module in served.architecture.experts[name].modules()}
    if unmatched := served.without_draft_head().modules.keys() - matched:
        log("nano_int8: no int8 layer of this rank takes these, so any that it uses are float: %s", _kinds(unmatched))


def _kinds(modules: Iterable[str]) -> str:
    return ", ".join(sorted({re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in modules}))
