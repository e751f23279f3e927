import inspect
import sys
from types import ModuleType

import pytest
import torch
import vllm

from vllm_nano_plugin.plugin import register
from vllm_nano_plugin.serving import compat, patches
from vllm_nano_plugin.serving.quantization.config import NanoConfig

from ..support.drafts import looking_up
from ..support.engine import engine, generate, model_of, score, served_logprobs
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
            config = llm.llm_engine.vllm_config
            keys.append(config.compile_factors() if compat.vllm_is(">=0.34") else config.compute_hash())
    assert keys[0] == keys[2] != keys[1]


def test_a_newer_vllm_is_served_with_one_line_that_says_so(tmp_path, monkeypatch, nano_log):
    monkeypatch.setattr(compat, "NEWEST_TESTED", "0.22")
    model = tiny_model()
    assert_close(served_logprobs(encode(model).save(tmp_path / "nano")), logprobs(model))
    assert nano_log.text.count(f"this is {vllm.__version__}") == 1


@pytest.mark.parametrize(
    ("version", "releases", "is_among"),
    [
        ("0.34.0rc1", ">=0.34", True),
        ("0.33.1.dev7+g1234.cpu", "<0.34", True),
        ("0.32.0+cpu", ">=0.26,<0.33", True),
        ("1.0.0", "<0.34", False),
        ("0.1.dev9000+g1234", ">=0.36", True),  # a checkout without its tags
        ("dev", ">=0.36", True),
    ],
)
def test_releases_are_told_apart(version, releases, is_among, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    assert compat.vllm_is(releases) == is_among


@pytest.mark.parametrize("patch", patches.PATCHES, ids=lambda patch: patch.target.partition(":")[2])
def test_this_vllm_has_the_target_of_each_patch(patch):
    if not patch.is_needed:
        pytest.skip("this release does not need it")
    owner, name = patch.find()
    assert hasattr(owner, name)


def test_a_missing_target_stops_only_our_own_models_by_its_name(tmp_path, monkeypatch):
    register()
    patches.ATTENTION_SPLIT.find()
    # vLLM's own code still finds its operators, as if it had renamed them.
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.cpu_attn", _without_operators())
    folder = Folder.of(tiny_model()).save(tmp_path / "float")
    assert served_logprobs(folder).isfinite().all()
    with pytest.raises(ValueError, match=r"must patch .*cpu_attn_get_scheduler_metadata, which vLLM .* lacks"):
        served_logprobs(folder, quantization="nano_int8")


def _without_operators():
    from vllm.v1.attention.backends import cpu_attn

    renamed = ModuleType(cpu_attn.__name__)
    vars(renamed).update({name: value for name, value in vars(cpu_attn).items() if name != "ops"})
    return renamed


def overwrite(patch, monkeypatch):
    """As a platform does that builds its own wrapper from vLLM's function."""
    owner, name = patch.find()
    original = inspect.unwrap(getattr(owner, name))
    monkeypatch.setattr(owner, name, lambda *arguments, **keywords: original(*arguments, **keywords))


@pytest.mark.parametrize("patch", [patches.ENGINE_CONFIG, patches.CONFIG_READER], ids=["engine", "reader"])
def test_an_overwritten_patch_is_applied_again(patch, tmp_path, monkeypatch):
    register()
    overwrite(patch, monkeypatch)
    model = tiny_model("qwen2")
    assert_close(served_logprobs(encode(model, legacy=True).save(tmp_path / "nano")), logprobs(model))


def test_an_engine_that_was_configured_without_us_is_refused_by_the_patchs_name(tmp_path, monkeypatch):
    register()
    for patch in (patches.FIRST_CONFIG_READER, patches.CONFIG_READER, patches.ENGINE_CONFIG):
        overwrite(patch, monkeypatch)
    with pytest.raises(ValueError, match=r"VllmConfig\.__post_init__"):
        served_logprobs(encode(tiny_model()).save(tmp_path / "nano"))


def test_a_nano_engine_leaves_nothing_behind_for_a_float_one(tmp_path):
    def targets():
        found = [patch.find() for patch in patches.PATCHES if patch.is_needed and patch.scope != "process"]
        return [vars(owner).get(name) for owner, name in found]

    model, before = tiny_model(), targets()
    with engine(encode(model).save(tmp_path / "nano"), **looking_up()) as llm:
        generate(llm, [[5, 6, 7] * 4], max_tokens=4)
        assert llm.llm_engine.vllm_config.load_config.load_format == "auto"
    assert targets() == before
    with engine(Folder.of(model).save(tmp_path / "float")) as llm:
        (worker,) = llm.collective_rpc(lambda worker: worker)
        assert "vllm_nano_plugin" not in repr(type(worker).__mro__) + repr(model_of(llm).load_weights)


class UsersWorker:
    """The platform's worker is put behind it, in the test."""

    def greet(self):
        return "hello"


def test_a_users_own_worker_class_is_kept(tmp_path, monkeypatch):
    from vllm.v1.worker.cpu_worker import CPUWorker

    monkeypatch.setitem(globals(), "UsersWorker", type("UsersWorker", (UsersWorker, CPUWorker), {}))
    model = tiny_model()
    with engine(encode(model).save(tmp_path / "nano"), worker_cls=f"{__name__}.UsersWorker") as llm:
        assert llm.collective_rpc("greet") == ["hello"]
        assert_close(score(llm), logprobs(model))


def test_a_vllm_in_which_we_cannot_start_stops_only_our_own_models(tmp_path, monkeypatch):
    from vllm.model_executor.layers.quantization import register_quantization_config

    register()
    with monkeypatch.context() as broken:
        broken.delattr(type(vllm.ModelRegistry), "register_model")
        register.__wrapped__()
    folder = Folder.of(tiny_model()).save(tmp_path / "float")
    try:
        assert served_logprobs(folder).isfinite().all()
        with pytest.raises(ValueError, match=r"cannot work.*register_model"):
            served_logprobs(folder, quantization="nano_int8")
    finally:
        register_quantization_config("nano_int8")(NanoConfig)


def test_a_vllm_that_cannot_register_methods_still_serves_other_models(tmp_path, monkeypatch):
    register()
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    for name in ("hooks", "unavailable"):
        monkeypatch.delitem(sys.modules, f"vllm_nano_plugin.serving.startup.{name}", raising=False)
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
