"""Drafts of different lengths for models with recurrent layers, whose state is rolled back past a rejected token."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ...errors import OptionError
from .. import compat


def require_rollback(model_config: Any) -> None:
    """vLLM starts with any recurrent layer, but on a CPU it answers wrongly with Mamba's and LFM2's."""
    if not (model_config.is_hybrid or model_config.is_attention_free):
        return
    is_delta_net = hasattr(model_config.hf_text_config, "linear_key_head_dim")
    if not (is_delta_net and _mend_delta_nets()):
        raise OptionError(
            f"{model_config.model} has recurrent layers, which this vLLM cannot be trusted to roll back past a "
            "rejected draft. Serve it without --speculative-config."
        )


def _mend_delta_nets() -> bool:
    """vLLM misplaces the convolution's history after a draft of less than full length."""
    module = compat.cpu_delta_net_with_drafts()
    if module is None:
        return False
    if not hasattr(module._spec_forward, "pads_drafts"):
        module._spec_forward = _padding_drafts(module._spec_forward)
    return True


def _padding_drafts(verify: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The layer is causal and a padded token is never accepted, so the padding changes nothing else."""

    @wraps(verify)
    def verify_padded(layer: Any, metadata: Any, qkv: Any, b: Any, a: Any, *states: Any) -> torch.Tensor:
        requests, full_length = metadata.num_spec_decodes, metadata.spec_state_indices_tensor.shape[1]
        starts = metadata.spec_query_start_loc[: requests + 1]
        is_real = (torch.arange(full_length) < starts.diff()[:, None]).flatten()
        if is_real.all():
            return verify(layer, metadata, qkv, b, a, *states)
        padded = [rows.new_zeros(len(is_real), *rows.shape[1:]).index_put_((is_real,), rows) for rows in (qkv, b, a)]
        metadata = copy.copy(metadata)
        metadata.spec_query_start_loc = full_length * torch.arange(requests + 1, dtype=starts.dtype)
        return verify(layer, metadata, *padded, *states)[is_real]

    verify_padded.pads_drafts = True  # type: ignore[attr-defined]
    return verify_padded
