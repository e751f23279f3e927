"""Stands between a model's files, or a trainer's updates, and vLLM's own `load_weights`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..checkpoint.manifest import Manifest
from ..checkpoint.schema import TrueQuantSpec
from ..checkpoint.spelling import Spelling
from ..checkpoint.stored import Entry, StoredModule
from ..checkpoint.stream import Assembler, assemble, without_tied_head
from ..errors import CheckpointError, OptionError
from ..numerics.rows import Rows, quantize_rows
from . import compat
from .methods import NanoLinearMethod, parameters_of
from .placement import Placement

Tensors = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class WholeModel:
    """Every tensor of a checkpoint, as opposed to a part of an update."""

    tensors: Tensors
    manifest: Manifest
    where: str

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.tensors)


class WeightLoader:
    """Takes the place of a model's `load_weights`. It accepts a module as int8 rows or in float."""

    def __init__(self, model: Any, placement: Placement, vllm_config: Any, reads_head: bool) -> None:
        """`reads_head` is whether this rank wants a head beside the embedding."""
        self.plan, self.vllm_config = placement.plan, vllm_config
        self.is_loaded = vllm_config.load_config.load_format == "dummy"  # random weights do not come through here
        self.source_name = self.plan.model_name  # where the running weights came from
        self.row_widths: dict[str, bytes] = {}  # of each module with narrow rows, which a reload must match
        self._model, self._load = model, model.load_weights
        self._claims, self._reads_head = placement.claims, reads_head
        self._int8 = {module for claim in placement.claims for module in claim.modules}
        self._tables = {
            modules[0]: layer for layer, modules, _ in self._claims if isinstance(layer, VocabParallelEmbedding)
        }
        self._float_parts = {module for claim in placement.claims for module in claim.float_modules}

    @cached_property
    def _updates(self) -> "_Updates":
        """Made on first use, since most engines never get one."""
        return _Updates(self.plan.served, f"The update of {self.plan.model_name}")

    def __call__(self, weights: Tensors) -> set[str] | None:
        is_repacked = any(NanoLinearMethod.is_repacked(claim.layer) for claim in self._claims)
        if is_repacked and not compat.is_reloading(self._model):
            raise OptionError(
                "nano_int8 repacks its weights, so they cannot be written in place. "
                "Use the engine's reload_weights or its weight transfer."
            )
        if not self.is_loaded and not isinstance(weights, WholeModel):
            weights = WholeModel(weights, self.plan.stored, self.plan.model_name)
        if not isinstance(weights, WholeModel):
            return self._update(weights)
        spelling = Spelling(weights.manifest.architecture)
        tensors = ((spelling.learn(name), tensor) for name, tensor in weights)
        entries = without_tied_head(weights.manifest, assemble(weights.manifest, tensors, weights.where), weights.where)
        loaded = self._load(self._as_parameters(entries, spelling, weights.manifest.tied))
        if not self.is_loaded:
            require_loaded(self._model, loaded, lambda name: _no_tensor(weights.where, name))
        self.is_loaded = True
        return loaded

    def _update(self, weights: Tensors) -> set[str] | None:
        spelling = Spelling(self.plan.served.architecture)
        entries: Iterable[Entry] = self._updates.entries((spelling.learn(name), tensor) for name, tensor in weights)
        try:
            if not isinstance(weights, Iterator):  # it is all in memory, so a fault is found before any change
                entries = list(entries)
        except CheckpointError:
            compat.abandon_reload(self._model, self.vllm_config.model_config)
            raise
        return self._load(self._as_parameters(entries, spelling, self.plan.stored.tied))

    def _as_parameters(self, entries: Iterable[Entry], spelling: Spelling, is_tied: bool) -> Tensors:
        """Under the names that they came with, which vLLM's loader knows how to place."""
        architecture = self.plan.served.architecture
        for name, value in entries:
            module = name.removesuffix(".weight")
            if module not in architecture.matrices:
                yield spelling.of_tensor(name), value  # type: ignore[misc]
                continue
            if isinstance(value, StoredModule) and isinstance(value.spec, TrueQuantSpec) and not self.is_loaded:
                self.row_widths[module] = row_widths(value)
            targets = [] if module == architecture.head else [module]
            if self._reads_head and module == (architecture.embedding if is_tied else architecture.head):
                targets.append(architecture.head or "")
            for target in targets:
                for part, tensor in self._matrix_parameters(target, value).items():
                    if part == "weight_scale" and target in self._tables:  # some loaders rename only a `weight`
                        scale = self._tables[target].weight_scale
                        scale.weight_loader(scale, tensor)
                    else:
                        yield f"{spelling.of_module(target)}.{part}", tensor

    def _matrix_parameters(self, module: str, value: torch.Tensor | StoredModule) -> dict[str, torch.Tensor]:
        """Whole matrices are rounded before vLLM shards them, so the result is the offline checkpoint's."""
        transposed = self.plan.served.architecture.matrices[module].transposed

        def oriented(weight: torch.Tensor) -> torch.Tensor:
            return weight.T if transposed else weight

        bias = {"bias": value.bias} if isinstance(value, StoredModule) and value.bias is not None else {}
        if module in self._int8:
            rows = value.rows() if isinstance(value, StoredModule) else quantize_rows(oriented(value))
            return parameters_of(Rows(oriented(rows.q), rows.scale)) | bias
        weight = oriented(value.rows().dequantize()) if isinstance(value, StoredModule) else value
        return {"float_weight" if module in self._float_parts else "weight": weight} | bias


