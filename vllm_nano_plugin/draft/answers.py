"""The target's own greedy answers to a batch of prompts, with the hidden states that the head will read."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, GenerationConfig

from ..checkpoint.draft import BLOCK_TYPES

_LEAST_TOKENS = 16  # of an answer that is cut short by the clock


class Answer(NamedTuple):
    ids: torch.Tensor  # the prompt, then the answer
    states: torch.Tensor  # after the final norm, for every token
    prompt_length: int


class _Cache:
    """Keys and values with room for the whole answer. transformers' growing cache copies itself on every token."""

    def __init__(self, sequences: int, room: int) -> None:
        self._sequences, self._room = sequences, room
        self._layers: dict[int, torch.Tensor] = {}
        self.rows, self.end = slice(None), 0  # where the next update goes

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any) -> Any:
        if layer not in self._layers:
            self._layers[layer] = keys.new_zeros(2, self._sequences, keys.shape[1], self._room, keys.shape[3])
        held = self._layers[layer][:, self.rows, :, : self.end]
        held[:, :, :, -keys.shape[2] :] = torch.stack([keys, values])
        return held.unbind()

    def keep(self, sequences: torch.Tensor) -> None:
        for layer, held in self._layers.items():
            self._layers[layer] = held[:, sequences]


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, scaling: float, **_: Any
) -> tuple[torch.Tensor, None]:
    """Query heads that share a key head go in as extra rows, so that the cache is read once and never repeated."""
    groups = query.shape[1] // key.shape[1]
    folded = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    out = scaled_dot_product_attention(folded, key, value, mask.repeat(1, 1, groups, 1), scale=scaling)
    return out.reshape(query.shape).transpose(1, 2), None


AttentionInterface.register("nano_grouped", _attend)


@torch.no_grad()
def answer(
    model: Any, prompts: list[list[int]], stop_tokens: Collection[int], max_tokens: int, out_of_time: Callable[[], bool]
) -> list[Answer]:
    write = _answer_with_own_cache if model.config.model_type in BLOCK_TYPES else _answer_with_generate
    return write(model, prompts, stop_tokens, max_tokens, out_of_time)


def _answer_with_generate(
    model: Any, prompts: list[list[int]], stop_tokens: Collection[int], max_tokens: int, out_of_time: Callable[[], bool]
) -> list[Answer]:
    """For any family."""
    longest, stops = max(map(len, prompts)), [token for token in stop_tokens if token is not None]
    padded = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    starts = torch.tensor([longest - len(prompt) for prompt in prompts], device=model.device)
    mask = torch.arange(longest, device=model.device) >= starts[:, None]

    def is_late(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full((len(ids),), ids.shape[1] >= longest + _LEAST_TOKENS and out_of_time(), device=ids.device)

    # Not the model's own settings, which may sample or penalise repeats.
    model.generation_config = GenerationConfig(max_new_tokens=max_tokens, eos_token_id=stops or None, pad_token_id=0)
    written = model.generate(input_ids=padded, attention_mask=mask.long(), stopping_criteria=[is_late])
    answers = []
    for prompt, tokens in zip(prompts, written[:, longest:].tolist(), strict=True):
        length = next((place + 1 for place, token in enumerate(tokens) if token in stops), len(tokens))
        ids = torch.tensor(prompt + tokens[:length])
        states = model.get_decoder()(input_ids=ids[None].to(model.device), use_cache=False).last_hidden_state[0]
        answers.append(Answer(ids, states.to("cpu", torch.float16), len(prompt)))
    return answers


def _answer_with_own_cache(
    model: Any, prompts: list[list[int]], stop_tokens: Collection[int], max_tokens: int, out_of_time: Callable[[], bool]
) -> list[Answer]:
    """Faster, for a model that is built as Llama is."""
    decoder, device = model.model, model.device
    longest = max(map(len, prompts))
    cache, room = _Cache(len(prompts), longest + max_tokens), torch.arange(longest + max_tokens, device=device)
    starts = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)  # prompts end together

    def run(tokens: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
        slots = room[cache.end - tokens.shape[1] : cache.end]
        mask = (room[: cache.end] <= slots[:, None]) & (room[: cache.end] >= first[:, None, None])
        state = decoder.embed_tokens(tokens)
        rotary = decoder.rotary_emb(state, slots - first[:, None])
        for layer in decoder.layers:
            state = layer(state, attention_mask=mask[:, None], position_embeddings=rotary, past_key_values=cache)
        return decoder.norm(state)

    usual, model.config._attn_implementation = model.config._attn_implementation, "nano_grouped"
    try:
        ids, states = [list(prompt) for prompt in prompts], []
        for row, prompt in enumerate(prompts):
            cache.rows, cache.end = slice(row, row + 1), longest
            states.append([run(torch.tensor([prompt], device=device), starts[cache.rows])[0]])
        cache.rows, latest = slice(None), torch.stack([state[0][-1] for state in states])
        rows, going = list(range(len(prompts))), set(range(len(prompts)))
        for cache.end in range(longest + 1, longest + max_tokens + 1):
            tokens = model.lm_head(latest).argmax(-1)
            latest = run(tokens[:, None], starts)[:, 0]
            for row, token, state in zip(rows, tokens.tolist(), latest, strict=True):
                if row in going:
                    ids[row].append(token)
                    states[row].append(state[None])
                    going -= {row} if token in stop_tokens else set()
            if not going or (out_of_time() and cache.end >= longest + _LEAST_TOKENS):
                break
            if len(going) < 0.85 * len(rows):  # dropping finished rows copies the cache, so it waits for several
                kept = torch.tensor([index for index, row in enumerate(rows) if row in going], device=device)
                cache.keep(kept)
                rows, latest, starts = sorted(going), latest[kept], starts[kept]
    finally:
        model.config._attn_implementation = usual
    return [
        Answer(torch.tensor(tokens), torch.cat(parts).to("cpu", torch.float16), len(prompt))
        for tokens, parts, prompt in zip(ids, states, prompts, strict=True)
    ]
