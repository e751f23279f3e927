"""Whole models on the CUDA back end, in an engine: the GPU's, or else the CPU's."""

import pytest
import torch
from vllm.platforms import current_platform

from vllm_nano_plugin.serving.backends.cuda import CudaBackend

from ..support.engine import inspect_models_in_process, served_logprobs
from ..support.models import ROTATABLE, encode, logprobs, mean_kl, tiny_model

pytestmark = pytest.mark.skipif(not (current_platform.is_cuda() or current_platform.is_cpu()), reason="needs an engine")


@pytest.mark.parametrize(
    ("family", "options", "logged"),
    [
        ("qwen3", {}, "8 layers use kernel"),
        ("qwen3", {"kernel": "marlin"}, "8 layers use kernel marlin with weight_only activations (asked for)"),
        ("llama", {"activations": "fused"}, "4 of 4 norms are fused"),
    ],
)
def test_a_checkpoint_with_a_tied_table(family, options, logged, tmp_path, monkeypatch, nano_log):
    inspect_models_in_process()
    for module in ("quantization.placement", "models.build"):
        monkeypatch.setattr(f"vllm_nano_plugin.serving.{module}.current_backend", CudaBackend)
    with torch.device("cpu"):
        model = tiny_model(family, **ROTATABLE)
        served = served_logprobs(encode(model).save(tmp_path / "nano"), nano=options, dtype="float16")
        assert mean_kl(logprobs(model)[:, :-1], served) < 0.005 and logged in nano_log.text
