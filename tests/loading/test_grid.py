"""Builds and loads each family with no engine, which is all that vLLM 0.35 can do on a CPU.

Every layer is compared with that of stock vLLM's own model, loaded with the same weights in float.
In a process of its own, since the Transformers back end changes transformers' classes.
"""

import os

import pytest
import torch

if not os.environ.get("NANO_LOADING_TESTS"):
    pytest.skip("needs a process of its own; see scripts/test.sh", allow_module_level=True)

from vllm.config import WeightTransferConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import base_loader, get_model_loader
from vllm.platforms import current_platform

from vllm_nano_plugin import export_checkpoint, quantize_checkpoint
from vllm_nano_plugin.serving import compat
from vllm_nano_plugin.serving.engine import lookup_config
from vllm_nano_plugin.serving.experts import NanoExpertsMethod
from vllm_nano_plugin.serving.fusion import describe_fusion
from vllm_nano_plugin.serving.methods import NanoLinearMethod, TiedTableMethod

from ..support.drafts import drafting, random_head
from ..support.engine import inspect_models_in_process
from ..support.models import EVERY_KIND, encode, tiny_model
from ..support.tiny import GRID, resaved, saved_type

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OTHERS = ["original Nano", "re-saved Qwen3.5"]
# Routers, latent attention's own, position tables, and convolutions that vLLM builds as linears.
STAY_FLOAT = {"gate", "kv_b_proj", "wpe", "conv1d", "conv"}
ALSO_FLOAT = {
    "original Nano": {"o_proj"},
    "gemma3n_text": {"modality_router", "per_layer_model_projection", "altup_projections", "altup_unembed_projections"},
}

_OPERATORS = torch.library.Library("_C", "FRAGMENT")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("grid")
    for family in GRID:
        quantize_checkpoint(saved_type(family, home / family / "float")[1], home / family / "nano")
    encode(tiny_model("qwen2"), EVERY_KIND, legacy=True).save(home / "original Nano/nano")
    respelled = resaved(
        saved_type("qwen3_5_text", home / "tied", tie_word_embeddings=True)[1], "model.", "model.language_model."
    )
    quantize_checkpoint(respelled.save(home / "re-saved Qwen3.5/float"), home / "re-saved Qwen3.5/nano")
    for family in GRID + OTHERS:
        export_checkpoint(home / family / "nano", home / family / "decoded", format="float")
    random_head(home / "original Nano/nano", home / "head")
    inspect_models_in_process()
    if not hasattr(torch.ops._C, "gelu_new"):  # GPT-2 looks it up as it is built, and the wheel's needs a GPU
        _OPERATORS.define("gelu_new(Tensor! out, Tensor input) -> ()")
    with pytest.MonkeyPatch.context() as patch:
        check = type(current_platform).check_and_update_config

        def check_as_if_triton_could_run(config):
            """0.35 insists on Triton's CPU back end, which only its model runner uses."""
            with pytest.MonkeyPatch.context() as inner:
                inner.setattr("vllm.triton_utils.HAS_TRITON", True)
                check(config)

        patch.setattr(type(current_platform), "check_and_update_config", staticmethod(check_as_if_triton_could_run))
        compat.start_single_rank()
        yield home


def configure(folder, **arguments):
    settings = dict(skip_tokenizer_init=True, enforce_eager=True, dtype="float32", max_model_len=64)
    return EngineArgs(str(folder), language_model_only=True, **settings | arguments).create_engine_config()


def load(config, model_config=None):
    model_config = model_config or config.model_config
    with set_current_vllm_config(config):
        model = base_loader.initialize_model(vllm_config=config, model_config=model_config)
        get_model_loader(config.load_config).load_weights(model, model_config)
    for module in model.modules():  # vLLM's own methods would need its compiled operators
        if isinstance(method := getattr(module, "quant_method", None), NanoLinearMethod):
            method.process_weights_after_loading(module)
    return model


