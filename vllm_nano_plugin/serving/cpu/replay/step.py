"""What a forward pass is given anew on each step: its arguments, and the attention metadata in vLLM's context."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

MAX_TOKENS = 64  # beyond this, Python is a small part of a step
MAX_TOKENS_A_REQUEST = 8  # a token and its drafts. Prompts seldom come twice in one length

_METADATA_CLASSES = ("CPUAttentionMetadata", "Int8AttentionMetadata")
# Attention is handed each step's own of these, so that steps with as many tokens share a recording, whatever their
# number of requests. The last also holds pointers into itself.
_HANDED_OVER = ("query_start_loc", "seq_lens", "block_table", "scheduler_metadata")
# These change from step to step, and the CPU's attention does not read them.
_UNREAD = ("max_seq_len", "max_query_len")


class _Unread:
    """Stands for those while recording, so that a use of one fails."""

    def __bool__(self) -> bool:
        raise TypeError("the longest sequence's length was read")

    def __eq__(self, other: object) -> bool:
        return bool(self)


class UnknownStep(Exception):
    """It says what cannot be replayed."""


class Step:
    """`key` is equal for steps that can share a recording."""

    def __init__(self, context: Any, arguments: dict[str, Any]) -> None:
        self._context, self._arguments = context, arguments
        self._groups = list({id(group): group for group in context.attn_metadata.values()}.values())
        self.copied: list[torch.Tensor] = []
        self.handed_over: list[torch.Tensor] = []
        self._key: list[Any] = []
        for name, value in arguments.items():
            self._add(name, value)
        for slots in self._slot_mappings().values():
            self._add("slot_mapping", slots)
        for group in self._groups:
            if type(group).__name__ not in _METADATA_CLASSES:
                raise UnknownStep(f"a layer uses {type(group).__name__}")
            for name, value in vars(group).items():
                self._add(name, value)
        self.key = tuple(self._key)

    def _slot_mappings(self) -> dict[int, torch.Tensor]:
        return {id(slots): slots for slots in self._context.slot_mapping.values()}

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and name in _HANDED_OVER:
            self.handed_over.append(value)
            self._key.append((name, value.dtype))
        elif isinstance(value, torch.Tensor):
            self.copied.append(value)
            self._key.append((name, value.dtype, value.shape))
        elif not (value is None or isinstance(value, int | float | str)):
            raise UnknownStep(f"{name} is a {type(value).__name__}")
        elif name not in _UNREAD:
            self._key.append((name, value))

    @property
    def is_small(self) -> bool:
        group = self._groups[0]
        return group.num_actual_tokens <= MAX_TOKENS and group.max_query_len <= MAX_TOKENS_A_REQUEST

    @contextmanager
    def with_tensors(self, copied: list[torch.Tensor], handed_over: list[torch.Tensor]) -> Iterator[dict[str, Any]]:
        """Puts these in the place of the step's own, which they match in order. Yields the arguments."""
        next_copied, next_handed_over = iter(copied).__next__, iter(handed_over).__next__

        def substitute(name: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return next_handed_over() if name in _HANDED_OVER else next_copied()
            return _Unread() if name in _UNREAD else value

        context = self._context
        arguments = {name: substitute(name, value) for name, value in self._arguments.items()}
        slots = {key: substitute("slot_mapping", value) for key, value in self._slot_mappings().items()}
        groups = {id(group): _substituted(group, substitute) for group in self._groups}
        before = dict(vars(context))  # the pass may also count layers in it
        context.slot_mapping = {layer: slots[id(value)] for layer, value in context.slot_mapping.items()}
        context.attn_metadata = {layer: groups[id(group)] for layer, group in context.attn_metadata.items()}
        try:
            yield arguments
        finally:
            vars(context).update(before)


def _substituted(group: Any, substitute: Callable[[str, Any], Any]) -> Any:
    twin = copy.copy(group)
    vars(twin).update({name: substitute(name, value) for name, value in vars(group).items()})
    return twin
