"""Drafts of different lengths for gated delta nets, whose state is rolled back past a rejected token."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def padding_drafts(verify: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The layer is causal and a padded token is never accepted, so the padding changes nothing else."""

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

    return verify_padded
