"""Runs a float model over calibration text with one decoder layer in memory at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint.architecture import GROUPS, Architecture, Group
from ..checkpoint.files import PathLike
from ..checkpoint.reader import Checkpoint
from ..corpus.records import Sample
from ..corpus.samples import read_samples
from ..corpus.tokens import load_tokenizer, model_windows
from ..errors import CheckpointError
from ..numerics.devices import best_device
from ..reference.loader import empty_model, set_parameter


def calibration_windows(source: Checkpoint, file: PathLike | None, max_tokens: int) -> list[torch.Tensor]:
    """The first `max_tokens` tokens of `file`, or of the built-in text."""
    samples: list[Sample] | Iterator[Sample]
    if file is None:
        lines = list(read_samples(Path(__file__).with_name("calibration.txt")))
        # The chat template's own tokens have activations unlike any text's.
        samples = [[{"role": "user", "content": "Go on."}, {"role": "assistant", "content": str(lines[0])}], *lines[1:]]
    else:
        samples = read_samples(file)
    return list(model_windows(source, load_tokenizer(source.folder), samples, max_tokens))


def least_memory(architecture: Architecture, tokens: int, with_covariance: bool) -> int:
    """What `observe` holds in float32: a layer, the states before and after it, and each input's covariance."""
    groups = [[architecture.matrices[architecture.layer_prefix(0) + name] for name in group] for group in GROUPS]
    weights = sum(matrix.rows * matrix.columns for group in groups for matrix in group)
    covariances = sum(group[0].columns ** 2 for group in groups) if with_covariance else 0
    return 4 * (weights + 2 * tokens * groups[0][0].columns + covariances)


class InputStatistics:
    """What a linear's input looked like, by column."""

    def __init__(self, columns: int, device: torch.device, with_covariance: bool) -> None:
        self.low, self.high, self.squares = torch.zeros(3, columns, device=device).unbind()
        self.covariance = torch.zeros(columns, columns, device=device) if with_covariance else None
        self.tokens = 0
        self._examples: list[torch.Tensor] = []

    def add(self, x: torch.Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        self.low, self.high = self.low.minimum(x.amin(0)), self.high.maximum(x.amax(0))
        self.squares = self.squares + x.square().sum(0)
        self.tokens += len(x)
        if self.covariance is not None:
            self.covariance.addmm_(x.T, x)
        if len(self._examples) < 32:
            self._examples.append(x[1::8].clone())  # not the first token, whose values dwarf the rest

    @property
    def peak(self) -> torch.Tensor:
        return self.high.maximum(-self.low)

    @property
    def mean_outer_product(self) -> torch.Tensor:
        assert self.covariance is not None
        return self.covariance / self.tokens

    @property
    def examples(self) -> torch.Tensor:
        return torch.cat(self._examples)

    def divide(self, factors: torch.Tensor) -> None:
        """Describe the input divided by `factors` from now on."""
        self.low, self.high, self.squares = self.low / factors, self.high / factors, self.squares / factors**2
        self._examples = [x / factors for x in self._examples]
        if self.covariance is not None:
            self.covariance /= factors[:, None] * factors


@dataclass
class ObservedLayer:
    prefix: str
    tensors: dict[str, torch.Tensor]  # float32, by their names within the layer
    inputs: dict[Group, InputStatistics]


class LayerRunner:
    def __init__(self, source: Checkpoint, rows: list[torch.Tensor]) -> None:
        self.source, self._prefix = source, source.manifest.architecture.layer_prefix
        self.device = best_device()
        self.decoder = empty_model(source, torch.float32).model
        self.decoder.rotary_emb.to(self.device)
        set_parameter(self.decoder, "norm.weight", source.tensors.read("model.norm.weight").to(self.device).float())
        table = f"{source.manifest.architecture.embedding}.weight"
        self.states = [source.tensors.read(table)[row].to(self.device, torch.float32)[None] for row in rows]

    def load(self, number: int) -> Any:
        layer = self.decoder.layers[number]
        for name, _ in list(layer.named_parameters()):
            tensor = self.source.tensors.read(self._prefix(number) + name)
            set_parameter(layer, name, tensor.to(self.device, torch.float32, copy=True))
        return layer

    def call(self, layer: nn.Module, state: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(state.shape[1], device=self.device)[None]
        # With no mask, attention is causal.
        return layer(state, attention_mask=None, position_embeddings=self.decoder.rotary_emb(state, positions))

    @torch.no_grad()
    def observe(self, number: int, with_covariance: bool) -> ObservedLayer:
        """Advance the states through layer `number`, and hand over its weights and what its linears saw."""
        layer, prefix = self.load(number), self._prefix(number)
        inputs, hooks = {}, []
        for group in GROUPS:
            linear = layer.get_submodule(group[0])
            seen = inputs[group] = InputStatistics(linear.weight.shape[1], self.device, with_covariance)
            hooks.append(linear.register_forward_pre_hook(lambda _, arguments, seen=seen: seen.add(arguments[0])))
        self.states = [self.call(layer, state) for state in self.states]
        for hook in hooks:
            hook.remove()
        if not all(state.isfinite().all() for state in self.states):
            raise CheckpointError(f"{prefix[:-1]}: its output is NaN or infinite. Check the source model.")
        tensors = {name: parameter.data for name, parameter in layer.named_parameters()}
        layer.to_empty(device="meta")
        return ObservedLayer(prefix, tensors, inputs)

    def observe_head(self) -> InputStatistics:
        """What the head reads, once the states have passed every layer."""
        seen = InputStatistics(self.states[0].shape[-1], self.device, with_covariance=True)
        for state in self.states:
            seen.add(self.decoder.norm(state))
        return seen
