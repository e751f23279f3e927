"""One pass of a gated MTP head, on either runner: the lookup may overrule its token, and the planner end its round."""

from typing import Any

import torch

from ...speculation.planner import Planner
from ..drafting import likeliest


class Enough(Exception):
    """Leaves vLLM's loop over the head's passes, whose length is fixed before the first.

    A pass that is skipped leaves a gap in the head's own cache. That can cost drafts, never an answer.
    """


def choose_tokens(planner: Planner, head: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    if hasattr(head, "likeliest_tokens"):
        tokens, probabilities = head.likeliest_tokens(hidden_states)
    else:
        tokens, probabilities = likeliest(head.compute_logits(hidden_states))
    chosen = planner.add_head_tokens(tokens.tolist(), probabilities.nan_to_num().tolist())
    if not planner.wants_head():
        raise Enough
    return tokens.new_tensor(chosen)
