import logging

import pytest
import torch
pytest.importorskip("vllm", reason="vLLM is not installed")


@pytest.fixture
def nano_log(caplog):
    """vLLM's loggers do not propagate to the one that caplog listens on."""
    logger = logging.getLogger("vllm.nano_int8")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def unpinned_memory(monkeypatch):
    """0.23's LoRA code pins memory for any model, which PyPI's torch refuses without an NVIDIA driver."""
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *arguments, pin_memory=False, **rest: tensor(*arguments, **rest))