def assert_same_layers(ours, stock):
    """Returns the last names of the linears and tables that are float."""
    floats = set()
    for name, exact in stock.named_modules():
        if "quant_method" in name.split("."):  # vLLM's for float experts is a module, with no weights
            continue
        layer = ours.get_submodule(name)
        method = getattr(layer, "quant_method", None)
        is_int8 = isinstance(method, NanoLinearMethod | TiedTableMethod)
        for part, parameter in exact.named_parameters(recurse=False):
            if isinstance(method, NanoExpertsMethod) and part in ("w13_weight", "w2_weight"):
                rows = getattr(layer, part) * getattr(layer, f"{part}_scale")  # not yet repacked
                torch.testing.assert_close(rows, parameter, msg=f"{name}.{part}")
            elif not (is_int8 and part == "weight"):
                # On load, a matrix that no layer claims is not rounded, as the stock model's was.
                tolerance = 0.01 if parameter.ndim == 2 else 1e-3
                assert (getattr(layer, part) - parameter).norm() <= tolerance * parameter.norm(), f"{name}.{part}"
        if isinstance(exact, LinearBase | VocabParallelEmbedding) and not is_int8:
            floats.add(name.rstrip(".0123456789").rpartition(".")[2])
        if is_int8 and isinstance(exact, LinearBase | ParallelLMHead):
            x = torch.randn(3, exact.weight.shape[1])
            assert (method.apply(layer, x) - x @ exact.weight.T).norm() < 0.01 * (x @ exact.weight.T).norm(), name
        elif is_int8:
            torch.testing.assert_close(layer(torch.arange(200)), exact(torch.arange(200)), msg=name)
    return floats


@pytest.mark.parametrize("family", GRID + OTHERS)
def test_every_layer_has_the_weights_that_stock_vllm_gives_it(family, home):
    stock = load(configure(home / family / "decoded"))
    ours = load(configure(home / family / "nano"))
    assert isinstance(ours, type(stock))
    assert assert_same_layers(ours, stock) <= STAY_FLOAT | ALSO_FLOAT.get(family, set())
    if (home / family / "float").exists():
        on_load = load(configure(home / family / "float", quantization="nano_int8"))
        assert assert_same_layers(on_load, stock) <= STAY_FLOAT | ALSO_FLOAT.get(family, set())


def test_qwen3_keeps_its_fused_layer_and_can_use_the_transformers_back_end(home):
    assert describe_fusion(load(configure(home / "qwen3/nano"))).startswith("4 of 4")
    stock, ours = (load(configure(home / "qwen3" / form, model_impl="transformers")) for form in ("decoded", "nano"))
    assert type(ours).__name__ == "TransformersForCausalLM" and assert_same_layers(ours, stock) == set()


def test_a_head_for_qwen2_needs_no_qwen2_class(home):
    config = configure(home / "original Nano/nano", **drafting(home / "head"))
    target, head = load(config), load(config, config.speculative_config.draft_model_config)
    block = head.model.layers["2"].mtp_block
    assert block.self_attn.qkv_proj.bias is not None and block.self_attn.o_proj.bias is None
    assert describe_fusion(head).startswith("2 of 2") and target.model.embed_tokens.weight.shape[-1] == 64


def test_updates_that_vllm_would_write_in_place_are_refused(home):
    pytest.importorskip("vllm.model_executor.model_loader.reload.direct", reason="this vLLM always reloads by layers")
    with pytest.raises(ValueError, match="VLLM_RELOAD_MODE=layerwise"):
        load(configure(home / "qwen3/nano", weight_transfer_config=WeightTransferConfig(backend="nccl")))


def test_the_lookup_is_a_speculative_method_that_drafts_from_the_runners_own_state(home, monkeypatch):
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
    from vllm.v1.worker.gpu.spec_decode import init_speculator
    from vllm.v1.worker.gpu.states import RequestState

    assert lookup_config(3)["method"] == "nano_lookup"
    options = {"nano": {"lookup_across_requests": False}}
    config = configure(home / "original Nano/decoded", speculative_config=lookup_config(3), hf_overrides=options)
    load(config)
    monkeypatch.setattr("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False)  # it would pin memory
    cpu = torch.device("cpu")
    states = RequestState(2, 64, 64, 3, 1000, cpu, use_dense_all_token_ids=True)
    speculator, batch = init_speculator(config, cpu, states), InputBatch.make_dummy(2, 2, InputBuffers(2, 64, cpu))

    def drafts_after(*texts):
        for slot, text in enumerate(texts):
            states.all_token_ids.gpu[slot, : len(text)] = torch.tensor(text)
            states.total_len.gpu[slot] = len(text)
        ones = torch.ones(2, dtype=torch.int32)
        return speculator.propose(batch, {}, {}, None, None, ones, *[None] * 5, num_speculative_tokens=3).tolist()

    assert drafts_after([5, 6, 7, 8, 9, 5], [1, 2, 3]) == [[6, 7, 8], [0, 0, 0]]
    speculator.add_request(1, None)
    assert drafts_after([5, 6, 7, 8, 9, 5, 6], [4, 3, 2, 1, 4]) == [[7, 8, 9], [3, 2, 1]]
