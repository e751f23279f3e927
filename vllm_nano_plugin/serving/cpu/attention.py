"""vLLM's CPU attention shares a context among threads in a way that depends on the batch and on the drafts.

In 16 bits that turns near-ties, and greedy answers differ. Sharing pays most for long contexts, so it is kept there.
"""

from collections.abc import Callable
from typing import Any

LONGEST_WHOLE_CONTEXT = 2048


def keeping_short_contexts_whole(schedule: Callable[..., Any]) -> Callable[..., Any]:
    def schedule_whole(**step: Any) -> Any:
        is_long = int(step["seq_lens"].numpy().max(initial=0)) > LONGEST_WHOLE_CONTEXT
        return schedule(**step | {"enable_kv_split": step["enable_kv_split"] and is_long})

    return schedule_whole
