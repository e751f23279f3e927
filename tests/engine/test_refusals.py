import pytest
import torch

from vllm_nano_plugin.serving import config, placement
from vllm_nano_plugin.serving.plan import make_plan

from ..support.engine import engine, model_of, score, served_logprobs
from ..support.faults import FAULTS, damaged
from ..support.folders import with_files
from ..support.models import Folder, encode, tiny_model


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_stops_the_load(fault, tmp_path):
    folder, message = damaged(fault)
    with pytest.raises(ValueError, match=message):
        served_logprobs(folder.save(tmp_path / "nano"))


@pytest.mark.parametrize("fault", ["scale missing", "weight beside q", "float q"])
def test_weights_that_are_not_in_a_local_folder_are_checked_as_they_load(fault, tmp_path, monkeypatch):
    for module in (config, placement):
        monkeypatch.setattr(module, "make_plan", lambda name, hf_config, *_: make_plan(name, hf_config, None))
    test_damage_stops_the_load(fault, tmp_path)


def test_a_float_model_is_checked_too(tmp_path):
    folder = Folder.of(tiny_model())
    folder.tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        served_logprobs(folder.save(tmp_path / "float"), quantization="nano_int8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "dynamic"}, "activation: unknown key.*activations"),
        ({"activations": "dynamc"}, "weight_only.*dynamc"),
        ({"kernel": "avx3"}, "avx3.*portable"),
        ("dynamic", "nano"),
    ],
)
def test_a_misspelt_option_is_an_error(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        served_logprobs(encode(tiny_model()).save(tmp_path / "nano"), nano=options)


def test_writing_weights_in_place_is_refused_and_leaves_the_model_whole(tmp_path):
    folder = encode(tiny_model())
    with engine(folder.save(tmp_path / "nano")) as llm:
        before = score(llm)
        with pytest.raises(ValueError, match="reload_weights"):
            model_of(llm).load_weights(folder.tensors.items())
        assert torch.equal(score(llm), before)


def test_options_for_a_float_model_need_the_flag(tmp_path):
    with pytest.raises(ValueError, match="--quantization nano_int8"):
        served_logprobs(Folder.of(tiny_model()).save(tmp_path / "float"), nano={"activations": "dynamic"})


@pytest.mark.parametrize("name", ["", "overlay.zip"])
def test_an_overlay_names_the_command_that_converts_it(name, tmp_path):
    for file in ("spec.json", "quantized_modules.pt", "overlay.zip"):
        (tmp_path / file).write_bytes(b"PK\x03\x04\xff")
    with pytest.raises(ValueError, match="vllm-nano convert"):
        served_logprobs(tmp_path / name)


@pytest.mark.parametrize("files", [["overlay.zip"], ["spec.json", "quantized_modules.pt"]])
def test_an_overlay_on_the_hub_names_that_command_too(files, hub, tmp_path):
    hub.publish("acme/overlay", with_files(tmp_path / "overlay", files))
    with pytest.raises(ValueError, match="vllm-nano convert acme/overlay"):
        served_logprobs("acme/overlay")
