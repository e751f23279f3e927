"""The vendor's C8 attention, on its real worker, with the scales that `quantize` calibrates."""

import pytest

from vllm_nano_plugin.serving.compat import vllm_is

from ..support.cache import INT8, with_cache_scales, with_large_key_channels
from ..support.drafts import looking_up
from ..support.models import ROTATABLE, mean_kl, tiny_model
from .stack import configured
from .test_worker import MAX_KL, reference_steps, run_two_ranks, run_worker


def test_chunked_prompts_and_decoding_after_a_reload(tmp_path):
    first = with_cache_scales(tiny_model(seed=1, **ROTATABLE), tmp_path / "first")
    model = with_large_key_channels(**ROTATABLE)
    second, settings = with_cache_scales(model, tmp_path / "second"), INT8 | {"max_num_batched_tokens": 16}
    can_reload = vllm_is(">=0.30")
    (result,) = run_worker(first if can_reload else second, tmp_path, reload=can_reload and str(second), **settings)
    assert "attention_to_int8_pages" in result["calls"]
    assert mean_kl(reference_steps(model, result), result["logprobs"]) < MAX_KL


@pytest.mark.slow
def test_each_rank_takes_its_own_heads_scales(tmp_path):
    model = tiny_model(**ROTATABLE, num_key_value_heads=2)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight[:64] /= 8  # so the first head's scales would clip the second's values
    for result in run_two_ranks(with_cache_scales(model, tmp_path / "nano"), tmp_path, **INT8):
        assert mean_kl(reference_steps(model, result), result["logprobs"]) < MAX_KL


def test_drafting_is_refused(tmp_path):
    folder = with_cache_scales(tiny_model(), tmp_path / "nano")
    settings = INT8 | {"speculative_config": looking_up(2)["speculative_config"]}
    with pytest.raises(ValueError, match="cannot be used on Ascend with drafting"), configured(folder, **settings):
        pass
