"""`eval` judges a checkpoint as the engine serves it, and sees a fault that only decoding has."""

import io
import json
from contextlib import redirect_stdout
from functools import partial

import pytest
import torch
import transformers

from vllm_nano_plugin import CheckpointError, quantize_checkpoint
from vllm_nano_plugin.cli import app
from vllm_nano_plugin.evaluate.job import Inputs, evaluate_checkpoint
from vllm_nano_plugin.serving.offline import scorer

from ..support.images import picture
from ..support.models import ROTATABLE, Folder, tiny_model, with_tokenizer
from ..support.server import serving
from ..support.tiny import saved_type

SHORT = Inputs(max_tokens=128, window=64)
LIMITS = {"min_top1": 0.8}  # a random model has many near ties


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    home = tmp_path_factory.mktemp("pair")
    source = with_tokenizer(Folder.of(tiny_model(**ROTATABLE).to(torch.bfloat16)).save(home / "float"))
    quantize_checkpoint(source, home / "nano")
    return source, home / "nano"


def run_eval(*arguments):
    with redirect_stdout(io.StringIO()) as printed:  # vLLM 0.23 needs a real stderr, which CliRunner would replace
        app(["eval", *map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(printed.getvalue())


def failures(pair, start_engine=scorer.EngineScorer):
    result = evaluate_checkpoint(*pair, SHORT, limits=LIMITS, start_engine=start_engine)
    return {(check.name, check.is_of_decoding) for check in result.checks if not check.passed}


def test_by_default_a_checkpoint_runs_in_the_engine_in_its_own_dtype(pair):
    result = run_eval(*pair, "--max-tokens", 128, "--context", 64, "--min-top1", 0.8)
    assert result["candidate_runtime"].startswith("vLLM in bfloat16, ")
    assert result["passed"]
    assert result["decoded_tokens"] == 2 * 32
    assert 0 < result["decoded_kl_mean"] < 0.002
    assert 0.002 < min(result["layer_errors"]) <= max(result["layer_errors"]) < 0.05  # though its stream is rotated


def test_the_chart_of_a_model_whose_layers_add_their_own_residual(tmp_path):
    _, source = saved_type(
        "granitemoehybrid",
        tmp_path / "float",
        vocab_size=260,
        layer_types=["attention"] * 2,
        num_local_experts=0,
        num_experts_per_tok=0,
        position_embedding_type="rope",
    )
    result = run_eval(with_tokenizer(source), "--max-tokens", 64)
    assert len(result["layer_errors"]) == 2
    assert max(result["layer_errors"]) < 0.2  # adding it again gives about 1


class ReadsItsCacheWrongly(scorer.EngineScorer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        for name, module in self.network.named_modules():
            if name.endswith(".attn"):
                module.register_forward_hook(lambda _, __, output: -output if len(output) == 1 else output)


def test_a_fault_in_decoding_alone_fails(pair):
    assert failures(pair, ReadsItsCacheWrongly) == {("max_kl", True), ("min_top1", True)}


def test_right_logits_and_wrong_tokens_fail(pair, monkeypatch):
    monkeypatch.setattr(scorer, "sampling", partial(scorer.sampling, allowed_token_ids=[7]))
    assert failures(pair) == {("min_top1", True)}


class HasOneNaN(scorer.EngineScorer):
    def predictions(self, row):
        return super().predictions(row).index_fill(1, torch.tensor([5]), torch.nan)


def test_a_single_nan_among_the_logits_is_an_error(pair):
    with pytest.raises(CheckpointError, match="NaN"):
        failures(pair, HasOneNaN)


@pytest.mark.slow
def test_a_folded_model_that_describes_images(tmp_path):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    quantize_checkpoint(model, tmp_path / "nano", rows="folded")
    picture(0).resize((512, 512)).save(tmp_path / "a.png")
    result = run_eval(model, tmp_path / "nano", "--images", tmp_path / "a.png", "--dtype", "float32")
    assert result["job"] == "images"
    assert result["passed"]
    assert result["tokens"] > 20


@pytest.mark.slow
def test_a_server_of_embeddings(tmp_path):
    model, source = saved_type("bert", tmp_path / "float", vocab_size=320, auto=transformers.AutoModel)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "other")
    flags = "--quantization", "nano_int8", "--dtype", "float32", "--enforce-eager"
    with serving(with_tokenizer(source), tmp_path / "log", *flags) as (url, _):
        own, other = (run_eval(with_tokenizer(folder), "--server", url) for folder in (source, tmp_path / "other"))
    assert own["passed"]
    assert 0.999 < own["cosine_min"] < 1
    assert [check["passed"] for check in other["checks"]] == [False]
