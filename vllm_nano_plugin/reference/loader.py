"""Opens a checkpoint as a transformers model, without running any code that came with it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from ..checkpoint.architecture import HEAD
from ..checkpoint.files import PathLike
from ..checkpoint.manifest import float_config
from ..checkpoint.reader import Checkpoint
from ..checkpoint.stored import StoredModule
from .modules import NanoEmbedding, NanoTiedLMHead, build_module


def load_model(
    model: PathLike, *, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
) -> PreTrainedModel:
    """A Nano checkpoint, or a float one, as a causal language model in evaluation mode."""
    checkpoint = Checkpoint(model)
    network = empty_model(checkpoint.config, dtype)
    for name, value in checkpoint.entries():
        if isinstance(value, StoredModule):
            network.set_submodule(name, build_module(value, dtype))
        else:
            set_parameter(network, name, value.to(dtype))
    if checkpoint.manifest.tied:
        embedding = network.get_input_embeddings()
        if isinstance(embedding, NanoEmbedding):
            network.set_submodule(HEAD, NanoTiedLMHead(embedding))
        else:
            network.get_submodule(HEAD).weight = embedding.weight
    if (checkpoint.folder / "generation_config.json").is_file():
        network.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return network.to(device)


def empty_model(config: Mapping[str, Any], dtype: torch.dtype) -> PreTrainedModel:
    """The architecture with its parameters on the meta device, where they take no memory."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**float_config(config, False)), dtype=dtype)
    rotary = network.model.rotary_emb  # its tables are computed, not stored
    network.model.rotary_emb = type(rotary)(rotary.config)
    return network.eval()


def set_parameter(network: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(network.get_submodule(owner), attribute, nn.Parameter(value, requires_grad=False))
