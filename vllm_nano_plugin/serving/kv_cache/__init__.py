"""The int8 KV cache: our attention back ends, and the balance that keeps their keys accurate."""
