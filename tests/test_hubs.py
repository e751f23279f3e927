"""Models from a cache without a network, and from ModelScope."""

import pytest
from huggingface_hub import constants, snapshot_download

from vllm_nano_plugin import quantize_checkpoint
from vllm_nano_plugin.checkpoint.format.cache_scales import CacheScales
from vllm_nano_plugin.errors import CheckpointError

from .support.cache import with_cache_scales
from .support.hub import in_modelscopes_cache
from .support.models import Folder, tiny_model, with_tokenizer


@pytest.fixture
def source(tmp_path):
    return with_tokenizer(Folder.of(tiny_model()).save(tmp_path / "float"))


def cache_all_but(left_out, source, hub, monkeypatch):
    (source / "trainer_state.json").write_text("{}")
    hub.publish("us/tiny", source)
    snapshot_download("us/tiny", ignore_patterns=[left_out])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_model_that_was_cached_for_serving_is_quantized_offline(source, hub, tmp_path, monkeypatch):
    cache_all_but("trainer_state.json", source, hub, monkeypatch)
    quantize_checkpoint("us/tiny", tmp_path / "nano")
    assert (tmp_path / "nano/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


def test_a_cache_that_lacks_the_chat_template_does_not_give_a_model_without_one(source, hub, tmp_path, monkeypatch):
    cache_all_but("chat_template.jinja", source, hub, monkeypatch)
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja"):
        quantize_checkpoint("us/tiny", tmp_path / "nano")


def test_under_modelscope_a_model_and_its_side_files_come_from_there(source, hub, tmp_path, monkeypatch):
    calibrated = with_cache_scales(tiny_model(), tmp_path / "calibrated")
    in_modelscopes_cache({"us/tiny": source, "us/calibrated": calibrated}, tmp_path / "cache", monkeypatch)
    quantize_checkpoint("us/tiny", tmp_path / "nano")
    assert (tmp_path / "nano/chat_template.jinja").read_text() == (source / "chat_template.jinja").read_text()
    assert CacheScales("us/calibrated").of_layer(1, 1, 32).equal(CacheScales(calibrated).of_layer(1, 1, 32))
