"""The sizes of the int8 KV cache, for those who plan one or allocate one. csrc/cache.h has the layout."""

INT8_CACHE = "int8_per_token_head"  # vLLM's name for a scale for each token and head
_STEP_BYTES = 8  # the steps of a key and a value


def int8_head_bytes(head_size: int) -> int:
    """For one token."""
    return 2 * head_size + _STEP_BYTES
