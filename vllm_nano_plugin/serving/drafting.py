"""What vLLM's speculative decoding needs before a Nano model can rely on it. Nothing here runs for other models."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import Any

from ..checkpoint.spelling import Spelling
from ..checkpoint.stored import StoredModule
from ..checkpoint.stream import Assembler
from ..errors import CheckpointError, OptionError
from .loading import Tensors, require_loaded
from .plan import Plan

# The V1 proposers. vllm-ascend's overrides the method that is wrapped.
_PROPOSERS = (
    ("vllm.v1.spec_decode.llm_base_proposer", "SpecDecodeBaseProposer"),
    ("vllm_ascend.spec_decode.llm_base_proposer", "AscendSpecDecodeBaseProposer"),
)


class Drafter:
    """A draft model that always gets the target's head, and is told when a round of drafting begins."""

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


def offer_tables(target: Any, embedding: Any, head: Any) -> None:
    """Put a target's tables where proposers look for them. They are aliases, which no list of parameters shows."""
    language_model = target.get_language_model() if hasattr(target, "get_language_model") else target
    if not hasattr(language_model, "model"):
        vars(language_model)["model"] = SimpleNamespace()
    if not hasattr(language_model.model, "embed_tokens"):
        vars(language_model.model)["embed_tokens"] = embedding
    if not hasattr(language_model, "lm_head"):
        vars(language_model)["lm_head"] = head


def load_native_head_from(drafter: Any, plan: Plan) -> None:
    """For the MTP head inside a target's own files, which is float. It may read the target's tables too."""
    load = drafter.load_weights

    def float_tensors(weights: Tensors) -> Tensors:
        architecture = plan.stored.architecture
        assembler, spelling = Assembler(plan.stored, plan.model_name), Spelling(architecture)
        for stored_name, tensor in weights:
            name = spelling.learn(stored_name)
            if architecture.module_of(name) not in assembler.ledger.specs:
                yield stored_name, tensor
            elif architecture.module_of(name) in (architecture.embedding, architecture.head):
                module, table = assembler.add(name, tensor) or (None, None)
                if module and isinstance(table, StoredModule):
                    yield f"{spelling.of_module(module)}.weight", table.rows().dequantize()

    def fault(name: str) -> CheckpointError | None:
        if "embed_tokens." in name or "head." in name:  # the proposer gives it the target's
            return None
        return CheckpointError(
            f"{plan.model_name}: its MTP head lacks {name}. transformers drops that head when it saves a model: "
            "quantize the original files, or serve without drafting."
        )

    def load_weights(weights: Tensors) -> set[str] | None:
        loaded = load(float_tensors(weights))
        require_loaded(drafter, loaded, fault)
        return loaded

    drafter.load_weights = load_weights
