"""What `evaluate` needs of a model, and a transformers model that gives it."""

from contextlib import ExitStack
from typing import Any, Protocol

import torch

from ..checkpoint.model.inventory import decoder_layers
from ..checkpoint.read.reader import Checkpoint
from ..reference.loader import build_model
from .metrics import greedy_token_trace


class Scorer(Protocol):
    network: Any
    description: str

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        """[tokens, vocabulary] for one row of ids."""

    def greedy(self, ids: torch.Tensor, steps: int) -> torch.Tensor: ...

    def close(self) -> None: ...


class TransformersScorer:
    description = "transformers, float32 activations"

    def __init__(self, model: Checkpoint, device: str | torch.device = "cpu") -> None:
        self.network, self._device = build_model(model, device=device), device

    @torch.no_grad()
    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        return self.network(input_ids=ids[None].to(self._device), use_cache=False).logits[0]

    def greedy(self, ids: torch.Tensor, steps: int) -> torch.Tensor:
        return greedy_token_trace(self.network, ids.to(self._device), steps)

    def close(self) -> None:
        pass


def _language_model(network: Any) -> Any:
    """A multimodal model's decoder, as transformers or vLLM offers it."""
    finders = (getattr(network, name, None) for name in ("get_decoder", "get_language_model"))
    return next((find() for find in finders if find), network)


def layer_outputs(scorer: Scorer, ids: torch.Tensor) -> list[torch.Tensor]:
    """The residual stream after each decoder layer."""
    states = []

    def keep(module: Any, inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)  # vLLM leaves the last addition to the next norm
        parts = [part for part in outputs if isinstance(part, torch.Tensor) and part.shape == outputs[0].shape]
        states.append(torch.stack(parts).float().sum(0).flatten(0, -2)[: len(ids)].cpu())

    with ExitStack() as hooks:
        for layer in decoder_layers(_language_model(scorer.network)):
            hooks.enter_context(layer.register_forward_hook(keep))
        scorer.logits(ids)
    return states
