"""Plans each step's drafts: call `begin`, then `add_head_tokens` while `wants_head`, then `finish`."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from .acceptance import HitRates
from .chain import Chain
from .costs import ALLOWANCE, Load
from .lookup import Counts, SharedCounts

GATED_LENGTH = 5  # a good limit: a token and five drafts fill one tile of the CPU kernel
_FINGERPRINT_TOKENS = 16
_SMALL_STEP, _SIZE_MULTIPLE = 12, 8  # in tokens
_FEW_REQUESTS = 2
_LEAST_BREADTH = 0.4  # the share of a batch's requests that have a draft
_LEAST_GAIN = 0.02  # of a step: about what the first draft in it costs beyond its row
_HEAD_SMOOTHING = 0.02


class Planner:
    def __init__(
        self,
        counts: Counts | None = None,
        learns_from_requests: bool = False,
        has_head: bool = False,
        replayed_tokens: int = 0,
        is_timed: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Steps of up to `replayed_tokens` are replayed, each size once it has been recorded.

        A planner that is not timed keeps its first estimates of the costs, so its drafts follow from the texts alone.
        """
        self._is_timed = is_timed
        self._shared = SharedCounts() if learns_from_requests else None
        self._tables: list[Counts] = [table for table in (counts, self._shared) if table]
        self._rates, self._loads = HitRates(), dict[int, Load]()
        self._has_head, self._replayed_tokens, self._clock = has_head, replayed_tokens, clock
        self._known: dict[tuple[int, bytes], list[Chain]] = {}
        self._head_chance = 0.5  # of a token that the head had a part in
        self._drafted = self._steps_without_drafts = 0
        self._finished = self._expected = 0.0

    def begin(self, texts: Sequence[np.ndarray], new_tokens: Sequence[int], limit: int) -> None:
        """For each request: its text so far, and how much of it the step has just added. With none it gets no draft."""
        self._began, self._limit = self._clock(), limit
        requests = len(texts)
        if requests.bit_length() not in self._loads:
            self._loads[requests.bit_length()] = Load(requests)
        load = self._load = self._loads[requests.bit_length()]
        self._chains, self._was_decoding = self._follow(texts, new_tokens)
        if self._was_decoding:
            if self._is_timed:
                load.record_step(requests, self._drafted, self._began - self._finished)
            load.record_outcome(self._expected, sum(new_tokens) - requests)
        else:
            load.head.reopen_if_solvent()  # a prompt that the head skips is missing from its cache for good
        if not (load.lookup.is_open or self._uses_head):
            self._chains = [None] * requests
        for chain, text in zip(self._chains, texts, strict=True):
            if chain:
                chain.start(text)
        self._head_passes = 0
        self._head_began = self._head_ended = self._clock()

    @property
    def _uses_head(self) -> bool:
        return self._has_head and self._load.head.is_open

    def _follow(self, texts: Sequence[np.ndarray], new_tokens: Sequence[int]) -> tuple[list[Chain | None], bool]:
        """Each request's chain, and whether all were known. vLLM gives a proposer no ids, and moves its rows."""
        known, self._known = self._known, {}
        chains: list[Chain | None] = []
        were_all_known = True
        for text, added in zip(texts, new_tokens, strict=True):
            earlier = known.get(_fingerprint(text, len(text) - added)) if added else None
            were_all_known = were_all_known and bool(earlier)
            if not added:
                chains.append(None)
                continue
            chain = earlier.pop() if earlier else Chain(self._rates, self._tables)
            chain.score(text[-added:])
            if self._shared:
                self._shared.learn(text, added)
            self._known.setdefault(_fingerprint(text, len(text)), []).append(chain)
            chains.append(chain)
        return chains, were_all_known

    def _is_alive(self, chain: Chain) -> bool:
        """Whether it has a token from each pass of the head so far, and one more could pay."""
        return len(chain.tokens) == self._head_passes < self._limit and chain.chance > self._load.least_chance

    def wants_head(self) -> bool:
        load = self._load
        if self._head_passes == 0:
            return self._uses_head
        gain = 0.0
        for chain in filter(self._is_alive, filter(None, self._chains)):
            without_head = max(load.least_chance, chain.chance * chain.lookup_chance())
            gain += max(0, chain.chance * self._head_chance - without_head)
        return self._in_steps(gain) > load.head_pass

    def add_head_tokens(self, tokens: list[int], probabilities: list[float]) -> list[int]:
        """One for each request. Returns the tokens that were chosen in their place, for the head to go on from."""
        chosen = list(tokens)
        for row, chain in enumerate(self._chains):
            if chain and self._is_alive(chain):
                before = chain.chance
                chain.extend((tokens[row], probabilities[row]))
                chosen[row] = chain.tokens[-1]
                self._head_chance += _HEAD_SMOOTHING * (chain.chance / before - self._head_chance)
        self._head_passes += 1
        earlier_end, self._head_ended = self._head_ended, self._clock()
        if self._was_decoding:
            self._load.record_head_pass(self._head_ended - earlier_end)
        return chosen

    def finish(self, is_gated: bool = True) -> list[list[int]]:
        """Each request's draft. Where every slot is verified anyway, nothing is gained by gating."""
        least = self._load.least_chance if is_gated else 0.0
        chains = [chain for chain in self._chains if chain]
        for chain in chains:
            while len(chain.tokens) < self._limit and chain.chance > least and chain.extend():
                pass
        ranked = sorted(
            ((chance, row) for row, chain in enumerate(self._chains) if chain for chance in chain.chances), reverse=True
        )
        count = self._best_count(ranked) if is_gated else len(ranked)
        lengths = [0] * len(self._chains)
        for _, row in ranked[:count]:
            lengths[row] += 1
        drafted = [chance for chance, _ in ranked[:count]]
        if is_gated:
            self._settle(chains, drafted)
        self._drafted, self._expected, self._finished = count, sum(drafted), self._clock()
        return [chain.tokens[:length] if chain else [] for chain, length in zip(self._chains, lengths, strict=True)]

    def _best_count(self, ranked: list[tuple[float, int]]) -> int:
        """Of these tokens, each a chance and its request's row, how many to verify."""
        requests, chances = len(self._chains), [chance for chance, _ in ranked]
        profits = list(accumulate((chance - self._load.least_chance for chance in chances), initial=0.0))
        counts = [count for count in range(1, len(chances) + 1) if self._is_good_size(requests + count)]
        # Now and then a draft is verified just to time it, or too high an estimate would never be corrected.
        is_probe = counts and self._steps_without_drafts * ALLOWANCE > self._load.row_cost * counts[0] / requests
        best = counts[0] if is_probe else max([0, *counts], key=profits.__getitem__)
        if requests > _FEW_REQUESTS and not is_probe and not self._pays_clearly(ranked[:best]):
            best = 0
        self._steps_without_drafts = 0 if best else self._steps_without_drafts + 1
        return best

    def _pays_clearly(self, drafted: list[tuple[float, int]]) -> bool:
        """In a batch the margin is thin, and speeding up a few requests holds back the rest."""
        load = self._load
        profit = sum(load.reliability * chance - load.least_chance for chance, _ in drafted)
        is_broad = len({row for _, row in drafted}) >= _LEAST_BREADTH * len(self._chains)
        return is_broad and self._in_steps(profit) > _LEAST_GAIN

    def _is_good_size(self, tokens: int) -> bool:
        is_replayed = len(self._chains) <= self._replayed_tokens
        return not is_replayed or (tokens <= self._replayed_tokens and is_usual_size(tokens))

    def _settle(self, chains: list[Chain], drafted: list[float]) -> None:
        load, requests = self._load, len(self._chains)
        least = load.least_chance
        profit = sum(drafted) - least * len(drafted)
        by_lookup = sum(max(0, chance - least) for chain in chains for chance in chain.chances_without_head)
        # With the head, the difference counts whichever way it goes, or luck would be taken for its gain.
        by_lookup = by_lookup if self._head_passes and requests <= _FEW_REQUESTS else min(by_lookup, profit)
        # A step that reads a prompt or records a pass says nothing of the steps to come.
        head = min(load.in_steps(self._head_ended - self._head_began), 3 * load.head_pass * self._head_passes)
        lookup = load.in_steps(self._clock() - self._began - (self._head_ended - self._head_began))
        lookup = min(1, lookup) if chains and self._was_decoding else 0
        load.lookup.settle(self._in_steps(by_lookup) - lookup)
        load.head.settle(self._in_steps(profit - by_lookup) - head)
        step = 1 + load.row_cost * len(drafted) / requests + head + lookup
        load.record_speedup((1 + sum(drafted) / requests) / step)

    def _in_steps(self, tokens: float) -> float:
        """The time that so many accepted tokens save."""
        return self._load.token_worth * tokens / (len(self._chains) * self._load.speedup)


def is_usual_size(tokens: int) -> bool:
    """Recording a size of step takes the time of some twenty steps, so a replayed batch keeps to a few sizes."""
    return tokens <= _SMALL_STEP or tokens % _SIZE_MULTIPLE == 0


def _fingerprint(text: np.ndarray, length: int) -> tuple[int, bytes]:
    """Two requests that share one may swap chains. A chain holds places and rates, and no text that it could reveal."""
    return length, text[max(0, length - _FINGERPRINT_TOKENS) : length].tobytes()
