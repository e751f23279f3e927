"""Records the operators that a step hands to its device."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_NO_WORK = {"empty", "new_empty", "empty_like", "_unsafe_view", "detach", "lift_fresh", "sym_size"}
_NO_WORK |= {"maybe_chunk_residual", "maybe_pad_and_reduce"}  # of vllm-ascend 0.23. On one rank they do nothing
_CONVERTING = {"mul", "add", "add_", "sub", "div"}  # on an NPU, an input of another dtype takes a kernel of its own
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Call(NamedTuple):
    name: str
    inputs: list  # tensors on the meta device
    outputs: list


class Operators(TorchDispatchMode):
    """`calls` has a list for each decoder layer's number, and one under None for the rest of the step.

    Operators that are `skipped` give zeros, so that a model of any width can be run.
    """

    def __init__(self, layers, skipped=()):
        super().__init__()
        self.calls, self.waits = defaultdict(list), 0
        self._layers, self._skipped, self._place = layers, skipped, None

    def record(self, step):
        with ExitStack() as hooks, self:
            for number, layer in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, n=number: setattr(self, "_place", n)))
                hooks.enter_context(layer.register_forward_hook(lambda *_: setattr(self, "_place", None)))
            step()
        return self

    def counts(self, place):
        return Counter(call.name for call in self.calls[place])

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            with self:
                return operator.decompose(*args, **kwargs)
        meta_args, meta_kwargs = _on_meta((args, kwargs))
        if name in self._skipped:
            result = torch.zeros_like(operator(*meta_args, **meta_kwargs), device="cpu")
        else:
            result = operator(*args, **kwargs)
        inputs, outputs = _tensors((meta_args, meta_kwargs)), _tensors(_on_meta(result))
        is_lookup = name == "index" and all(index.dtype != torch.bool for index in inputs[1:])
        self.waits += bool(_WAITS & set(operator.tags)) and not is_lookup
        is_copy_in_place = name == "copy_" and args[0].data_ptr() == args[1].data_ptr()
        if not (operator.is_view or name in _NO_WORK or is_copy_in_place):
            converted = [x for x in inputs if name in _CONVERTING and x.ndim and x.dtype != result.dtype]
            self.calls[self._place] += [Call("_to_copy", [x], outputs) for x in converted]
            self.calls[self._place].append(Call(name, inputs, outputs))
        return result


def _on_meta(values):
    return tree_map_only(
        torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), values
    )


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
