"""Builds and runs models from the real vllm_ascend classes on a CPU.

Only what needs the device is replaced: the operators, the rotary kernel and paged attention.
"""

import os
import tempfile
from contextlib import contextmanager
from functools import cache

import torch

from ..support.models import IDS

_LIBRARY = torch.library.Library("vllm", "IMPL")


def start():
    os.environ["HOME"] = tempfile.mkdtemp()  # vllm-ascend writes under ~/.config
    torch.npu.current_device = lambda: 0
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    current_platform.pre_register_and_update()


@cache
def _start_worker():
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.layers.attention import Attention
    from vllm_ascend import utils
    from vllm_ascend.ops import register_custom_ops

    utils._CUSTOM_OP_ENABLED = False  # its compiled extension needs CANN
    for name in ("maybe_chunk_residual", "maybe_pad_and_reduce", "maybe_all_gather_and_maybe_unpad"):
        if hasattr(torch.ops.vllm, name):
            _LIBRARY.impl(name, getattr(register_custom_ops, f"_{name}_impl"), "CPU")
    _LIBRARY.impl("unquantized_gemm", torch.nn.functional.linear, "CPU")
    _LIBRARY.impl("npu_rotary_embedding", _rotate, "CPU")
    Attention.forward = _attend
    with tempfile.NamedTemporaryFile(delete=False) as store:
        init_distributed_environment(1, 0, f"file://{store.name}", 0, backend="gloo")
    ensure_model_parallel_initialized(1, 1, backend="gloo")


def _rotate(positions, query, key, cos_sin_cache, head_size, *_):
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)

    def turned(x):
        first, second = x.float().unflatten(-1, (-1, head_size)).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1).to(x.dtype)

    return turned(query), turned(key)


def _attend(self, query, key, value):
    heads = (x.float().unflatten(-1, (-1, self.head_size)).transpose(0, 1) for x in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1).to(query.dtype)


@contextmanager
def configured(folder, dtype="bfloat16", nano=None, **arguments):
    """The engine's config, made as `vllm serve` makes it, and current as it is in a worker."""
    import vllm_ascend.ops  # noqa: F401
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm_ascend import ascend_config, utils

    arguments["additional_config"] = {"refresh": True} | arguments.get("additional_config", {})
    defaults = dict(skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, quantization="nano_int8")
    overrides = {"nano": nano} if nano else {}
    config = EngineArgs(str(folder), dtype=dtype, hf_overrides=overrides, **defaults | arguments).create_engine_config()
    settings = ascend_config.init_ascend_config(config)
    utils.adapt_patch()
    utils.register_ascend_customop(config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if hasattr(utils, "set_weight_prefetch_method"):
            utils.set_weight_prefetch_method(settings.weight_prefetch_config)
        _start_worker()
        yield config


@contextmanager
def loaded(folder, **arguments):
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    with configured(folder, **arguments) as config:
        config.device_config.device = torch.device("cpu")
        model = get_model(vllm_config=config)
        with set_forward_context(None, config), torch.inference_mode():
            yield model


def score(model, ids=IDS):
    rows = [model.compute_logits(model(row, torch.arange(len(row)))) for row in ids]
    return torch.stack(rows).float().log_softmax(-1)
