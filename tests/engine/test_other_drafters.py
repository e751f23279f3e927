"""vLLM's own drafters, and our head beside a family that it has no block for."""

import pytest
import torch

from vllm_nano_plugin import greedy_token_trace, load_draft, quantize_checkpoint
from vllm_nano_plugin.serving.compat import vllm_is

from ..support.drafts import FIXED_LENGTH, acceptance, drafting, one_layer_model, random_head, verified_drafts
from ..support.engine import engine, generate
from ..support.models import IDS, Folder, encode, tiny_model
from ..support.tiny import saved_type


def speculate(target, method, drafter, **sampling):
    config = {"method": method, "model": str(drafter), "num_speculative_tokens": 2}
    with engine(target, speculative_config=config, disable_log_stats=False) as llm:
        outputs = generate(llm, IDS, max_tokens=24, ignore_eos=True, **sampling)
        return torch.tensor([output.outputs[0].token_ids for output in outputs]), acceptance(llm)


@pytest.mark.parametrize(("target", "drafter"), [("nano", "nano"), ("float", "nano"), ("nano", "float")])
def test_a_whole_model_drafts_for_its_twin(target, drafter, tmp_path):
    model = tiny_model("llama", tie_word_embeddings=False)
    encode(model).save(tmp_path / "nano")
    model.save_pretrained(tmp_path / "float")  # the same weights, decoded
    greedy_by_sampling = {"temperature": 0.7, "top_k": 1, "logprobs": 0}  # which vLLM's own CPU sampler garbles
    tokens, accepted = speculate(tmp_path / target, "draft_model", tmp_path / drafter, **greedy_by_sampling)
    assert torch.equal(tokens, greedy_token_trace(model, IDS, 24)) and accepted[1] > 0.9


@pytest.mark.parametrize("target", ["float", "nano"])
def test_an_eagle_head_gets_the_targets_embedding_and_head(target, tmp_path):
    if target == "float" and vllm_is("<0.25"):
        pytest.skip("this vLLM cannot draft on a CPU without our mend, which a float engine does not get")
    model = one_layer_model()
    encode(model).save(tmp_path / "nano")
    model.save_pretrained(tmp_path / "float")
    # A copy of the layer, whose input is already normed by way of `fc`. It lacks only the first token.
    layer = model.model.layers[0].state_dict()
    gain = layer.pop("input_layernorm.weight")
    for name in ("q", "k", "v"):
        layer[f"self_attn.{name}_proj.weight"] = layer[f"self_attn.{name}_proj.weight"] * gain
    tensors = {f"layers.0.{name}": tensor for name, tensor in layer.items()} | {"fc.weight": torch.eye(72, 144)}
    head = Folder(model.config.to_diff_dict(), tensors).save(tmp_path / "head")
    tokens, accepted = speculate(tmp_path / target, "eagle", head)
    assert torch.equal(tokens, greedy_token_trace(model, IDS, 24)) and accepted[0] > 0.25


@pytest.mark.parametrize(("family", "target"), [("gpt2", "nano"), ("gemma2", "nano"), ("phi", "float")])
def test_our_head_drafts_for_any_dense_family(family, target, tmp_path):
    quantize_checkpoint(saved_type(family, tmp_path / "float")[1], tmp_path / "nano")
    head = random_head(tmp_path / target, tmp_path / "head")
    expected = load_draft(tmp_path / target, head)(IDS[:1], num_drafts=3)[0]
    with engine(tmp_path / target, FIXED_LENGTH, **drafting(head)) as llm:
        tokens, proposals = verified_drafts(llm, IDS[0], 6)
    assert [tokens[0], *proposals[0]] == expected.tolist()
