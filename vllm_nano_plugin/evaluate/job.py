"""`vllm-nano eval` as a function."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch

from ..checkpoint.format.origin import read_record
from ..checkpoint.io import hub
from ..checkpoint.io.files import PathLike, user_path
from ..checkpoint.read.reader import Checkpoint
from ..checkpoint.write.overwrite import protect_inputs
from ..corpus.samples import TextFile
from ..corpus.tokens import WINDOW_TOKENS, load_tokenizer, model_windows
from ..errors import CheckpointError
from ..numerics.devices import check_device
from ..numerics.divergence import token_kl
from ..progress import Progress
from .metrics import Mean, Quantiles, token_agreement
from .scorers import Scorer, TransformersScorer, layer_outputs

_PASSAGES, _CONTEXT_TOKENS, _LEADING_TOKENS = 8, 40, 3
_GREEDY_PROMPTS, _GREEDY_TOKENS = 4, 32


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
class Evaluation:
    """Each `_error` is one standard error. KL is in nats, from the reference to the candidate."""

    reference: str
    candidate: str
    candidate_runtime: str
    tokens: int
    reference_perplexity: float
    candidate_perplexity: float
    kl_mean: float
    kl_mean_error: float
    kl_p99: float
    top1_agreement: float
    top1_agreement_error: float
    greedy_agreement: float
    greedy_prefix: float  # the mean number of tokens before the first difference
    reference_bytes: int
    candidate_bytes: int | None  # None for a float model that the engine quantized
    layer_errors: list[float]  # of the residual stream after each layer, relative to its size
    worst_passages: list[Passage]


def evaluate_checkpoint(
    reference: PathLike,
    candidate: PathLike,
    text: PathLike,
    *,
    revision: str | None = None,
    candidate_revision: str | None = None,
    text_field: str | None = None,
    max_tokens: int | None = None,
    outputs: Sequence[PathLike] = (),
    start_candidate: Callable[[str, int], Scorer] | None = None,
    device: str = "cpu",
    progress: bool = False,
) -> Evaluation:
    """`start_candidate` is given the candidate's folder and the longest sequence; by default transformers runs it.

    `outputs` are files that the caller will write, which may not be among the inputs.
    """
    check_device(device)
    text_file, reporter = TextFile(text, text_field), Progress(progress)
    text_file.check()
    other = Checkpoint(candidate, candidate_revision)
    source = _open_reference(reference, revision, other, reporter)
    for output in outputs:
        protect_inputs(output, [text, *source.input_files, *other.input_files])
    for checkpoint in (source, other):
        checkpoint.manifest.architecture.require_lm_head(checkpoint.folder, "comparing predictions")
    sizes = [checkpoint.manifest.architecture.vocabulary_size for checkpoint in (source, other)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"{candidate} has a vocab_size of {sizes[1]}, and {reference} of {sizes[0]}. "
            "Compare a model with the one that it was made from."
        )
    tokenizer = load_tokenizer(source.folder)
    if source.manifest.modules and not other.manifest.modules:
        reporter.warn(f"the reference, {reference}, is quantized and the candidate is not. The float model goes first.")
    if other.manifest.has_static_scales and not start_candidate:
        reporter.warn("the stored scales are not used here. Add --engine --activations static to judge them.")
    count = sum(1 for _ in model_windows(source, tokenizer, text_file.samples(), max_tokens))  # finds faults early
    rows = model_windows(source, tokenizer, text_file.samples(), max_tokens)
    first_rows = list(islice(rows, _GREEDY_PROMPTS))

    exact = TransformersScorer(source, device)
    longest = min(WINDOW_TOKENS, len(first_rows[0]))
    judged = start_candidate(str(other.folder), longest) if start_candidate else TransformersScorer(other, device)
    with closing(judged):
        tally = _Tally(tokenizer)
        for row in reporter.track(chain(first_rows, rows), "Evaluating", count):
            tally.add(row, exact.logits(row[:-1]), judged.logits(row[:-1]), str(candidate))
        steps = min(_GREEDY_TOKENS, longest // 2)
        traces = [token_agreement(exact.greedy(r[:steps], steps), judged.greedy(r[:steps], steps)) for r in first_rows]
        layer_errors = list(_layer_errors(exact, judged, first_rows[0][:128]))
    for checkpoint in (source, other):
        checkpoint.snapshot.require_unchanged()
    return Evaluation(
        reference=str(reference),
        candidate=str(candidate),
        candidate_runtime=judged.description,
        tokens=tally.kl.count,
        reference_perplexity=math.exp(tally.losses[0].value),
        candidate_perplexity=math.exp(min(700, tally.losses[1].value)),
        kl_mean=tally.kl.value,
        kl_mean_error=tally.kl.error,
        kl_p99=tally.kl_quantiles.at(0.99),
        top1_agreement=tally.top1.value,
        top1_agreement_error=tally.top1.error,
        greedy_agreement=sum(share for share, _ in traces) / len(traces),
        greedy_prefix=sum(prefix for _, prefix in traces) / len(traces),
        reference_bytes=source.tensors.nbytes,
        candidate_bytes=None if start_candidate and not other.manifest.modules else other.tensors.nbytes,
        layer_errors=layer_errors,
        worst_passages=tally.worst,
    )


def _open_reference(model: PathLike, revision: str | None, candidate: Checkpoint, progress: Progress) -> Checkpoint:
    """By default, at the commit that the candidate was made from."""
    record = read_record(candidate.folder)
    made_from = (record.origin.base_model, record.origin.revision) if record else (None, None)
    if revision is None and made_from[0] == str(model) and not user_path(model).exists():
        revision = made_from[1]
        progress.say(f"Reading {model} at {revision}, the revision that the candidate was made from.")
    reference = Checkpoint(model, revision)
    on_hub = hub.model_in(reference.folder)
    if on_hub and made_from[0] and on_hub != made_from:
        progress.warn(
            "the candidate was made from {} at {}, but the reference is {} at {}.".format(*made_from, *on_hub)
        )
    return reference


class _Tally:
    def __init__(self, tokenizer: Any) -> None:
        self._decode = tokenizer.decode
        self.kl, self.top1, self.losses, self.kl_quantiles = Mean(), Mean(), (Mean(), Mean()), Quantiles()
        self.worst: list[Passage] = []

    def add(self, row: torch.Tensor, exact: torch.Tensor, judged: torch.Tensor, candidate: str) -> None:
        kl = token_kl(exact, judged)
        losses = [_cross_entropy(logits, row[1:]) for logits in (exact, judged)]
        if not kl.isfinite().all():
            raise CheckpointError(
                f"{candidate} or its reference gives NaN or infinite logits. "
                "Check their weights and, with --engine, try --dtype float32."
            )
        choices = exact.argmax(-1).cpu(), judged.argmax(-1).cpu()
        for mean, values in zip(
            (self.kl, self.top1, *self.losses), (kl, choices[0] == choices[1], *losses), strict=True
        ):
            mean.add(values)
        self.kl_quantiles.add(kl)
        at = int(kl.argmax())
        context = self._decode(row[max(0, at - _CONTEXT_TOKENS) : at + 1])
        reference_token, candidate_token = (self._decode(choice[at : at + 1]) for choice in choices)
        passage = Passage(
            float(kl[at]), context, reference_token, candidate_token, self._leading(exact[at], judged[at])
        )
        self.worst = heapq.nlargest(_PASSAGES, [*self.worst, passage], key=lambda passage: passage.kl)

    def _leading(self, exact: torch.Tensor, judged: torch.Tensor) -> list[TokenOdds]:
        p, q = (logits.float().log_softmax(-1).cpu() for logits in (exact, judged))
        most_changed = int((p.exp() * (p - q)).argmax())
        tokens = {*p.topk(_LEADING_TOKENS).indices.tolist(), *q.topk(_LEADING_TOKENS).indices.tolist(), most_changed}
        odds = [TokenOdds(self._decode([token]), float(p[token].exp()), float(q[token].exp())) for token in tokens]
        return sorted(odds, key=lambda entry: entry.reference, reverse=True)


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), targets.to(logits.device), reduction="none").cpu()


def _layer_errors(exact: Scorer, judged: Scorer, ids: torch.Tensor) -> Iterator[float]:
    for first, second in zip(layer_outputs(exact, ids), layer_outputs(judged, ids), strict=False):
        if first.shape == second.shape:
            yield float(((first - second).norm(dim=-1) / first.norm(dim=-1).clamp_min(1e-12)).mean())
