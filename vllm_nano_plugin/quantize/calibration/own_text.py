"""Calibration text that the model writes itself, for a user who has none."""

import torch

from ...checkpoint.read.reader import Checkpoint
from ...numerics.devices import best_device
from ...progress import Progress
from ...reference.streamed import streamed_model
from ..resource_estimate import PASSAGES_AT_ONCE

_PASSAGE_TOKENS, _OPENING_TOKENS = 128, 8


def passage_lengths(source: Checkpoint, tokens: int) -> list[int]:
    length = min(_PASSAGE_TOKENS, tokens, source.manifest.architecture.positions or tokens)
    return [length] * (tokens // length)


@torch.no_grad()
def write_passages(
    source: Checkpoint, built_in: list[torch.Tensor], lengths: list[int], progress: Progress
) -> list[torch.Tensor]:
    """Each continues a few tokens from another place in `built_in`, so that they cover many kinds of text."""
    network, device, length = streamed_model(source), best_device(), lengths[0]
    text, opening = torch.cat(built_in), min(_OPENING_TOKENS, length - 1)
    starts = torch.linspace(0, len(text) - opening, len(lengths)).long()
    openings = text[starts[:, None] + torch.arange(opening)]
    if len(built_in) > 1 and len({int(window[0]) for window in built_in}) == 1:
        openings[:, 0] = text[0]  # the token that begins every sequence of this model
    batches, passages = openings.to(device).split(PASSAGES_AT_ONCE), list[torch.Tensor]()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for ids in progress.track(batches, "Writing calibration text", len(batches)):
            sampling = {"do_sample": True, "top_k": 0, "max_length": length, "eos_token_id": None, "pad_token_id": None}
            passages += network.generate(ids, attention_mask=torch.ones_like(ids), **sampling).cpu()
    return passages
