"""Steps over a stream of tensors, shared by the commands and the server so that both agree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import cast

import torch

from ..errors import CheckpointError
from ..numerics.rows import quantize_rows
from .architecture import HEAD
from .ledger import Ledger
from .manifest import DAMAGED, Manifest
from .schema import EmbeddingSpec, Int8LinearSpec
from .stored import Entry, StoredModule


def assemble(manifest: Manifest, tensors: Iterable[tuple[str, torch.Tensor]], where: str) -> Iterator[Entry]:
    """Check tensors that come in any order, and gather those of each quantized module."""
    ledger = Ledger(manifest, where)
    waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        if not ledger.admit(name, tensor.dtype, tensor.shape):
            continue
        module, _, part = name.rpartition(".")
        if module not in ledger.specs:
            require_finite(manifest, name, tensor, where)
            yield name, tensor
            continue
        waiting[module][part] = tensor
        if not ledger.missing_parts(module):
            stored = StoredModule(ledger.specs[module], waiting.pop(module))
            if fault := stored.find_fault():
                raise ledger.fault(module, fault, DAMAGED)
            yield module, stored
    ledger.close()


def require_finite(manifest: Manifest, name: str, tensor: torch.Tensor, where: str) -> None:
    """Infinity is a fault in a weight, but may be meant in a mask or a bound."""
    if not tensor.is_floating_point() or not tensor.numel():
        return
    extremes = torch.stack(tensor.aminmax())  # NaN spreads to these, and they take no memory
    is_weight = not manifest.architecture.carrier_of(name) or name.endswith(("weight", "_proj"))
    if extremes.isnan().any() or (is_weight and extremes.isinf().any()):
        raise CheckpointError(
            f"{where}: {name} holds {'NaN' if extremes.isnan().any() else 'infinity'}, so the model cannot work. "
            "Use a copy from before the training or conversion that caused it."
        )


def settle_head(manifest: Manifest, entries: Iterable[Entry], needs_head: bool) -> Iterator[Entry]:
    """A tied model's head comes last, and only if it differs from the embedding or `needs_head` asks for a copy."""
    if not manifest.tied:
        yield from entries
        return
    embedding = head = None
    for name, value in entries:
        module = name.removesuffix(".weight")
        if module == HEAD:
            head = name, value
            continue
        if module == manifest.architecture.embedding:
            embedding = value
        yield name, value
    if head is not None and not _same(head[1], embedding):
        yield head
    elif needs_head and embedding is not None:
        yield f"{HEAD}.weight", embedding


def _same(first: torch.Tensor | StoredModule, second: torch.Tensor | StoredModule | None) -> bool:
    if isinstance(first, StoredModule):
        return isinstance(second, StoredModule) and first.rows().equals(second.rows())
    return isinstance(second, torch.Tensor) and torch.equal(first, second)


def quantize_entries(target: Manifest, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Round the float modules that `target` lists to int8, each as soon as it is whole."""
    wanted = target.untied().modules
    waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, value in entries:
        module, _, part = name.rpartition(".")
        if isinstance(value, StoredModule) or module not in wanted:
            yield name, value
            continue
        waiting[module][part] = value
        if len(waiting[module]) == 1 + wanted[module].has_bias:
            parts = waiting.pop(module)
            rows = quantize_rows(parts.pop("weight"))
            spec = cast(EmbeddingSpec | Int8LinearSpec, wanted[module])  # row groups never come from floats here
            yield module, StoredModule.from_rows(module, spec, rows, parts.get("bias"))
