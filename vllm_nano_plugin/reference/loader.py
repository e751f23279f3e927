"""Opens a checkpoint as a transformers model, without running any code that came with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from ..checkpoint.architecture import HEAD
from ..checkpoint.files import PathLike
from ..checkpoint.manifest import float_config
from ..checkpoint.reader import Checkpoint
from ..checkpoint.stored import StoredModule
from ..errors import CheckpointError
from .modules import NanoEmbedding, NanoTiedLMHead, build_module


def load_model(
    model: PathLike,
    *,
    revision: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
) -> PreTrainedModel:
    """A Nano checkpoint, or a float one, as a causal language model in evaluation mode."""
    return build_model(Checkpoint(model, revision), dtype, device)


def build_model(
    checkpoint: Checkpoint, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
) -> PreTrainedModel:
    manifest, entries = checkpoint.manifest, dict(checkpoint.entries())
    modules = {name: value for name, value in entries.items() if isinstance(value, StoredModule)}
    floats = {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}
    # transformers loads the float tensors, since it renames and fuses some. The rest take no memory meanwhile.
    for name in [*modules, HEAD] if manifest.tied else modules:
        matrix, zero = manifest.architecture.matrices[name], torch.zeros((), dtype=dtype)
        floats[f"{name}.weight"] = zero.expand(matrix.rows, matrix.columns)
        floats |= {f"{name}.bias": zero.expand(matrix.rows)} if matrix.has_bias else {}
    has_vision = "vision_config" in checkpoint.config
    classes = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if has_vision else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    with _no_progress_bar(), _blaming_config(checkpoint):
        config = _config(checkpoint)
        network = classes[type(config)].from_pretrained(None, config=config, state_dict=floats, dtype=dtype)

    for name, stored in modules.items():
        network.set_submodule(name, build_module(stored, dtype))
    if manifest.tied:
        embedding = network.get_input_embeddings()
        if isinstance(embedding, NanoEmbedding):
            network.set_submodule(HEAD, NanoTiedLMHead(embedding))
        else:
            network.get_submodule(HEAD).weight = embedding.weight
    if (checkpoint.folder / "generation_config.json").is_file():
        with _blaming_config(checkpoint):
            network.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    checkpoint.snapshot.require_unchanged()
    return network.requires_grad_(False).to(device)


def _config(checkpoint: Checkpoint) -> Any:
    """Under sdpa, whatever the file asks for: only that is causal without a mask, and runs on every device."""
    fields = {k: v for k, v in float_config(checkpoint.config, tied=False).items() if "attn_implementation" not in k}
    return AutoConfig.for_model(**fields, attn_implementation="sdpa")


@contextmanager
def _blaming_config(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises whatever an odd setting leads to
        raise CheckpointError(
            f"{checkpoint.folder}: transformers cannot use its config.json or generation_config.json ({error!r:.300}). "
            "Restore the model's own files."
        ) from error


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    was_on = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            transformers.logging.enable_progress_bar()


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """A dense architecture with its parameters on the meta device, where they take no memory."""
    with torch.device("meta"), _blaming_config(checkpoint):
        network = AutoModelForCausalLM.from_config(_config(checkpoint), dtype=dtype)
    rotary = network.model.rotary_emb  # its tables are computed, not stored
    network.model.rotary_emb = type(rotary)(rotary.config)
    return network.eval()


def set_parameter(network: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(network.get_submodule(owner), attribute, nn.Parameter(value, requires_grad=False))
