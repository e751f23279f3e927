"""A model's KL from float32 under each of some schemes, with the prediction after a text's first token apart."""

import argparse
import json
from contextlib import closing
from itertools import islice
from pathlib import Path

import torch

from vllm_nano_plugin.checkpoint.read.reader import Checkpoint
from vllm_nano_plugin.corpus.tokens import load_tokenizer, render
from vllm_nano_plugin.numerics.divergence import token_kl
from vllm_nano_plugin.reference.streamed import streamed_model
from vllm_nano_plugin.serving.offline.scorer import EngineScorer

WINDOW, PROSE_WINDOWS, CHAT_WINDOWS, PROBLEMS_A_CHAT, FIRST_TOKENS = 512, 8, 4, 8, 64


def texts(tokenizer, prose, problems):
    """Windows of prose and of chats, and other tokens of the prose, each as a text's first."""
    ids = torch.tensor(tokenizer(prose.read_text()[:200_000], verbose=False).input_ids)
    with problems.open() as lines:
        records = [json.loads(line) for line in islice(lines, CHAT_WINDOWS * PROBLEMS_A_CHAT)]
    turns = [
        {"role": role, "content": record[field]}
        for record in records
        for role, field in (("user", "question"), ("assistant", "answer"))
    ]
    chats = [turns[start : start + 2 * PROBLEMS_A_CHAT] for start in range(0, len(turns), 2 * PROBLEMS_A_CHAT)]
    return {
        "prose": list(ids.split(WINDOW)[:PROSE_WINDOWS]),
        "chats": [torch.tensor(tokenizer(render(tokenizer, chat)).input_ids[:WINDOW]) for chat in chats],
        "first": [window[:2] for window in ids.split(WINDOW)[:FIRST_TOKENS]],
    }


@torch.no_grad()
def exact_logits(source, rows, saved):
    if not saved.exists():
        network = streamed_model(source)
        torch.save({kind: network(torch.stack(windows)[:, :-1]).logits for kind, windows in rows.items()}, saved)
    return torch.load(saved, mmap=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the float model")
    parser.add_argument("prose", type=Path, help="WikiText-2's validation text")
    parser.add_argument("problems", type=Path, help="GSM8K, in JSON lines")
    parser.add_argument("logits", type=Path, help="where the float32 model's are kept between runs")
    parser.add_argument("--served", help="a checkpoint or an export of the model, in place of the model itself")
    parser.add_argument("--options", type=json.loads, help="nano_int8's, as JSON. Without them, stock vLLM serves")
    given = parser.parse_args()

    source = Checkpoint(given.model)
    rows = texts(load_tokenizer(source.folder), given.prose, given.problems)
    exact = exact_logits(source, rows, given.logits)
    ours = {} if given.options is None else {"quantization": "nano_int8", "hf_overrides": {"nano": given.options}}
    served = given.served or str(source.folder)
    with closing(EngineScorer(served, WINDOW, dtype="bfloat16", skip_tokenizer_init=False, **ours)) as engine:
        kl = {
            kind: torch.stack(
                [token_kl(logits, engine.predictions(row)) for logits, row in zip(exact[kind], windows, strict=True)]
            )
            for kind, windows in rows.items()
        }
    figures = [
        f"{kind} {kl[kind].mean():.4f}, from position 1 {kl[kind][:, 1:].mean():.4f}, at 0 {kl[kind][:, 0].mean():.2f}"
        for kind in ("prose", "chats")
    ]
    print("KL:", *figures, f"{FIRST_TOKENS} first tokens {kl['first'].mean():.2f}", sep=" | ")


if __name__ == "__main__":
    main()
