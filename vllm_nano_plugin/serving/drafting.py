"""What a draft head needs of a Nano engine: its target's tables, and int8 rows from its target's files."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ..checkpoint.spelling import Spelling, Tensors
from ..checkpoint.stored import Entry
from ..checkpoint.stream import Assembler, canonical_tensors
from ..errors import CheckpointError
from .compat import logger
from .loading import Source, require_loaded
from .parameters import Parameters
from .placement import Placement
from .plan import open_target
from .tables import find_table

_OWN_TABLES = (".embed_tokens", ".shared_head.head")  # the copies that some MTP heads are stored with


def likeliest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's likeliest token, and its probability."""
    probabilities, tokens = logits.softmax(-1, dtype=torch.float32).max(-1)
    return tokens, probabilities


def offer_tables(target: Any, vllm_config: Any) -> None:
    """Put a target's tables where proposers look for them. They are aliases, which no list of parameters shows."""
    architecture = open_target(vllm_config).manifest.architecture
    embedding = find_table(target, architecture.matrices[architecture.embedding], architecture.embedding)
    head_name = architecture.require_head(vllm_config.model_config.model, "drafting")
    own_head = find_table(target, architecture.matrices[head_name], head_name)
    language_model = _language_model_of(target)
    if not hasattr(language_model, "model"):
        vars(language_model)["model"] = SimpleNamespace()
    if not hasattr(language_model.model, "embed_tokens"):
        vars(language_model.model)["embed_tokens"] = embedding
    if not hasattr(language_model, "lm_head"):
        vars(language_model)["lm_head"] = embedding if own_head is None else own_head


def output_head_of(target: Any) -> Any:
    """After `offer_tables`."""
    return _language_model_of(target).lm_head


def _language_model_of(target: Any) -> Any:
    return target.get_language_model() if hasattr(target, "get_language_model") else target


class NativeHeadLoader:
    """Takes the place of `load_weights` for the MTP head inside a target's own files."""

    def __init__(self, head: Any, placement: Placement) -> None:
        self.source = Source(placement.plan.stored, placement.plan.model_name)
        self._head, self._load, self._placement = head, head.load_weights, placement
        self._is_loaded = False
        linears, mixtures = len(placement.claims), len(placement.expert_layers)
        logger.info("nano_int8: the MTP head has %d int8 linears and %d layers of int8 experts", linears, mixtures)

    def __call__(self, weights: Tensors) -> set[str] | None:
        spelling = Spelling(self.source.manifest.architecture, self.source.manifest.expert_layouts)
        loaded = self._load(Parameters(self._placement, {}).of(self._entries(weights, spelling), spelling))
        if not self._is_loaded:
            require_loaded(self._head, loaded, self._fault)
        self._is_loaded = True
        return loaded

    def _entries(self, weights: Tensors, spelling: Spelling) -> Iterator[Entry]:
        manifest, where = self.source
        architecture, assembler = manifest.architecture, Assembler(manifest, where)
        targets_tables = {architecture.embedding, architecture.head} - {None}
        for name, tensor in canonical_tensors(manifest, spelling, weights, where):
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
