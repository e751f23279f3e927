import logging

import pytest
import torch

pytest.importorskip("vllm", reason="vLLM is not installed")


@pytest.fixture
def nano_log(caplog):
    """vLLM's loggers do not propagate to the one that caplog listens on."""
    logger = logging.getLogger("vllm.nano_int8")

    def record(entry):  # a filter, since the first engine to start removes every handler
        caplog.handler.handle(entry)
        return True

    logger.addFilter(record)
    yield caplog
    logger.removeFilter(record)


@pytest.fixture
def unpinned_memory(monkeypatch):
    """0.23's LoRA code pins memory for any model, which PyPI's torch refuses without an NVIDIA driver."""
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *arguments, pin_memory=False, **rest: tensor(*arguments, **rest))
