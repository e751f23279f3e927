"""A model whose matrices stay in their files and are read as they are used, so that any size fits in memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..checkpoint.reader import Checkpoint
from ..numerics.activations import quantize_static
from ..numerics.rows import Rows, row_blocks
from .loader import empty_model, set_parameter


class _StreamedMatrix(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self._name = checkpoint.stored_name(f"{name}.weight").removesuffix(".weight")
        self._matrix = checkpoint.manifest.architecture.matrices[name]
        self._spec = checkpoint.manifest.modules.get(self._name)

    def _rows(self) -> Rows:
        if self._spec:
            return self._checkpoint.entry(self._name).rows()
        weight = self._checkpoint.tensors.read(f"{self._name}.weight")
        return Rows(weight, torch.ones(len(weight)))


class StreamedEmbedding(_StreamedMatrix):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        values, scale = self._rows()
        return (values[ids.cpu()].float() * scale[ids.cpu(), None]).to(ids.device)


class StreamedLinear(_StreamedMatrix):
    """Rounds its input if the checkpoint stores a rule for that, as the server would."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if rule := self._spec and self._spec.static:
            x = (quantize_static(x, rule).float() - rule.offset) * rule.scale
        out = x.new_empty((*x.shape[:-1], self._matrix.rows))
        for block, weight in self._blocks():
            out[..., block] = x @ weight.to(x.device).T
        if self._matrix.has_bias:
            out += self._checkpoint.tensors.read(f"{self._name}.bias").to(x.device)
        return out

    def _blocks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        values, scale = self._rows()
        for block in row_blocks(*values.shape):
            yield block, Rows(values[block], scale[block]).dequantize()


def streamed_model(checkpoint: Checkpoint, device: torch.device) -> Any:
    """In float32."""
    network, architecture = empty_model(checkpoint, torch.float32), checkpoint.manifest.architecture
    for name, matrix in architecture.matrices.items():
        streamed = StreamedEmbedding if matrix.role == "embedding" else StreamedLinear
        network.set_submodule(name, streamed(checkpoint, name))
    for name in architecture.other_tensors:
        set_parameter(network, name, checkpoint.tensors.read(name).to(torch.float32, copy=True))
    return network.to(device)
