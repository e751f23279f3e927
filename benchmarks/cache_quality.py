"""What the int8 KV cache adds to a model's KL along a long text, and whether the model still finds a fact in it."""

import argparse
import random
from contextlib import closing
from pathlib import Path

import torch

from vllm_nano_plugin.checkpoint.io import files
from vllm_nano_plugin.corpus.tokens import load_tokenizer, render
from vllm_nano_plugin.numerics.divergence import token_kl
from vllm_nano_plugin.serving.offline.scorer import EngineScorer

CACHES = ("auto", "int8_per_token_head")
PLACES = ("harbour", "library", "stable", "bakery", "tower", "mill", "school", "garden")
ANSWER_TOKENS, SPAN = 12, 512


def planted_text(tokenizer, text, tokens):
    """The text's start with a door's code in each eighth of it, and those codes."""
    codes = {place: str(random.Random(place).randrange(1000, 10000)) for place in PLACES}
    ids = torch.tensor(tokenizer(text[: 8 * tokens], verbose=False).input_ids[:tokens])
    facts = [f"\nThe code of the {place} door is {code}.\n" for place, code in codes.items()]
    parts = zip(facts, ids.chunk(len(facts)), strict=True)
    return "".join(fact + tokenizer.decode(part) for fact, part in parts), codes


def question(tokenizer, passage, place):
    chat = [{"role": "user", "content": f"{passage}\n\nWhat is the code of the {place} door?"}]
    prompt = render(tokenizer, chat, add_generation_prompt=True) + f"The code of the {place} door is"
    return torch.tensor(tokenizer(prompt, verbose=False).input_ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Nano checkpoint of a chat model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--as-device", choices=["ascend"], help="its cache, for a checkpoint that has the scales")
    given = parser.parse_args()

    tokenizer = load_tokenizer(files.locate(given.model))
    passage, codes = planted_text(tokenizer, given.text.read_text(), given.tokens - 256)
    questions, logits = {place: question(tokenizer, passage, place) for place in codes}, []
    for cache in CACHES:
        settings = {
            "dtype": "float32",
            "kv_cache_dtype": cache,
            "enable_prefix_caching": True,  # so that the text is read once
        }
        options = {"activations": "weight_only", "as_device": given.as_device}  # any other rounding would add noise
        settings["hf_overrides"] = {"nano": options}
        with closing(EngineScorer(given.model, given.tokens - 1, **settings)) as scorer:
            logits.append(scorer.predictions(questions[PLACES[0]]))
            answers = {
                place: tokenizer.decode(scorer.decode(ids, ANSWER_TOKENS)[0]) for place, ids in questions.items()
            }
        found = [place for place, code in codes.items() if code in answers[place]]
        print(f"{cache}: finds {len(found)} of {len(codes)} codes: {', '.join(found)}")
    spans = zip(*(rows.split(SPAN) for rows in logits), strict=True)
    added = torch.cat([token_kl(exact, rounded) for exact, rounded in spans])
    print(f"KL from the float cache over {len(added):,} tokens: {added.mean():.5f}; by quarter:")
    print(*(f"{quarter.mean():.5f}" for quarter in added.chunk(4)))


if __name__ == "__main__":
    main()
