import pytest
import torch

pytest.importorskip("vllm", reason="vLLM is not installed")

from vllm_nano_plugin.serving.compat import vllm_is

from ..support.engine import inspect_models_in_process
from ..support.interpreter import speed_up_tritons_interpreter

inspect_models_in_process()
speed_up_tritons_interpreter()


@pytest.fixture
def unpinned_memory(monkeypatch):
    """0.23's LoRA code pins memory for any model, which PyPI's torch refuses without an NVIDIA driver."""
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *arguments, pin_memory=False, **rest: tensor(*arguments, **rest))


@pytest.fixture(autouse=True)
def transformers_classes_restored(monkeypatch):
    """Before 0.35, the Transformers back end spoils the classes that it serves for the tests that build them."""
    from vllm.compilation import decorators

    if vllm_is(">=0.35"):
        yield
        return
    decorate, originals = decorators._support_torch_compile, {}

    def remember(cls, *arguments, **settings):
        if cls.__module__.startswith("transformers."):
            originals.setdefault(cls, (cls.__bases__, dict(vars(cls))))
        return decorate(cls, *arguments, **settings)

    monkeypatch.setattr(decorators, "_support_torch_compile", remember)
    yield
    for cls, (bases, attributes) in originals.items():
        for name in vars(cls).keys() - attributes.keys():
            delattr(cls, name)
        cls.__bases__, cls.__init__ = bases, attributes["__init__"]


@pytest.fixture(autouse=True)
def steps_of_equal_time(monkeypatch):
    """So that what is drafted does not depend on the machine."""
    from vllm_nano_plugin.draft_planner.planner import Planner

    begin = Planner.begin

    def begin_a_second_later(planner, *args):
        now = planner._finished + 1
        planner._clock = lambda: now
        begin(planner, *args)

    monkeypatch.setattr(Planner, "begin", begin_a_second_later)
