"""The `vllm.general_plugins` entry point."""

from contextlib import suppress
from functools import cache


@cache
def register() -> None:
    """Make `nano_int8` known to vLLM. Runs in every vLLM process, so it imports no model or kernel."""
    try:
        from .serving.startup.hooks import install

        install()
    except Exception as error:  # vLLM would let it stop every model, ours or not
        with suppress(ImportError):  # with no way to register a method, vLLM itself calls ours unknown
            from .serving.startup.unavailable import refuse_on_use

            refuse_on_use(error)
