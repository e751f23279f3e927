"""Loads the MTP head that is in a target's own files."""

from collections.abc import Iterator
from typing import Any

from ...checkpoint.format.name_map import NameMap, Tensors
from ...checkpoint.format.stored import Entry
from ...checkpoint.format.stream import Assembler, canonical_tensors
from ...errors import CheckpointError
from ..compat import logger
from ..quantization.placement import Placement
from .loader import WeightSource, require_loaded
from .parameters import Parameters

_OWN_TABLES = (".embed_tokens", ".shared_head.head")  # the copies that some MTP heads are stored with


class NativeHeadLoader:
    """Takes the place of `load_weights` for the MTP head inside a target's own files."""

    def __init__(self, draft_head: Any, placement: Placement) -> None:
        self.source = WeightSource(placement.plan.stored, placement.plan.model_name)
        self._draft_head, self._load, self._placement = draft_head, draft_head.load_weights, placement
        self._is_loaded = False
        linears, mixtures = len(placement.matches), len(placement.expert_layers)
        logger.info("nano_int8: the MTP head has %d int8 linears and %d layers of int8 experts", linears, mixtures)

    def __call__(self, weights: Tensors) -> set[str] | None:
        name_map = NameMap(self.source.manifest.architecture, self.source.manifest.expert_layouts)
        loaded = self._load(Parameters(self._placement, {}).of(self._entries(weights, name_map), name_map))
        if not self._is_loaded:
            require_loaded(self._draft_head, loaded, self._fault)
        self._is_loaded = True
        return loaded

    def _entries(self, weights: Tensors, name_map: NameMap) -> Iterator[Entry]:
        manifest, where = self.source
        architecture, assembler = manifest.architecture, Assembler(manifest, where)
        targets_tables = {architecture.embedding, architecture.lm_head} - {None}
        for name, tensor in canonical_tensors(manifest, name_map, weights, where):
            is_table = architecture.module_of(name) in targets_tables or name.rpartition(".")[0].endswith(_OWN_TABLES)
            # By a reload the head has been given the target's own tables, which the target reloads.
            is_wanted = not self._is_loaded if is_table else self._placement.holds(name)
            if is_wanted and (entry := assembler.add(name, tensor)):
                yield entry

    def _fault(self, name: str) -> CheckpointError | None:
        if "embed_tokens." in name or "head." in name:  # the proposer gives it the target's
            return None
        return CheckpointError(
            f"{self.source.where}: its MTP head lacks {name}. transformers drops that head when it saves a model: "
            "quantize the original files, or serve without drafting."
        )
