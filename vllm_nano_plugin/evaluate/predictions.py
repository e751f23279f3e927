"""Judges a language model by how far its next-token probabilities have moved, on text, chats or images."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from ..corpus.media import read_image
from ..corpus.scored_rows import ScoredRow, scored_rows
from ..errors import CheckpointError
from ..numerics.divergence import token_kl
from .gate import Figure
from .in_transformers import TransformersScorer, layer_outputs
from .metrics import Mean, Quantiles, token_agreement
from .scorers import Findings, Material, Scorer

_PASSAGES, _CONTEXT_TOKENS, _LEADING_TOKENS = 8, 40, 3
_GREEDY_PROMPTS, _GREEDY_TOKENS = 4, 32
_FIRST_SPAN, _BLOCK_TOKENS = 64, 512
_QUESTION, _ANSWER_TOKENS = "Describe this image in detail.", 96


@dataclass(frozen=True)
class TokenOdds:
    token: str
    reference: float  # the probability that each model gives it
    candidate: float


@dataclass(frozen=True)
class Passage:
    kl: float
    context: str
    reference_token: str
    candidate_token: str
    leading_tokens: list[TokenOdds]  # each model's likeliest, and the one that adds most to the KL


@dataclass(frozen=True)
class Span:
    """The tokens at some positions of their sequences."""

    first: int
    last: int
    tokens: int
    kl_mean: float
    kl_mean_error: float


class TextJudge:
    job = "text"
    limits: Sequence[str] = ("max_kl", "max_kl_p99", "min_top1", "max_perplexity_rise")

    def __init__(self, material: Material) -> None:
        self._material, self._count, self.tokens, cut_chats = material, 0, 0, 0
        for row in self._rows():
            self._count, self.tokens = self._count + 1, max(self.tokens, len(row.ids))
            cut_chats += row.is_cut
        if cut_chats:
            material.progress.warn(f"{cut_chats} chats are scored only as far as token {material.longest:,}.")

    def _rows(self) -> Iterator[ScoredRow]:
        given = self._material
        window = min(given.window, given.longest)
        return scored_rows(given.reference, given.tokenizer, given.samples(), given.max_tokens, window, given.longest)

    def compare(self, exact: TransformersScorer, judged: Scorer) -> Findings:
        tally = _Tally(self._material.tokenizer)
        for row in self._material.progress.track(self._rows(), "Evaluating", self._count):
            tally.add(row, exact.predictions(row.ids), judged.predictions(row.ids))
        openings = [row.ids for row in islice(self._rows(), _GREEDY_PROMPTS)]
        steps = min(_GREEDY_TOKENS, self.tokens // 2)
        traces = [token_agreement(exact.greedy(r[:steps], steps), judged.greedy(r[:steps], steps)) for r in openings]
        agreement, prefix = (sum(column) / len(traces) for column in zip(*traces, strict=True))
        found = tally.findings()
        found.rows.append(
            ("Same greedy text", f"{agreement:.0%} of tokens; on average {prefix:.1f} before any difference")
        )
        found.details.update(greedy_agreement=agreement, greedy_prefix=prefix)
        found.details["layer_errors"] = list(_layer_errors(exact, judged, openings[0][:129])) if judged.network else []
        return found


class ImageJudge:
    """The candidate describes each image, and the reference predicts that answer. So it has no fair perplexity."""

    job = "images"
    limits: Sequence[str] = ("max_kl", "max_kl_p99", "min_top1")

    def __init__(self, material: Material) -> None:
        self._material, self.tokens = material, min(material.longest, 8192)
        for path in material.images:
            read_image(path)

    def compare(self, exact: TransformersScorer, judged: Scorer) -> Findings:
        tally, paths = _Tally(self._material.tokenizer), self._material.images
        for image in map(read_image, self._material.progress.track(paths, "Evaluating", len(paths))):
            answer, logits = judged.answer(image, _QUESTION, _ANSWER_TOKENS)
            row = ScoredRow(torch.cat([answer[:1], answer]), torch.ones(len(answer), dtype=torch.bool))
            tally.add(row, exact.logits_of_answer(image, _QUESTION, answer), logits)
        return tally.findings(has_perplexity=False)


class _Tally:
    def __init__(self, tokenizer: Any) -> None:
        self._decode = tokenizer.decode
        self._kl, self._top1, self._told, self._kl_quantiles = Mean(), Mean(), Mean(), Quantiles()
        self._loss, self._extra_loss = Mean(), Mean()
        self._kl_by_span: dict[int, Mean] = defaultdict(Mean)
        self._worst: list[Passage] = []

    def add(self, row: ScoredRow, exact: torch.Tensor, judged: torch.Tensor) -> None:
        places = row.is_scored.nonzero()[:, 0]
        blocks = [_compare(exact[at], judged[at], row.ids[at + 1]) for at in places.split(_BLOCK_TOKENS)]
        kl, *others = map(torch.cat, zip(*blocks, strict=True))
        if not kl.isfinite().all():
            raise CheckpointError(
                "The candidate or its reference gives NaN or infinite logits. "
                "Check their weights and, with --engine, try --dtype float32."
            )
        means = self._kl, self._top1, self._loss, self._extra_loss, self._told
        for mean, values in zip(means, (kl, *others), strict=True):
            mean.add(values)
        self._kl_quantiles.add(kl)
        spans = torch.tensor([(place // _FIRST_SPAN).bit_length() for place in places.tolist()])
        for span in spans.unique().tolist():
            self._kl_by_span[span].add(kl[spans == span])
        at = int(places[kl.argmax()])
        passage = self._passage(float(kl.max()), row.ids[: at + 1], *_log_probabilities(exact[at], judged[at]))
        self._worst = heapq.nlargest(_PASSAGES, [*self._worst, passage], key=lambda passage: passage.kl)

    def _passage(self, kl: float, context: torch.Tensor, p: torch.Tensor, q: torch.Tensor) -> Passage:
        most_changed = int((p.exp() * (p - q)).argmax())
        tokens = {*p.topk(_LEADING_TOKENS).indices.tolist(), *q.topk(_LEADING_TOKENS).indices.tolist(), most_changed}
        odds = [TokenOdds(self._decode([token]), float(p[token].exp()), float(q[token].exp())) for token in tokens]
        odds.sort(key=lambda entry: entry.reference, reverse=True)
        choices = (self._decode([int(values.argmax())]) for values in (p, q))
        return Passage(kl, self._decode(context[-_CONTEXT_TOKENS:]), next(choices), next(choices), odds)

    def findings(self, has_perplexity: bool = True) -> Findings:
        kl, top1, p99 = self._kl, self._top1, self._kl_quantiles.at(0.99)
        before, ratio = math.exp(self._loss.value), math.exp(min(600, self._extra_loss.value))
        rise = Figure(ratio - 1, ratio * self._extra_loss.error)
        spans = [
            Span(_FIRST_SPAN << span >> 1 if span else 0, (_FIRST_SPAN << span) - 1, mean.count, mean.value, mean.error)
            for span, mean in sorted(self._kl_by_span.items())
        ]
        figures = {"max_kl": Figure(kl.value, kl.error), "max_kl_p99": Figure(p99), "max_perplexity_rise": rise}
        figures["min_top1"] = Figure(top1.value, top1.error)
        details = {"tokens": kl.count, "kl_mean": kl.value, "kl_mean_error": kl.error, "kl_p99": p99}
        details |= {"top1_agreement": top1.value, "top1_agreement_error": top1.error}
        rows = [("Tokens scored", f"{kl.count:,}")]
        if has_perplexity:
            details |= {"reference_perplexity": before, "candidate_perplexity": before * ratio}
            rows.append(
                ("Perplexity", f"{before:.3f} to {before * ratio:.3f} ({rise.value:+.2%} +/- {rise.error:.2%})")
            )
        rows.append(("KL, mean", f"{kl.value:.5f} +/- {kl.error:.5f} nats"))
        rows += [(f"  at positions {s.first} to {s.last}", f"{s.kl_mean:.5f} +/- {s.kl_mean_error:.5f}") for s in spans]
        rows.append(("KL, 99th percentile", f"{p99:.4f} nats"))
        rows.append(("Same top token", f"{top1.value:.2%} +/- {top1.error:.2%}"))
        if self._told.value < 1:
            told = f"the tokens that it tells of hold {self._told.value:.1%} of the probability"
            rows.append(("Server's precision", f"{told}. The rest count as one, so each KL is a lower bound"))
        lists = {"kl_by_position": spans, "worst_passages": self._worst}
        return Findings(figures, rows, details | {"probability_compared": self._told.value} | lists)


def _log_probabilities(exact: torch.Tensor, judged: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What a server leaves untold is shared out as the reference has it. That adds the least to the KL."""
    p, judged = exact.float().log_softmax(-1).cpu(), judged.float().cpu()
    is_untold = judged.isnan()
    if not is_untold.any() or is_untold.all(-1).any():
        return p, judged.log_softmax(-1)
    untold_share = (1 - judged.exp().nansum(-1, keepdim=True)).clamp_min(1e-6)  # float32 resolves no less
    shared_out = p.masked_fill(~is_untold, -math.inf).log_softmax(-1) + untold_share.log()
    return p, torch.where(is_untold, shared_out, judged).log_softmax(-1)


def _compare(exact: torch.Tensor, judged: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For each token: the KL, whether the top token agrees, the loss, the candidate's extra, and the share told."""
    p, q = _log_probabilities(exact, judged)
    loss, judged_loss = (-values.gather(-1, targets[:, None])[:, 0] for values in (p, q))
    is_untold = judged.isnan().cpu()
    is_same = p.argmax(-1) == q.masked_fill(is_untold, -math.inf).argmax(-1)
    return token_kl(p, q), is_same, loss, judged_loss - loss, 1 - (p.exp() * is_untold).sum(-1)


def _layer_errors(exact: Scorer, judged: Scorer, ids: torch.Tensor) -> Iterator[float]:
    for first, second in zip(layer_outputs(exact, ids), layer_outputs(judged, ids), strict=False):
        if first.shape == second.shape:
            yield float(((first - second).norm(dim=-1) / first.norm(dim=-1).clamp_min(1e-12)).mean())
