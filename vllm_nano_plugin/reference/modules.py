"""Nano modules in plain torch. Their buffers are the checkpoint's tensors, and they compute in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..checkpoint.schema import EmbeddingSpec, TrueQuantSpec
from ..checkpoint.stored import StoredModule
from ..numerics.rows import Rows, multiply_rows


class _NanoModule(nn.Module):
    def __init__(self, stored: StoredModule) -> None:
        super().__init__()
        self.spec = stored.spec
        for part, tensor in stored.tensors.items():
            self.register_buffer(part, tensor)

    @property
    def stored(self) -> StoredModule:
        return StoredModule(self.spec, dict(self.named_buffers(recurse=False)))

    def rows(self) -> Rows:
        return self.stored.rows()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # `model.to(torch.bfloat16)` must move the float16 scales, not round them.
        return super()._apply(lambda tensor: tensor.to(fn(tensor[:0]).device), recurse)

    def extra_repr(self) -> str:
        return "{} x {}".format(*self.spec.shape)


class _NanoLinear(_NanoModule):
    def __init__(self, stored: StoredModule) -> None:
        super().__init__(stored)
        self.out_features, self.in_features = stored.spec.shape

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return multiply_rows(x, *self.rows(), self.stored.bias).to(x.dtype)


class NanoInt8Linear(_NanoLinear):
    """A linear layer of int8 rows, with one scale a row."""


class NanoTrueQuantLinear(_NanoLinear):
    """A linear layer whose rows are split into a protected and a degraded group."""


class NanoEmbedding(_NanoModule):
    """An int8 embedding table whose rows come out in `dtype`."""

    def __init__(self, stored: StoredModule, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(stored)
        self.num_embeddings, self.embedding_dim = stored.spec.shape
        self.dtype = dtype

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        q, scale = self.rows()
        return (q[input_ids].float() * scale[input_ids].float()[..., None]).to(self.dtype)


class NanoTiedLMHead(nn.Module):
    """An output head that multiplies by the table of a `NanoEmbedding`, with no copy of its own."""

    def __init__(self, embedding: NanoEmbedding) -> None:
        super().__init__()
        self.rows = embedding.rows  # not a submodule, so that the table is saved and counted once

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return multiply_rows(x, *self.rows()).to(x.dtype)


def build_module(stored: StoredModule, dtype: torch.dtype) -> nn.Module:
    if isinstance(stored.spec, EmbeddingSpec):
        return NanoEmbedding(stored, dtype)
    return NanoTrueQuantLinear(stored) if isinstance(stored.spec, TrueQuantSpec) else NanoInt8Linear(stored)


def widen(model: Any) -> Any:
    """Give every Nano linear a float weight, which is much faster to multiply by."""
    dtype = model.model.norm.weight.dtype
    for name, module in list(model.named_modules()):
        if isinstance(module, _NanoLinear | NanoTiedLMHead):
            rows, bias = module.rows(), getattr(module, "bias", None)
            linear = nn.Linear(rows.q.shape[1], len(rows.q), bias=False, device="meta")
            linear.weight = nn.Parameter(rows.dequantize().to(dtype), requires_grad=False)
            linear.register_parameter(
                "bias", None if bias is None else nn.Parameter(bias.to(dtype), requires_grad=False)
            )
            model.set_submodule(name, linear)
    return model
