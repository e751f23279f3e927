"""Finds the routed experts of a transformers model by the shapes of its parameters."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .experts import Experts

# What transformers may do to stored experts as it loads them, if we are to read them. Others reorder rows.
_KNOWN_CONVERSIONS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"], ["Transpose"])


def find_experts(model: Any, layers: dict[str, nn.Module]) -> Iterator[Experts]:
    """A layer has one set at most. Experts with other parameters than weights and biases are not found."""
    converted_oddly = _odd_conversions(model)
    for layer_name, layer in layers.items():
        found = [
            experts
            for name, module in layer.named_modules(prefix=layer_name)
            if (experts := _experts_of(module, name, layer_name))
        ]
        if len(found) == 1 and not any(re.search(odd, stack) for odd in converted_oddly for stack in found[0].stacks):
            yield found[0]


def _odd_conversions(model: Any) -> list[str]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    patterns = []
    for rule in get_model_conversion_mapping(model) if hasattr(model, "config") else ():
        operations = [type(operation).__name__ for operation in getattr(rule, "operations", ())]
        if operations and operations not in _KNOWN_CONVERSIONS:
            patterns += rule.target_patterns
    return patterns


def _experts_of(mixture: nn.Module, name: str, layer: str) -> Experts | None:
    children = dict(mixture.named_children())
    if "experts" in children:
        stacks = dict(children["experts"].named_parameters(prefix=f"{name}.experts"))
    elif "router" in children:  # older releases hold Granite's stacks in two modules beside the router
        stacks = {key: value for key, value in mixture.named_parameters(prefix=name) if value.ndim == 3}
    else:
        return None
    biases = [stacks.pop(f"{stack}_bias") for stack in list(stacks) if f"{stack}_bias" in stacks]
    if [stack.ndim for stack in stacks.values()] != [3, 3] or len(biases) == 1:
        return None
    (first_name, first), (second_name, second) = stacks.items()
    declared = getattr(children.get("experts"), "is_transposed", None)
    for transposed in (False, True) if declared is None else (declared,):
        count, rows, hidden_size = (first.mT if transposed else first).shape
        down_shape = (second.mT if transposed else second).shape
        intermediate_size = down_shape[2]
        is_gated = rows == 2 * intermediate_size
        # Without a gate, the shapes fit both ways round.
        fits = is_gated or (rows == intermediate_size and declared is not None)
        if fits and down_shape[:2] == (count, hidden_size):
            sizes = count, hidden_size, intermediate_size
            return Experts(
                f"{name}.experts",
                layer,
                *sizes,
                is_gated,
                (first_name, second_name),
                transposed,
                interleaved=is_gated and _is_interleaved(children.get("experts")),
                has_bias=bool(biases),
            )
    return None


def _is_interleaved(experts: Any) -> bool:
    """By experiment, since only newer releases say: whether the second value reaches the first output."""
    if not hasattr(experts, "_apply_gate"):
        return False
    trials = torch.tensor([[1.0, 1, 1, 1], [1, 2, 1, 1]], device="cpu")
    outputs = experts._apply_gate(trials)
    return bool(outputs[0, 0] != outputs[1, 0])
