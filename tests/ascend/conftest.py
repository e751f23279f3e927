import pytest
import torch

pytest.importorskip("torch_npu", reason="needs an environment from `scripts/environment.sh ascend-0.35`")

from . import expert_operators, operators, stack  # noqa: F401 (it registers them)

stack.start()


@pytest.fixture(autouse=True)
def default_dtype():
    yield
    torch.set_default_dtype(torch.float32)  # vLLM 0.23 leaves the model's behind after an error


@pytest.fixture
def calls():
    """The names of the vendor's operators, as they are called."""
    operators.CALLS.clear()
    return operators.CALLS


@pytest.fixture
def chip(monkeypatch):
    """Call with a chip's name to be on it."""
    from vllm_nano_plugin.serving.backends import ascend

    # Only our code and the operators change chip: vllm-ascend's own layers for the others need their devices.
    def choose(name):
        monkeypatch.setattr(operators, "CHIP", name)
        monkeypatch.setattr(ascend, "_chip", lambda: name)

    return choose
