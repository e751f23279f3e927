"""The int8 KV cache: our attention back ends, and the balance that keeps their keys accurate."""

INT8_CACHE = "int8_per_token_head"  # vLLM's name for a scale for each token and head
