"""Draft heads for tests, which need no training."""

import json

import torch

from vllm_nano_plugin import MtpWrapper, load_model
from vllm_nano_plugin.checkpoint.reader import Checkpoint
from vllm_nano_plugin.draft.storage import write_draft

from .models import randomize, tiny_model

FIXED_LENGTH = {"gate_drafts": False}


def random_head(target, out, int8=True, **settings):
    torch.manual_seed(1)
    wrapper = MtpWrapper(load_model(target), **settings)
    wrapper.predictor.config = wrapper.model.config
    randomize(wrapper.predictor)
    out.mkdir()
    write_draft(out, wrapper, Checkpoint(target), int8)
    return out


def one_layer_model(family="llama", **sizes):
    """A target that a head can copy: one layer, and embedding rows that a norm leaves as they are."""
    model = tiny_model(family, num_hidden_layers=1, tie_word_embeddings=False, **sizes)
    table = model.model.embed_tokens.weight
    table.copy_((table / table.square().mean(1, keepdim=True).sqrt()).bfloat16())
    return model


def oracle_head(target, out, int8=True, **settings):
    """A copy of `one_layer_model`. It lacks only the first token, so most of its drafts are right."""
    from vllm_nano_plugin.reference.modules import widen

    model = widen(load_model(target))
    wrapper, size = MtpWrapper(model, **settings).requires_grad_(False), model.config.hidden_size
    for layer in wrapper.predictor.layers.values():
        layer.linear_proj.weight.copy_(torch.eye(size, 2 * size))
        layer.mtp_block.load_state_dict(model.model.layers[0].state_dict())
        layer.norm.weight.copy_(model.model.norm.weight)
    out.mkdir()
    write_draft(out, wrapper, Checkpoint(target), int8)
    return out


def drafting(head, length=3):
    config = {"method": "mtp", "model": str(head), "num_speculative_tokens": length}
    return {"speculative_config": config, "disable_log_stats": False}


def looking_up(length=5):
    config = {"method": "custom_class", "model": "vllm_nano_plugin.LookupProposer", "num_speculative_tokens": length}
    return {"speculative_config": config, "disable_log_stats": False}


def acceptance(llm):
    """By position, from vLLM's own metrics."""
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    drafts = metrics["vllm:spec_decode_num_drafts"].value
    return [hits / drafts for hits in metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values]


def write_prompts(path, count=12):
    path.write_text("".join(json.dumps({"question": f"What is {n} + {n * 7}?"}) + "\n" for n in range(count)))
    return path
