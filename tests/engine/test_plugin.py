import torch

from vllm_nano_plugin.plugin import register

from ..support.engine import engine, model_of, score
from ..support.models import Folder, assert_close, encode, logprobs, tiny_model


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
