"""A Nano engine's worker: a subclass of whichever class the platform or the user has chosen.

vLLM takes a worker class by name, in each of its processes, so ours has the base class's name within its own.
"""

from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

_PREFIX = "NanoWorker:"


def name_of_subclass(base: str) -> str:
    return f"{__name__}.{_PREFIX}{base.replace('.', '/')}"


def is_ours(worker_cls: Any) -> bool:
    return isinstance(worker_cls, str) and worker_cls.startswith(name_of_subclass(""))


def __getattr__(name: str) -> Any:
    if not name.startswith(_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # The base comes first, since a platform's worker prepares vLLM's modules as it is imported.
    base = resolve_obj_by_qualname(name.removeprefix(_PREFIX).replace("/", "."))
    from .nano import NanoWorker

    return type(f"Nano{base.__name__}", (NanoWorker, base), {"__module__": __name__})
