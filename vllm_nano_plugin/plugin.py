"""The `vllm.general_plugins` entry point."""

from functools import cache


@cache
def register() -> None:
    """Make `nano_int8` known to vLLM. Runs in every vLLM process, so it imports no model or kernel."""
    from .serving.hooks import install

    install()
