"""vLLM's CPU attention shares a context among threads in a way that depends on the batch and on the drafts.

In 16 bits that turns near-ties, and greedy answers differ. Sharing pays most for long contexts, so it is kept there.
"""

from typing import Any

from vllm import _custom_ops as ops

LONGEST_WHOLE_CONTEXT = 2048


def keep_short_contexts_whole(runner: Any) -> None:
    build, schedule = runner._build_attention_metadata, ops.cpu_attn_get_scheduler_metadata

    def schedule_whole(**step: Any) -> Any:
        is_long = int(step["seq_lens"].numpy().max(initial=0)) > LONGEST_WHOLE_CONTEXT
        return schedule(**step | {"enable_kv_split": step["enable_kv_split"] and is_long})

    def build_metadata(*args: Any, **kwargs: Any) -> Any:
        ops.cpu_attn_get_scheduler_metadata = schedule_whole
        try:
            return build(*args, **kwargs)
        finally:
            ops.cpu_attn_get_scheduler_metadata = schedule  # for other models in this process

    runner._build_attention_metadata = build_metadata
