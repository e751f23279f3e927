"""What an int8 KV cache cannot be combined with. This file is imported as an engine is configured."""

from typing import Any

from ...errors import OptionError
from . import INT8_CACHE


def has_int8_cache(vllm_config: Any) -> bool:
    cache = vllm_config.cache_config
    return INT8_CACHE in (cache.cache_dtype, getattr(cache, "sliding_window_cache_dtype", None))


def refusal(cause: str) -> OptionError:
    return OptionError(f"--kv-cache-dtype {INT8_CACHE} cannot be used {cause}. Leave the option out.")


def check_int8_cache(vllm_config: Any) -> None:
    from vllm.platforms import current_platform

    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    causes = {
        "on this device: it needs a CPU or CUDA": not (current_platform.is_cpu() or current_platform.is_cuda()),
        "with latent attention": model.use_mla,
        "with a KV connector, since another engine would balance its keys otherwise": vllm_config.kv_transfer_config,
        "with a mixture on several data-parallel ranks": model.is_moe and parallel.data_parallel_size > 1,
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        raise refusal(cause)
