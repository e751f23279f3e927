"""What vLLM's speculative decoding needs before a Nano model can rely on it. Nothing here runs for other models."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from ..checkpoint.spelling import Spelling, Tensors
from ..checkpoint.stored import Entry
from ..checkpoint.stream import Assembler, canonical_tensors
from ..errors import CheckpointError, OptionError
from .compat import logger
from .loading import require_loaded
from .parameters import Parameters
from .placement import Placement

# The V1 proposers. vllm-ascend's overrides the method that is wrapped.
_PROPOSERS = (
    ("vllm.v1.spec_decode.llm_base_proposer", "SpecDecodeBaseProposer"),
    ("vllm_ascend.spec_decode.llm_base_proposer", "AscendSpecDecodeBaseProposer"),
)


class Drafter:
    """A draft model that always gets the target's head, and is told when a round of drafting begins."""

    model: Any
    lm_head: Any
    step = 0

    def join_target(self, vllm_config: Any) -> None:
        """Arrange to share its embedding and head. Call while being built: the proposer hands them over next."""
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise OptionError("A draft head shares the target's embedding, so it cannot run under pipeline parallel.")
        for module, name in _PROPOSERS:
            proposer = getattr(sys.modules.get(module), name, None)
            if proposer and not hasattr(proposer._maybe_share_embeddings, "adopts_drafters"):
                proposer._maybe_share_embeddings = _adopting(proposer._maybe_share_embeddings)


def _adopting(share_embeddings: Callable[..., None]) -> Callable[..., None]:
    @wraps(share_embeddings)
    def share(proposer: Any, target: Any) -> None:
        share_embeddings(proposer, target)
        drafter = proposer.model
        if not isinstance(drafter, Drafter):
            return
        drafter.lm_head = target.lm_head  # vllm-ascend 0.23 hands it only to DeepSeek's drafters
        # No proposer passes the step, and neither row counts nor a running count reveal it.
        for name in ("propose", "_run_merged_draft", "_runnable", "dummy_run"):
            if inspect.ismethod(entry := getattr(proposer, name, None)):
                setattr(proposer, name, _restarting(entry, drafter))

    share.adopts_drafters = True  # type: ignore[attr-defined]
    return share


def _restarting(entry: Callable[..., Any], drafter: Drafter) -> Callable[..., Any]:
    @wraps(entry)
    def begin_round(*args: Any, **kwargs: Any) -> Any:
        drafter.step = 0
        return entry(*args, **kwargs)

    return begin_round


def likeliest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's likeliest token, and its probability."""
    probabilities, tokens = logits.softmax(-1, dtype=torch.float32).max(-1)
    return tokens, probabilities


def offer_tables(target: Any, embedding: Any, head: Any) -> None:
    """Put a target's tables where proposers look for them. They are aliases, which no list of parameters shows."""
    language_model = target.get_language_model() if hasattr(target, "get_language_model") else target
    if not hasattr(language_model, "model"):
        vars(language_model)["model"] = SimpleNamespace()
    if not hasattr(language_model.model, "embed_tokens"):
        vars(language_model.model)["embed_tokens"] = embedding
    if not hasattr(language_model, "lm_head"):
        vars(language_model)["lm_head"] = head


def load_native_head(drafter: Any, placement: Placement) -> None:
    """For the MTP head inside a target's own files. It may read the target's tables too."""
    load, plan = drafter.load_weights, placement.plan
    architecture = plan.stored.architecture

    def entries(weights: Tensors, spelling: Spelling) -> Iterator[Entry]:
        assembler = Assembler(plan.stored, plan.model_name)
        for name, tensor in canonical_tensors(plan.stored, spelling, weights, plan.model_name):
            is_table = architecture.module_of(name) in {architecture.embedding, architecture.head} - {None}
            if (is_table or placement.holds(name)) and (entry := assembler.add(name, tensor)):
                yield entry

    def fault(name: str) -> CheckpointError | None:
        if "embed_tokens." in name or "head." in name:  # the proposer gives it the target's
            return None
        return CheckpointError(
            f"{plan.model_name}: its MTP head lacks {name}. transformers drops that head when it saves a model: "
            "quantize the original files, or serve without drafting."
        )

    def load_weights(weights: Tensors) -> set[str] | None:
        spelling = Spelling(architecture, plan.stored.expert_layouts)
        loaded = load(Parameters(placement).of(entries(weights, spelling), spelling))
        require_loaded(drafter, loaded, fault)
        return loaded

    drafter.load_weights = load_weights
    linears, mixtures = len(placement.claims), len(placement.expert_layers)
    logger.info("nano_int8: the MTP head has %d int8 linears and %d layers of int8 experts", linears, mixtures)
