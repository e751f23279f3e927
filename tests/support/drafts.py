"""Draft heads for tests, which need no training."""

import json

import torch

from vllm_nano_plugin import MtpWrapper, load_model
from vllm_nano_plugin.checkpoint.read.reader import Checkpoint
from vllm_nano_plugin.draft_training.storage import write_draft

from .engine import generate, model_of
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
    config = {"method": "nano_lookup", "num_speculative_tokens": length}
    return {"speculative_config": config, "disable_log_stats": False}


def acceptance(llm):
    """By position, from vLLM's own metrics."""
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    drafts = metrics["vllm:spec_decode_num_drafts"].value
    return [hits / drafts for hits in metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values]


def verified_drafts(llm, prompt, tokens):
    """A greedy answer, and the drafts that the model was given to verify in each step after the prompt."""
    inputs = []

    def note(model, positional, arguments):
        inputs.append(arguments["input_ids"].tolist())

    with model_of(llm).register_forward_pre_hook(note, with_kwargs=True):
        (output,) = generate(llm, [prompt], max_tokens=tokens, ignore_eos=True)
    return list(output.outputs[0].token_ids), [ids[1:] for ids in inputs[1:]]


def record_draft_lengths(llm):
    """A list that gains, with each step, the lengths of the drafts that the scheduler is told of."""
    scheduler, lengths = llm.llm_engine.engine_core.engine_core.scheduler, []
    update = scheduler.update_draft_token_ids

    def record(drafts, *args, **kwargs):
        lengths.append([len(draft) for draft in drafts.draft_token_ids])
        update(drafts, *args, **kwargs)

    scheduler.update_draft_token_ids = record
    return lengths


def write_prompts(path, count=12):
    path.write_text("".join(json.dumps({"question": f"What is {n} + {n * 7}?"}) + "\n" for n in range(count)))
    return path
