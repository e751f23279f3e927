"""Finds the one linear that reads a submodule's output, by running a layer's `forward` on symbols.

A `forward` that cannot be run so, because it branches on values or asks for the engine's state, gives no answer.
"""

import inspect
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer
from vllm.model_executor.layers.linear import LinearBase

_EMPTY = inspect.Parameter.empty


class _Symbol(fx.Proxy):
    def __len__(self) -> int:
        raise TypeError("a symbol has no length")  # which unpacking with a star puts up with, unlike fx's own error


class _Tracer(GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Symbol(node, self)

    def create_arg(self, value: Any) -> Any:
        is_traced = isinstance(value, fx.Proxy | tuple | list | dict | slice | int | float | str)
        return super().create_arg(value) if is_traced else None  # only the symbols matter

    def iter(self, value: fx.Proxy) -> Iterator[fx.Proxy]:
        """As in `x.view(*x.shape[:-1], n)`. The length is unknown, and has no bearing on what reads what."""
        return iter([value[0]])  # type: ignore[index]


def _trace(module: nn.Module, given: dict[str, Any], symbols: tuple[str, ...] = ()) -> fx.Graph | None:
    """A submodule's call is one node. Arguments that are not `given` are symbols, or have their defaults."""
    graph = fx.Graph()
    tracer, arguments = _Tracer(graph), {}
    for name, parameter in inspect.signature(module.forward).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in symbols or (parameter.default is _EMPTY and not is_variadic):
            arguments[name] = fx.Proxy(graph.placeholder(name), tracer)

    def call(name: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, args, kwargs)

    attributes = {part: dict(vars(part)) for part in module.modules()}
    try:
        for name, part in module.named_modules():
            if part is not module:
                vars(part)["forward"] = partial(call, name)
        graph.output(tracer.create_arg(module.forward(**arguments | given)))
    except Exception:  # anything that a symbol cannot do
        return None
    finally:
        for part, before in attributes.items():
            vars(part).clear()
            vars(part).update(before)
    return graph


def sole_readers(module: nn.Module, producers: list[str]) -> dict[str, LinearBase]:
    """For each of these children, the linear that alone reads its output, if there is one."""
    graphs = [_trace(module, {}, ("residual",))]
    if "residual" in inspect.signature(module.forward).parameters:  # the first layer gets none
        graphs.append(_trace(module, {"residual": None}))
    readers = {}
    for name in producers:
        found = {_reader_of_call(module, graph, name) if graph else None for graph in graphs}
        if len(found) == 1 and (reader := found.pop()) is not None:
            readers[name] = reader
    return readers


def _reader_of_call(module: nn.Module, graph: fx.Graph, name: str) -> LinearBase | None:
    calls = [node for node in graph.nodes if node.op == "call_module" and node.target == name]
    if len(calls) != 1 or calls[0].kwargs:
        return None
    (call,) = calls
    if len(call.args) == 1 or call.args[1] is None:
        return _reader_of_value(module, call)
    # With a residual, a norm returns a pair.
    if not all(user.target is operator.getitem for user in call.users):
        return None
    firsts = [user for user in call.users if user.args[1] == 0]
    return _reader_of_value(module, firsts[0]) if len(firsts) == 1 else None


def _reader_of_value(module: nn.Module, value: fx.Node) -> LinearBase | None:
    if len(value.users) != 1:
        return None
    (user,) = value.users
    if user.op != "call_module":
        return None
    reader = module.get_submodule(str(user.target))
    if isinstance(reader, LinearBase):
        return reader if user.args == (value,) else None
    try:
        arguments = inspect.signature(reader.forward).bind(*user.args, **user.kwargs).arguments
    except TypeError:
        return None
    names = [name for name, argument in arguments.items() if argument is value]
    symbols = tuple(name for name, argument in arguments.items() if isinstance(argument, fx.Node))
    graph = _trace(reader, {}, symbols) if len(names) == 1 else None
    if graph is None:
        return None
    placeholder = next(node for node in graph.nodes if node.op == "placeholder" and node.target == names[0])
    return _reader_of_value(reader, placeholder)
