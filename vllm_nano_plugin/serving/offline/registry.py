"""Asks vLLM which families it has classes for."""

import re

from .engine import platform_for_measuring

_TASK = re.compile(r"(For[A-Z]\w+|LMHeadModel|Model)$")


def has_own_class(architecture: str) -> bool:
    """For any task, since vLLM converts a family's class to other tasks."""
    platform_for_measuring()
    from vllm import ModelRegistry

    return _TASK.sub("", architecture) in {_TASK.sub("", name) for name in ModelRegistry.get_supported_archs()}
