"""Checkpoints that were fitted to a size, with packed and rotated tables."""

import random

import pytest
import torch

from vllm_nano_plugin import load_model, quantize_checkpoint

from ..support.drafts import acceptance, drafting, one_layer_model, oracle_head
from ..support.engine import engine, generate, model_of, score
from ..support.models import IDS, ROTATABLE, Folder, assert_close, logprobs, mean_kl, tiny_model, with_tokenizer
from ..support.process import logprobs_in_new_process


def fitted(model, path, bits=5.3):
    source = with_tokenizer(Folder.of(model).save(path / "float"))
    (path / "text.txt").write_text("".join(map(chr, random.Random(0).choices(range(33, 127), k=600))))
    return path / "nano", quantize_checkpoint(source, path / "nano", bits=bits, calibration=path / "text.txt").output


@pytest.mark.parametrize(("is_tied", "kernel"), [(True, "auto"), (False, "auto"), (True, "portable")])
def test_it_matches_transformers_stays_small_and_reloads(is_tied, kernel, tmp_path):
    nano, summary = fitted(tiny_model(**ROTATABLE, tie_word_embeddings=is_tied), tmp_path, 5.3 if is_tied else 6)
    with engine(nano, nano={"activations": "weight_only", "kernel": kernel}) as llm:
        before = score(llm)
        assert_close(before, logprobs(load_model(nano)))
        if kernel == "auto":
            held = sum(parameter.nbytes for parameter in model_of(llm).parameters())
            assert held < 1.3 * summary.memory_bytes["cpu"]  # rows this short pay much for their panels
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(nano)})
        assert torch.equal(score(llm), before)


def test_a_head_that_was_made_for_the_float_model_drafts_for_it(tmp_path):
    nano, _ = fitted(one_layer_model(**ROTATABLE), tmp_path, 7)
    with engine(nano, **drafting(oracle_head(tmp_path / "float", tmp_path / "head"))) as llm:
        generate(llm, IDS, max_tokens=30, ignore_eos=True)
        assert acceptance(llm)[0] > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_two_ranks(compiled, tmp_path):
    nano, _ = fitted(tiny_model(**ROTATABLE, num_key_value_heads=2), tmp_path)
    served, _ = logprobs_in_new_process(nano, tmp_path, compiled, tensor_parallel_size=2)
    assert mean_kl(logprobs(load_model(nano)), served) < 0.003
