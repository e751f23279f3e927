"""An engine in a process of its own, so that several can stay loaded and each has its own peak memory."""

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..errors import NanoError
from ..serving.engine import kernel_names, served_model, start_engine
from .workloads import Decode

Result = TypeVar("Result")

_llm: Any = None  # in the engine's process


@dataclass(frozen=True)
class Footprint:
    kernels: list[str]
    load_seconds: float
    parameter_bytes: int
    peak_bytes: int  # of the accelerator if there is one, else of the process


class EngineProcess:
    def __init__(self, model: str, **arguments: Any) -> None:
        self._model = model
        self._pool = ProcessPoolExecutor(1, mp_context=get_context("spawn"))
        self._pid = self._submit(os.getpid)
        try:
            self._load_seconds = self._submit(_start, model, arguments)
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def run(self, function: Callable[[Any], Result]) -> Result:
        """Call `function` with the `LLM`."""
        return self._submit(_call, function)

    def footprint(self) -> Footprint:
        return self._submit(_footprint, self._load_seconds)

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        # Shutting down waits for the task in hand, which may be minutes of compiling.
        for child in active_children() if error_type else ():
            if child.pid == self._pid:
                child.terminate()
        self._pool.shutdown(cancel_futures=True)

    def _submit(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenExecutor as error:
            raise NanoError(
                f"The engine for {self._model} was killed, most likely for lack of memory: "
                "all contenders stay loaded together. Free some, or time each alone with `vllm bench`."
            ) from error


def peak_resident_bytes() -> int:
    """Of this process. `getrusage` would count the peak of the one that spawned it too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def weight_bytes(model: Any) -> int:
    """On a CPU, vLLM hands a float linear's weight to oneDNN and leaves one of shape (0,). Ours keep their width."""
    linears = [module for module in model.modules() if hasattr(module, "output_size")]
    weights = {linear: getattr(linear, "weight", None) for linear in linears}
    emptied = [linear for linear, weight in weights.items() if weight is not None and weight.shape == (0,)]
    handed_over = sum(linear.input_size * linear.output_size * linear.params_dtype.itemsize for linear in emptied)
    return handed_over + sum(parameter.nbytes for parameter in model.parameters())


def _start(model: str, arguments: dict[str, Any]) -> float:
    global _llm
    os.dup2(2, 1)  # standard output is for the results
    start = time.perf_counter()
    _llm = start_engine(model, **arguments)
    seconds = time.perf_counter() - start
    Decode(batch=1, steps=2)(_llm)  # warms up
    return seconds


def _call(function: Callable[[Any], Result]) -> Result:
    return function(_llm)


def _footprint(load_seconds: float) -> Footprint:
    model = served_model(_llm)
    device = next(model.parameters()).device
    peak = peak_resident_bytes() if device.type == "cpu" else torch.get_device_module(device).max_memory_allocated()
    return Footprint(kernel_names(_llm), load_seconds, weight_bytes(model), peak)
