"""Mends vLLM's LoRA operators in plain torch, which a CPU uses, and an NPU for high ranks."""

from collections.abc import Callable

import torch


def skipping_base_tokens(multiply: Callable[..., None]) -> Callable[..., None]:
    """Leave the rows that have no adapter as they are. Their slot is -1, which torch takes for the last slot."""

    def multiply_adapted(
        inputs: torch.Tensor,
        weights: torch.Tensor,
        output: torch.Tensor,
        slots: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> None:
        before = output.clone()
        multiply(inputs, weights, output, slots, *args, **kwargs)
        has_no_adapter = slots[:, None] < 0
        output.copy_(torch.where(has_no_adapter, before, output))

    return multiply_adapted
