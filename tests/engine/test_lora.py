import pytest

from ..support.engine import engine, score_prefixes
from ..support.lora import merge_new_adapter
from ..support.models import EVERY_KIND, assert_close, encode, logprobs, tiny_model


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_an_adapter_has_the_effect_that_it_has_on_the_reference(family, tmp_path, unpinned_memory):
    model = tiny_model(family)
    folder = encode(model, EVERY_KIND).save(tmp_path / "nano")
    without = logprobs(model)
    adapter = merge_new_adapter(model, tmp_path / "adapter")
    assert (logprobs(model) - without).abs().mean() > 0.2
    with engine(folder, enable_lora=True, max_lora_rank=8, dtype="float16") as llm:
        assert_close(score_prefixes(llm, lora=adapter), logprobs(model), 0.08, 0.008)
        assert_close(score_prefixes(llm), without, 0.08, 0.008)
