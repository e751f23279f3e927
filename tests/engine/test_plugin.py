import sys

import pytest
import torch

from vllm_nano_plugin.plugin import register

from ..support.engine import engine, model_of, score
from ..support.models import Folder, assert_close, encode, logprobs, tiny_model
from ..support.process import logprobs_in_new_process


def test_registering_again_changes_nothing_for_other_models(tmp_path):
    register()
    register()
    model = tiny_model()
    with engine(Folder.of(model).save(tmp_path / "float")) as llm:
        served = model_of(llm)
        assert type(served).__module__ == "vllm.model_executor.models.qwen3"
        assert all(parameter.dtype == torch.float32 for parameter in served.parameters())
        assert_close(score(llm), logprobs(model), 1e-4, 1e-5)


def test_the_compile_key_follows_the_options(tmp_path):
    folder = encode(tiny_model()).save(tmp_path / "nano")
    keys = []
    for activations in ("weight_only", "dynamic", "weight_only"):
        with engine(folder, nano={"activations": activations}) as llm:
            keys.append(llm.llm_engine.vllm_config.compute_hash())
    assert keys[0] == keys[2] != keys[1]


def test_an_untested_vllm_is_a_warning(tmp_path, monkeypatch, nano_log):
    import vllm

    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with engine(encode(tiny_model()).save(tmp_path / "nano")):
        assert "this is 0.99.0" in nano_log.text


def test_a_missing_hook_stops_only_our_own_models(tmp_path, monkeypatch):
    from vllm.model_executor.layers.quantization import register_quantization_config

    from vllm_nano_plugin.serving import compat, config

    register()
    monkeypatch.delattr(compat, "on_model_config")
    register.__wrapped__()
    folder = Folder.of(tiny_model()).save(tmp_path / "float")
    try:
        with engine(folder) as llm:
            assert score(llm).isfinite().all()
        with pytest.raises(ValueError, match=r"cannot work.*on_model_config"), engine(folder, quantization="nano_int8"):
            pass
    finally:
        register_quantization_config("nano_int8")(config.NanoConfig)


def test_a_vllm_that_cannot_register_methods_still_serves_other_models(tmp_path, monkeypatch):
    register()
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    for name in ("hooks", "unavailable"):
        monkeypatch.delitem(sys.modules, f"vllm_nano_plugin.serving.{name}", raising=False)
    register.__wrapped__()
    model = tiny_model()
    with engine(Folder.of(model).save(tmp_path / "float")) as llm:
        assert_close(score(llm), logprobs(model), 1e-4, 1e-5)


@pytest.mark.slow
def test_another_model_gives_the_same_bits_with_and_without_the_plugin(tmp_path):
    folder = Folder.of(tiny_model()).save(tmp_path / "float")
    runs = [
        logprobs_in_new_process(folder, tmp_path, environment={"VLLM_PLUGINS": name})[0] for name in ("", "nano_int8")
    ]
    assert torch.equal(*runs)
