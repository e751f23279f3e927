"""Checks a folder before `reload_weights` touches the running model, since vLLM cannot undo a reload."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader import DefaultModelLoader, ShardedStateLoader, TensorizerLoader

from ..checkpoint import files
from ..checkpoint.manifest import Manifest, float_config
from ..checkpoint.model_class import model_class_and_config
from ..checkpoint.reader import Checkpoint
from ..checkpoint.stored import StoredModule
from ..errors import CheckpointError, NanoError, OptionError
from .loading import WeightLoader, WholeModel, require_plain_rows, row_widths
from .plan import Plan, weights_folder

# Settings that do not change what the layers compute, or that are compared in another way.
_HARMLESS = ("transformers_version", "dtype", "use_cache", "architectures", "tie_word_embeddings", "initializer_range")
_HARMLESS_ENDINGS = ("_token_id", "dropout", "_name_or_path")


def guard_loaders() -> None:
    """Called when a Nano model is built. The wrappers pass any other model through."""
    if hasattr(DefaultModelLoader.get_all_weights, "checks_nano_folders"):
        return
    DefaultModelLoader.get_all_weights = _checking_the_folder(DefaultModelLoader.get_all_weights)
    for saver in (ShardedStateLoader, TensorizerLoader):
        saver.save_model = staticmethod(_refusing_nano_models(saver.save_model))


def _loader_of(model: Any) -> WeightLoader | None:
    loader = getattr(model, "load_weights", None)
    return loader if isinstance(loader, WeightLoader) else None


def _refusing_nano_models(save_model: Callable[..., None]) -> Callable[..., None]:
    @wraps(save_model)
    def save(model: Any, *args: Any, **kwargs: Any) -> None:
        if _loader_of(model):
            raise OptionError(
                "A nano_int8 model's state is packed for this device, and could not be loaded again. "
                "Write a checkpoint with `vllm-nano quantize`; any number of ranks can load it."
            )
        save_model(model, *args, **kwargs)

    return save


def _checking_the_folder(get_all_weights: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM calls this just before it begins a reload."""

    @wraps(get_all_weights)
    def get_checked_weights(self: Any, model_config: Any, model: Any) -> Any:
        loader = _loader_of(model)
        if loader is None or not loader.is_loaded:
            return get_all_weights(self, model_config, model)
        try:
            folder = weights_folder(model_config.model, model_config.revision, self.load_config.download_dir)
            with set_current_vllm_config(loader.vllm_config):
                manifest = _fitting_manifest(loader, folder)
        except NanoError:
            model_config.model = loader.source_name  # vLLM has already noted the new path
            raise
        loader.source_name = model_config.model
        return WholeModel(get_all_weights(self, model_config, model), manifest, model_config.model)

    get_checked_weights.checks_nano_folders = True  # type: ignore[attr-defined]
    return get_checked_weights


def _fitting_manifest(loader: WeightLoader, folder: Path) -> Manifest:
    new, plan = Checkpoint(folder), loader.plan
    if difference := _difference(plan, new):
        raise _misfit(folder, difference)
    if not new.manifest.modules:
        require_plain_rows(plan.served, str(folder), is_smoothed=new.manifest.info.smoothed)
    for name, value in new.entries():  # which checks every value
        old_widths = loader.row_widths.get(name)
        if old_widths and isinstance(value, StoredModule) and not _take_the_same_room(old_widths, row_widths(value)):
            raise _misfit(folder, f"the bits of the rows of {name}")
    return new.manifest


def _misfit(folder: Path, difference: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} cannot replace the running model, which is unchanged: they differ in {difference}. "
        "Restart the engine with it."
    )


def _take_the_same_room(old_widths: bytes, new_widths: bytes) -> bool:
    is_sharded = get_tensor_model_parallel_world_size() > 1  # then it matters which rank has which row
    return old_widths == new_widths if is_sharded else sorted(old_widths) == sorted(new_widths)


def _difference(plan: Plan, new: Checkpoint) -> str | None:
    served, manifest = plan.served.without_draft_head(), new.manifest.without_draft_head()  # vLLM reloads no drafter
    if plan.checkpoint:
        old_settings, new_settings = _settings(plan.checkpoint), _settings(new)
        if changed := [key for key in old_settings if old_settings[key] != new_settings.get(key, old_settings[key])]:
            return f"{changed[0]} in {files.CONFIG}"
    if manifest.architecture != served.architecture:
        return "their tensors' names or shapes"
    if served.tied and not manifest.tied:
        return "whether the head is tied to the embedding"
    if manifest.info.smoothed != served.info.smoothed:
        return "whether they are smoothed"
    if not manifest.modules:
        return None
    old_specs, new_specs = served.untied().modules, manifest.untied().modules
    for name in served.architecture.matrices:
        ours, theirs = old_specs.get(name), new_specs.get(name)
        if (ours and (ours.kind, ours.static, ours.rotation)) != (
            theirs and (theirs.kind, theirs.static, theirs.rotation)
        ):
            return f"how {name} is quantized"
    return None


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """With transformers' defaults filled in, so that the same model saved again has the same settings."""
    _, config = model_class_and_config(float_config(checkpoint.config), str(checkpoint.folder / files.CONFIG))
    settings = config.get_text_config().to_dict()
    return {
        key: value for key, value in settings.items() if key not in _HARMLESS and not key.endswith(_HARMLESS_ENDINGS)
    }
