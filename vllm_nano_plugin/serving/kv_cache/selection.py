"""Gives our back end to each decoder layer whose cache is int8. Other layers get vLLM's choice."""

from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform

from . import INT8_CACHE


def choosing_int8_backends(choose: Callable[..., Any]) -> Callable[..., Any]:
    def choose_backend(head_size: int, dtype: Any, kv_cache_dtype: str | None, **layer: Any) -> Any:
        if kv_cache_dtype != INT8_CACHE or layer.get("attn_type") not in (None, "decoder"):
            return choose(head_size, dtype, kv_cache_dtype, **layer)
        if current_platform.is_cpu():
            from .cpu import Int8CpuBackend

            choose(head_size, dtype, "auto", **layer)  # for its checks, and since 0.23 sets the cache's layout there
            return Int8CpuBackend
        from .cuda import BalancedTritonBackend

        chosen = choose(head_size, dtype, kv_cache_dtype, **layer)
        return BalancedTritonBackend if chosen in BalancedTritonBackend.__bases__ else chosen

    return choose_backend
