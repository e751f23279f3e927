"""How likely a guess is to be accepted, learnt from the tokens that really followed. It keeps rates, and no tokens."""

from bisect import bisect_right
from typing import NamedTuple

# Lower edges of the grades of evidence, and what a guess of each grade starts from.
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 16)
_MATCH_PRIORS = (0, 0.15, 0.3, 0.42, 0.52, 0.62, 0.75, 0.9)
_SHARES = (0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
_SHARE_PRIORS = (0, 0.08, 0.2, 0.33, 0.47, 0.6, 0.75, 0.9)

_FIRST_WEIGHT, _MEMORY = 5, 400  # in guesses of one kind
_ODDS_STEP, _ODDS_DECAY = 0.25, 0.97


class Evidence(NamedTuple):
    """For one token, the grade of each source that names it. 0 for one that does not, or was not asked."""

    match: int = 0
    counts: int = 0
    head: int = 0
    is_disputed: bool = False  # the head was asked, and names another


def match_grade(length: int) -> int:
    return bisect_right(_MATCH_LENGTHS, length)


def share_grade(share: float) -> int:
    return bisect_right(_SHARES, share)


class HitRates:
    def __init__(self) -> None:
        self._rates: dict[Evidence, tuple[float, int]] = {}

    def _rate_and_weight(self, evidence: Evidence) -> tuple[float, int]:
        if evidence not in self._rates:
            priors = _MATCH_PRIORS[evidence.match], _SHARE_PRIORS[evidence.counts], _SHARE_PRIORS[evidence.head]
            weakest, second, best = sorted(priors)
            first_rate = 1 - (1 - best) * (1 - second / 2) * (1 - weakest / 2)
            self._rates[evidence] = first_rate ** (1.5 if evidence.is_disputed else 1), _FIRST_WEIGHT
        return self._rates[evidence]

    def rate(self, evidence: Evidence) -> float:
        return self._rate_and_weight(evidence)[0]

    def record(self, evidence: Evidence, was_right: bool) -> None:
        rate, weight = self._rate_and_weight(evidence)
        weight = min(weight + 1, _MEMORY)
        self._rates[evidence] = rate + (was_right - rate) / weight, weight


class RequestOdds:
    """How far one request departs from the usual rates: a quotation keeps to its text, and a sampled story does not."""

    def __init__(self) -> None:
        self._odds_factors = [1.0, 1.0]  # of guesses without a match in its text, and with one

    def acceptance_rate(self, evidence: Evidence, rate: float) -> float:
        weighted = rate * self._odds_factors[evidence.match > 0]
        return weighted / (weighted + 1 - rate)

    def record(self, evidence: Evidence, acceptance_rate: float, was_right: bool) -> None:
        factor = self._odds_factors[evidence.match > 0] ** _ODDS_DECAY
        self._odds_factors[evidence.match > 0] = factor * (1 + _ODDS_STEP) ** (was_right - acceptance_rate)
