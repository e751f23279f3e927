"""Guesses at the next token that need no model: from the request's own text, and from counts of other answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..checkpoint.read.counts import LONGEST_CONTEXT, Follower, all_context_keys, context_keys

LONGEST_MATCH = 16  # longer ones are right no more often
_INDEXED_LENGTHS = (8, 4, 3, 2, 1)
LONGEST_KEY = _INDEXED_LENGTHS[0]
_INDEX_SLOTS = 131_071  # a prime; of four bytes each
_INDEXED_TOKENS = 1 << 15  # at once. Older ones would be overwritten anyway
_FEW_TOKENS = 12  # for more, NumPy is quicker than a loop
_SHARED_SLOTS = 262_139
_SHORTER_CONTEXTS_WEIGHT = 3  # in sightings


class Match(NamedTuple):
    token: int
    length: int  # of the text that stood before it then, and stands before it now


class TextIndex:
    """Where each short context was last followed by a token. It has a fixed size, and newer places replace older."""

    def __init__(self) -> None:
        self._places = np.zeros(_INDEX_SLOTS, np.int32)
        self._indexed = 1

    def catch_up(self, text: np.ndarray) -> None:
        start = max(self._indexed, len(text) - _INDEXED_TOKENS)
        self._indexed = len(text)
        if len(text) - start > _FEW_TOKENS:
            for length, (places, keys) in enumerate(all_context_keys(text, start, LONGEST_KEY), 1):
                if length in _INDEXED_LENGTHS:
                    self._places[keys % np.uint64(_INDEX_SLOTS)] = places
            return
        for place in range(start, len(text)):
            context = text[max(0, place - LONGEST_KEY) : place].tolist()
            for length, key in enumerate(context_keys(context, LONGEST_KEY), 1):
                if length in _INDEXED_LENGTHS:
                    self._places[key % _INDEX_SLOTS] = place

    def match(self, text: np.ndarray, tail: list[int], keys: Sequence[int]) -> Match | None:
        """What followed the longest end of `tail` in `text`. `keys` are the tail's `context_keys`."""
        for length in _INDEXED_LENGTHS:
            place = self._places.item(keys[length - 1] % _INDEX_SLOTS) if length <= len(keys) else 0
            if 0 < place < len(text):
                *before, token = text[max(0, place - LONGEST_MATCH) : place + 1].tolist()
                if (shared := _shared_end(before, tail)) >= length:  # else another context has taken the slot
                    return Match(token, shared)
        return None


def _shared_end(first: list[int], second: list[int]) -> int:
    shared = 0
    for ours, theirs in zip(reversed(first), reversed(second), strict=False):
        if ours != theirs:
            break
        shared += 1
    return shared


class Counts(Protocol):
    def follower(self, key: int) -> Follower | None: ...


class SharedCounts:
    """Counts from the answers that are being served, in a fixed number of slots."""

    def __init__(self) -> None:
        self._slots: dict[int, tuple[int, Follower]] = {}

    def follower(self, key: int) -> Follower | None:
        held_key, follower = self._slots.get(key % _SHARED_SLOTS, (None, None))
        return follower if held_key == key else None

    def learn(self, text: np.ndarray, new_tokens: int) -> None:
        for place in range(len(text) - new_tokens, len(text)):
            *context, token = text[max(0, place - LONGEST_CONTEXT) : place + 1].tolist()
            for key in context_keys(context, LONGEST_CONTEXT):
                self._slots[key % _SHARED_SLOTS] = key, _after_vote(self.follower(key), token)


def _after_vote(leader: Follower | None, token: int) -> Follower:
    """Boyer and Moore's vote, which finds a majority while remembering one token."""
    if leader is None:
        return Follower(token, 1, 1)
    if leader.token == token:
        return Follower(token, leader.hits + 1, leader.total + 1)
    if leader.hits > 1:
        return Follower(leader.token, leader.hits - 1, leader.total + 1)
    return Follower(token, 1, leader.total + 1)


def commonest_follower(table: Counts, keys: Sequence[int]) -> tuple[float, int] | None:
    """A token's estimated share of what follows, and the token. A longer context weighs more the more it was seen."""
    shares: dict[int, float] = {}
    for key in keys[:LONGEST_CONTEXT]:
        follower = table.follower(key)
        if follower is None:
            break  # a longer context ends in this one
        weight = follower.total + _SHORTER_CONTEXTS_WEIGHT
        own = (follower.hits + _SHORTER_CONTEXTS_WEIGHT * shares.get(follower.token, 0)) / weight
        # Only the commonest follower is stored, so a rival is taken to have its part of half the others.
        rivals_share = (_SHORTER_CONTEXTS_WEIGHT + (follower.total - follower.hits) / 2) / weight
        shares = {token: share * rivals_share for token, share in shares.items()} | {follower.token: own}
    return max(((share, token) for token, share in shares.items()), default=None)
