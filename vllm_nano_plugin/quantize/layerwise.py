"""Runs a float model over calibration text with one decoder layer in memory at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..checkpoint.architecture import GROUPS, Group
from ..checkpoint.reader import Checkpoint
from ..errors import CheckpointError
from ..numerics.devices import best_device
from ..reference.loader import empty_model, set_parameter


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

    def take_hessian(self) -> torch.Tensor:
        """The mean outer product. It is large, so it is handed over and not kept."""
        covariance, self.covariance = self.covariance, None
        assert covariance is not None
        return covariance.div_(self.tokens)

    @property
    def examples(self) -> torch.Tensor:
        return torch.cat(self._examples)

    def divide(self, factors: torch.Tensor) -> None:
        """Describe the input divided by `factors` from now on."""
        self.low, self.high, self.squares = self.low / factors, self.high / factors, self.squares / factors**2
        self._examples = [x / factors for x in self._examples]
        if self.covariance is not None:
            self.covariance.div_(factors[:, None]).div_(factors)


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
        for state in self.states:
            state.copy_(self.call(layer, state))
        for hook in hooks:
            hook.remove()
        squares = [seen.squares for seen in inputs.values()]
        if not all(values.isfinite().all() for values in [*self.states, *squares]):
            raise CheckpointError(f"{prefix[:-1]}: its activations overflow float32. Check the source model.")
        tensors = {name: parameter.data for name, parameter in layer.named_parameters()}
        layer.to_empty(device="meta")
        return ObservedLayer(prefix, tensors, inputs)

    def observe_head(self) -> InputStatistics:
        """What the head reads, once the states have passed every layer."""
        seen = InputStatistics(self.states[0].shape[-1], self.device, with_covariance=True)
        for state in self.states:
            seen.add(self.decoder.norm(state))
        return seen
