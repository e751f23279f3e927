"""The engine, started with the command that `inspect` gives, takes what that planned."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from vllm_nano_plugin.bench.process import weight_bytes
from vllm_nano_plugin.cli import app
from vllm_nano_plugin.serving.compat import vllm_is

from ..support.engine import engine, model_of
from ..support.tiny import saved_type

CONTEXT, STREAMS = 6000, 3
LONG = {"max_position_embeddings": 8192, "vocab_size": 4096}
SLIDING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 512}
HYBRID = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
MODELS = {
    "llama": {},
    "qwen3_moe": {},
    "gemma3_text": SLIDING,
    "gemma4_text": SLIDING | {"global_head_dim": 128},
    "mistral": {"sliding_window": 512},
    "qwen3_5_text": HYBRID,
}
CASES = [(family, cache) for family in MODELS for cache in ("float", "int8")]


def planned(*arguments):
    run = CliRunner().invoke(app, ["inspect", *map(str, arguments), "--json"])
    return json.loads(run.stdout)["fit"]


@pytest.mark.parametrize(
    ("family", "cache"),
    [case if case == ("gemma3_text", "int8") else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_weights_and_cache_are_as_planned(family, cache, tmp_path):
    if (family, cache) == ("gemma4_text", "int8") and vllm_is("<0.25"):
        pytest.skip("this vLLM cannot pad a block")
    _, folder = saved_type(family, tmp_path / "float", **LONG | MODELS[family])
    wish = folder, "--context", CONTEXT, "--streams", STREAMS, "--device", "cpu"
    (setup,) = (each for each in planned(*wish)["setups"] if (each["weights"], each["cache"]) == ("int8", cache))
    memory = 3 * 10**9 + setup["weight_bytes"] + setup["cache_bytes"]
    words = shlex.split(planned(*wish, "--memory", memory)["command"])[3:]
    pairs = zip(words[::2], words[1::2], strict=True)
    flags = {name[2:].replace("-", "_"): json.loads(value) if value[0].isdigit() else value for name, value in pairs}
    assert ("kv_cache_dtype" in flags) == (cache == "int8")

    as_served = {"dtype": "bfloat16", "enable_prefix_caching": None, "max_num_batched_tokens": 2048}
    with engine(folder, **as_served | flags) as llm:
        from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

        pool = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config
        room = get_max_concurrency_for_kv_cache_config(llm.llm_engine.vllm_config, pool)
        assert weight_bytes(model_of(llm)) == pytest.approx(setup["weight_bytes"], rel=0.05)
        keeps_fewer_states = family == "qwen3_5_text" and vllm_is("<0.36")
        assert room >= STREAMS and (keeps_fewer_states or room <= 1.05 * STREAMS)