class _Updates:
    """Checks tensors that come a few at a time, and any number of times. A module may be split between two calls."""

    def __init__(self, served: Manifest, where: str) -> None:
        self._served, self._where = served, where
        without_bias = {name: spec.model_copy(update={"has_bias": False}) for name, spec in served.modules.items()}
        self._rows = Assembler(replace(served, modules=without_bias), where)
        self._floats = Assembler(Manifest(served.architecture), where)

    def entries(self, tensors: Tensors) -> Iterator[Entry]:
        architecture = self._served.architecture
        for name, tensor in tensors:
            module = architecture.module_of(name)
            if self._served.tied and module == architecture.head:
                continue
            is_float = module is None or name.endswith((".weight", ".bias"))
            if module in self._served.modules and name.endswith(".weight"):
                require_plain_rows(self._served, self._where)
            assembler = self._floats if is_float else self._rows
            assembler.ledger.forget(name)
            if entry := assembler.add(name, tensor):
                for part in entry[1].tensors if isinstance(entry[1], StoredModule) else ():
                    assembler.ledger.forget(f"{module}.{part}")
                yield entry


def require_plain_rows(served: Manifest, where: str, is_smoothed: bool = False) -> None:
    """Float weights can be rounded into a running model only if that needs no calibration."""
    has_narrow_rows = any(isinstance(spec, TrueQuantSpec) for spec in served.modules.values())
    if has_narrow_rows or served.has_static_scales or served.info.smoothed != is_smoothed:
        raise CheckpointError(
            f"{where} has float weights, but the running model is smoothed or fitted to a size. "
            "Quantize them in the same way first, or restart the engine."
        )


def row_widths(stored: StoredModule) -> bytes:
    """The fewest bits that hold each row, from which the size of the repacked layer follows."""
    least, most = stored.rows().q.aminmax(dim=1)
    reach = torch.maximum(most.int() - 1, -least.int())
    return bytes(torch.bucketize(reach, torch.tensor([1, 7, 31], device=reach.device)).tolist())


def require_loaded(model: Any, loaded: set[str] | None, fault: Callable[[str], Exception | None]) -> None:
    """vLLM looks for parameters that got no tensor only in float models."""
    if loaded is None:  # this class does not say
        return
    # A parameter may have several names, and has its tensor if any of them got one.
    filled = {parameter for name, parameter in model.named_parameters(remove_duplicate=False) if name in loaded}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        method = getattr(owner, "quant_method", None)
        # An int8 linear knows from its scales whether its rows came.
        is_float_linear = isinstance(owner, LinearBase) and not isinstance(method, NanoLinearMethod)
        is_matrix = name.endswith(".weight") and (is_float_linear or isinstance(owner, VocabParallelEmbedding))
        is_checked = method is None or is_matrix
        if is_checked and parameter.numel() and parameter not in filled and (error := fault(name)):
            raise error


def _no_tensor(where: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"{where}: no tensor was found for {name}, which vLLM's model has. Check that the checkpoint suits the task: "
        "a classifier needs a score layer, and images need the vision tower."
    )
